"""`Finding`, which can make the plan that cures it."""

from typing import Any

from ..core import spans
from ..core.record import Record
from ..core.recorder import own_work
from ..rewrite.plan.cures import cure
from .plan import Plan


class Finding(spans.FindingData):
    """One diagnosed cause, with its bytes, its line and what to do."""

    _source: tuple[Record, spans.Span | None] | None = None

    def plan(self) -> Plan | None:
        """What cures it, or None if no code can. A saved or pickled finding has no plan."""
        with own_work():
            planner = self._source and cure.of_finding(*self._source, self)
            if not planner:
                return None
            fix = planner.fix()
            return None if fix.is_empty and not planner.choices(fix) else Plan(planner, fix)

    def __getstate__(self) -> dict[str, Any]:
        return self.saved()


def with_plans(
    findings: list[spans.FindingData], record: Record, span: spans.Span | None
) -> list[Finding]:
    found = [Finding(**vars(finding)) for finding in findings]
    for finding in found:
        finding._source = (record, span)
    return found
