"""Says why a plan goes no lower."""

from ..core.sizes import format_size
from ..core.stacks import Frame
from ..rewrite.code.places import Place
from ..rewrite.plan.obstacles import Obstacle, Why

# Each `{}` takes a piece of the obstacle's code, and after those one of its facts.
_WORDS = {
    Why.OPAQUE_PEAK: "{} sets the peak, and is not understood",
    Why.OPAQUE: "{} is not understood",
    Why.VARYING: "{} is not always the same kind of array",
    Why.NO_REWRITE: "no safe rewrite is known for {}",
    Why.ALL_NEEDED: "its arrays are all needed at once",
    Why.CONTAINED: "an object, a container or an output keeps the result of {}",
    Why.MAY_BE_KEPT: "{} may keep {}",
    Why.RESULT: "{} stays, as a result or for code that may read it",
    Why.NOT_DELETED: "{} is made, and no step deletes it after its last use",
    Why.UNSEEN: "its code was not seen: run it as a cell, or in `with mx.track():`",
    Why.CUT_SHORT: "the code has become too long to follow any further",
    Why.NOT_EDITABLE: "the peak is in code that this plan may not edit",
    Why.CHANGED_FILE: "{} has changed since it was imported, so restart the kernel first",
    Why.WRITTEN: "a cell writes {}, and would undo an edit",
    Why.UNFINISHED: "the search ended before it had tried everything",
    Why.TOO_MANY_STEPS: "a search ends after {} changes",
    Why.TOO_LONG: (
        "a rewrite must save 1% of the peak for each line that it adds, unless it reaches a budget"
    ),
    Why.TOO_SLOW: "a rewrite that saves more was left out, because it took much longer",
    Why.FAILED: "a rewrite that saves more was left out, because {}",
}


def told(obstacles: list[Obstacle], most: int = 1) -> str:
    """Tells the first so many different obstacles. A line that they share is named once."""
    places: dict[str, str] = {}
    for obstacle in obstacles:
        places.setdefault(_words(obstacle), str(obstacle.place or ""))
    clauses, named = [], ""
    for words, place in list(places.items())[:most]:
        clauses.append(words if place in ("", named) else f"on {place}, {words}")
        named = place
    return "; ".join(clauses)


def _words(obstacle: Obstacle) -> str:
    code, facts = [f"`{each}`" for each in obstacle.code], obstacle.facts
    match obstacle.why:
        case Why.REFUSED:
            return "".join(words + own for words, own in zip(facts, [*code, ""], strict=True))
        case Why.NEEDED:
            return _needed(code, [_seen_from(obstacle.place, each) for each in obstacle.others])
        case Why.MENTIONED:
            return f"code that is not Python mentions {' and '.join(code)}, which must stay"
        case Why.LARGE_RESULTS:
            where = f" in {', '.join(code)}" if code else ""
            return f"what it keeps{where} takes {format_size(facts[0])}"
        case Why.UNFOLLOWED:
            return _unfollowed(code, *facts)
        case Why.FAILED_TO_FIT:
            return f"a rewrite to {format_size(facts[0])} was found, but {facts[1]}"
    return _WORDS[obstacle.why].format(*code, *facts)


def _seen_from(here: Place | None, place: Place) -> str:
    if here is None or place.source != here.source:
        return str(place)
    return "this line" if place == here else f"line {place.line}"


def _needed(names: list[str], lines: list[str]) -> str:
    """Names the variables at the peak with their last uses, and other lines that are as high."""
    clauses = []
    if held := [f"{name} until {line}" for name, line in zip(names, lines, strict=False)]:
        clauses.append("holds " + " and ".join(filter(None, [", ".join(held[:-1]), held[-1]])))
    if rivals := lines[len(names) :]:
        clauses.append("is as high on " + " and ".join(rivals))
    return f"the peak {', and '.join(clauses)}"


def _unfollowed(code: list[str], left: int, caller: Frame | None) -> str:
    does = f"makes arrays that stay ({format_size(left)})" if left else "sets the peak"
    if not code:
        return f"code that could not be followed {does}, and its line was not recorded"
    whence = f" from `{caller.expression or caller.source}` ({caller.where()})" if caller else ""
    return f"{code[0]} {does}, and could not be followed{whence}"
