"""Says in words what a guard needs, such as "the loop needs 2-D arrays of one shape"."""

from .conditions import Condition, Need

_ASKERS = {"tile": "the loop needs", "reuse": "the in-place steps need", "fuse": "the kernel needs"}
# What is said of the arrays, after that noun.
_TRAITS = {
    Need.SAME_DTYPE: "of one dtype",
    Need.SAME_SHAPE: "of one shape",
    Need.SAME_LENGTH: "of matching lengths",
    Need.SHAPE: "of shape {a}",
    Need.NO_UNIT_AXIS: "with no axis of length 1",
    Need.C_ORDER: "in C order",
    **dict.fromkeys((Need.APART, Need.APART_ON_GPU), "that do not overlap"),
}
# What is needed besides. A need that is in neither table is said by its own code.
_OTHERS = {
    Need.SCALAR: "scalars",
    Need.NOT_WIDENED: "no wider scalar",
    Need.NAMES_NUMBERS: "a numeric dtype",
    Need.FINITE: "a finite {s}",
    Need.FLOAT: "a float for {s}",
    **dict.fromkeys((Need.NUMBER_DTYPE, Need.NAMES_DTYPE), "{a} for {s}"),
    **dict.fromkeys((Need.TYPE, Need.CLASS_NAME), "{s} of type {a}"),
    **dict.fromkeys((Need.NOT_TINY, Need.NOT_HUGE), "a moderate {s}"),
}
_LONGEST = 72
_KINDS = {"f": "float", "c": "complex"}


def _adjective(condition: Condition) -> str:
    match condition.need, str(condition.argument):
        case Need.TYPE, name if name.endswith(".ndarray"):
            return "plain"
        case Need.RANK, rank:
            return f"{rank}-D"
        case Need.DTYPE | Need.DTYPE_KIND, name:
            return _KINDS.get(name, name)
    return ""


def _said(condition: Condition, table: dict[Need, str]) -> str:
    if condition.need not in table:
        return condition.code
    return table[condition.need].format(s=condition.subject, a=condition.argument)


def asker(kinds: set[str]) -> str:
    """Returns the start of a guard's message, given the kinds of change that need the guard."""
    return _ASKERS.get(min(kinds) if len(kinds) == 1 else "", "the steps below need")


def wishes(conditions: list[Condition]) -> str:
    """Returns the rest of the message, in a form that can stand between double quotes."""
    groups = ((Need.TYPE,), (Need.RANK,), (Need.DTYPE, Need.DTYPE_KIND))
    adjectives = (filter(None, (_adjective(c) for c in conditions if c.need in g)) for g in groups)
    before = [" and ".join(dict.fromkeys(words)) for words in adjectives]
    after = dict.fromkeys(_said(each, _TRAITS) for each in conditions if each.need in _TRAITS)
    rest = (each for each in conditions if each.need not in _TRAITS and not _adjective(each))
    found = [_said(each, _OTHERS) for each in rest]
    if any(before) or after:
        found.insert(0, " ".join(filter(None, [*before, "arrays", *after])))
    *first, last = dict.fromkeys(found)
    while first[1:] and len(", ".join([*first, last])) > _LONGEST:
        first, last = first[:-1], "more"
    words = f"{', '.join(first)}{',' if after else ''} and {last}" if first else last
    return words.replace("\\", "\\\\").replace('"', "'")
