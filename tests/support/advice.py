"""A user who does what a finding says, to the letter, in a real kernel."""

import types

import numpy as np

import memexplorer as mx

from .cells import execute

_HERE = "__import__('support.advice').advice"
_MEASURED = "%%gpumem\n"


def latest():
    return mx.recording().reports[-1]


def findings():
    fields = ("kind", "bytes", "cell", "line", "message", "command", "snippet")
    return [{name: getattr(f, name) for name in fields} for f in latest().findings]


def cure(kind, choice, report=None):
    """The plan of the first finding of a kind, with the choice of that kind if one is named."""
    plan = next(f for f in (report or latest()).findings if f.kind == kind).plan()
    if plan is None:
        return None
    choices = plan.choices
    if choice:
        kinds = choice.split()  # of several kinds, it takes every choice
        chosen = [step for step in choices if step.kind in kinds]
        plan = plan.taking(*(chosen if kinds[1:] else [chosen[0]]))
    names = ("before", "edits", "removes", "fits", "peak_after", "diff")
    return {name: getattr(plan, name) for name in names} | {
        "ok": (verdict := plan.verify()).ok,
        "reason": verdict.reason,
        "choices": [step.kind for step in choices],
    }


def digest(x):
    """An array's kind, some of its values and their sum, in which no large memory is held."""
    x = np.asarray(x.get() if type(x).__module__ == "cupy" else x)
    some = x.flat[:: max(x.size // 97, 1)]
    with np.errstate(all="ignore"):
        return x.shape, x.dtype.str, np.append(some, x.sum(dtype="c16")).tobytes()


def unhindered(before, cell, xp):
    """A cell's peak and its `result`, in a namespace of their own."""
    names = execute(before, xp=xp, np=np, M=2**20)
    with mx.track() as report:
        names = execute([cell], **names)
    found = digest(names["result"])
    names.clear()
    return (report.host if xp is np else report.gpu).peak_bytes, found


def assert_alike(old, new, *, computes=True):
    assert old[:2] == new[:2]
    if computes:
        unit = 1e-4 if np.dtype(old[1]) in ("f4", "c8") else 1e-9
        before, after = (np.frombuffer(each[2], "c16") for each in (old, new))
        np.testing.assert_allclose(after, before, unit, unit * np.abs(before[:-1]).max())


class User:
    def __init__(self, kernel):
        self.kernel, self.cells = kernel, {}

    def ask(self, call):
        return self.kernel.get(f"{_HERE}.{call}")

    def run(self, *cells):
        for cell in cells:
            self.cells[self.kernel.run(cell).count] = cell

    def attempt(self, cell):
        self.shown = self.kernel.attempt(cell)
        print(cell, self.shown.text, sep="\n", end="\n\n")  # for a failing test's report
        assert "memexplorer failed" not in self.shown.stderr, self.shown.stderr
        self.cells[self.shown.count] = cell
        return self.shown

    def measure(self, cell):
        assert self.attempt(_MEASURED + cell).status == "ok", self.shown.traceback
        return self.findings

    def fail(self, cell):
        assert self.attempt(cell).status == "error"
        first = self.findings[0]
        assert first.kind == "out_of_memory", self.shown.traceback
        return first

    @property
    def findings(self):
        return [types.SimpleNamespace(**finding) for finding in self.ask("findings()")]

    def only(self, kind):
        (finding,) = (finding for finding in self.findings if finding.kind == kind)
        return finding

    def peak(self, space):
        return self.ask(f"latest().{space}.peak_bytes")

    def live(self, space):
        self.kernel.run("pass")
        return self.ask(f"latest().{space}.start_bytes")

    def digest(self, name="result"):
        return self.ask(f"digest({name})")

    def plan(self, kind="out_of_memory", choice="", report=None):
        found = self.ask(f"cure({kind!r}, {choice!r}, {report})")
        return found and types.SimpleNamespace(**found)

    def follow(self, plan, *, reruns=True):
        """Run what comes first, and then the edited cells and the latest one, in their order."""
        assert plan.ok, plan.reason
        own = self.shown.count
        print(plan.before)
        if plan.before:
            self.kernel.run(plan.before)
        for count in sorted({*plan.edits, own}) if reruns else ():
            if self.attempt(plan.edits.get(count, self.cells[count])).status != "ok":
                break
        return self.shown
