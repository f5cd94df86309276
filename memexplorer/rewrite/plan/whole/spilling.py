"""Covers what a plan's edits cannot reach, or cannot be sure of, by turning spilling on.

Before:
    import cupy as cp
    x = cp.ones(2**30)

After:
    import cupy as cp
    import memexplorer; memexplorer.set_spill(True)  # what does not fit goes to the host
    x = cp.ones(2**30)

The line imports CuPy and starts CUDA, so it follows installs, settings and forks.
"""

import ast
import bisect
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ....core import spaces as sp
from ....core.sizes import GIB, format_size
from ....sources.session import Session
from ....sources.spill import switch
from ...code.emit import BlockedError, unused
from ...code.liveness import mentions
from ...code.names import Meanings
from ...code.text import FUNCTIONS, Text, walk
from ...graph import Closure, Visit, outermost, top_visits
from ...interpret.deeds import call_at
from ...interpret.escape import callee_path, path_of
from ...model.neighbours import guests_in
from ...model.notebook import is_code
from ...model.whole.cells import Cell, Editor
from ...model.whole.joined import cells_of, is_shown
from ..step import Step
from .fix import SPILL, Item, NoSpill, SpillNeed, WholeFix

KEY = (SPILL, "")  # among the banned changes, it leaves the step out
# The cells that have only `%gpumem` lines are not planned. Each is given with the number of
# planned cells above it.
Commands = tuple[tuple[int, str], ...]

_PAGE_SECONDS = 0.25 / GIB  # to get a byte of the host's pages, beside an H200
_BUS_SPEED = 45e9  # bytes a second, between the host and an H200
_PASSES = 3  # over spilled bytes at each use: two to make room, and one to reach them
_REMARK = "  # what does not fit goes to the host"
# These are matched with the words of a magic, which may end in those of a comment.
_ON = re.compile(r"gpumem spill( on\b.*| #.*)?", re.IGNORECASE)
_OFF = re.compile(r"(gpumem( spill)? off|(un|re)load_ext memexplorer)\b.*", re.IGNORECASE)
_LOADS = re.compile(r"(re)?load_ext memexplorer\b")
_PREPARES = re.compile(r"(set_)?env\b|.*\binstall\b")
_MAKES_NO_ARRAY = re.compile(r"(load_ext|gpumem|matplotlib|pip|bash|sh|script|writefile|html)\b")
_ENVIRONMENT = {"environ", "putenv", "load_dotenv", "__future__"}
_FORKS = {"Pool", "Process", "ProcessPoolExecutor", "fork"}  # a child cannot use its parent's CUDA
_SETTING = re.compile(r"environ(\[.*\] = |\.(update|setdefault|pop)\()|(putenv|load_dotenv)\(")
_ALLOCATORS = {"set_allocator", "using_allocator"}
_SHARING = re.compile(r"(?i:nccl)\w*|ipc(Get|Open)MemHandle|get_ipc_handle|init_process_group")
_OTHER_LIBRARIES = {"torch", "jax", "tensorflow", "numba", "rmm", "cudf", "cuml", "pycuda"}
_ON_THE_HOST = {"numpy", "scipy", "pandas", "matplotlib", "memexplorer", *sys.stdlib_module_names}


def commands_in_editor(cells: list[Cell], editor: Editor) -> Commands:
    """Returns the commands in the editor's unplanned cells that turn spilling on or off."""
    planned, found, above = {cell.source.id for cell in cells}, [], 0
    for key, text in editor:
        if key in planned:
            above += 1
        else:
            found += [(above, words) for words in _switches(text)]
    return tuple(found)


def commands_in_history(cells: list[Cell], history: Sequence[str]) -> Commands:
    """Returns the commands that turned spilling off. One that turned it on may be gone now."""
    runs = (cell.runs[0] for cell in cells if cell.runs)
    firsts = sorted(run.cell for run in runs if run.cell is not None)
    return tuple(
        (bisect.bisect(firsts, count), words)
        for count, text in enumerate(history)
        if not is_code(text)
        for words in _switches(text)
        if _OFF.fullmatch(words)
    )


def _switches(text: str) -> list[str]:
    lines = (" ".join(line.removeprefix("%").split()) for line in text.split("\n"))
    return [words for words in lines if _ON.fullmatch(words) or _OFF.fullmatch(words)]


def covered(fix: WholeFix, session: Session, commands: Commands) -> WholeFix:
    """Returns a copy of a plan with the spill step, or with the reason why it cannot have one.

    It returns the plan itself if that has no need of spilling.
    """
    budget, model = fix.goal.budget, fix.model
    if budget is None or not sp.is_gpu(model.space) or fix.edits_fit(budget):
        return fix
    if not (session.record.tracks_gpu and session.account.has_cupy and _uses_cupy(fix)):
        return fix
    if (cupy := session.account.cupy) and not switch.has_virtual_memory(cupy.cupy):
        return fix
    code, spill = _Code(fix, commands), _sized(fix, budget)
    if _is_up_to_others(fix, budget, code):
        return dataclasses.replace(fix, no_spill=NoSpill.OTHER_LIBRARIES)
    if cupy and not switch.plain_pool(cupy.cupy):
        return dataclasses.replace(fix, no_spill=NoSpill.ALLOCATOR)
    if reason := code.objection():
        return dataclasses.replace(fix, no_spill=reason)
    if spill.size > spill.room:
        return dataclasses.replace(fix, no_spill=NoSpill.HOST, host_room=spill.room)
    if code.is_on_in_time():
        return dataclasses.replace(fix, spill=spill)
    for visit in code.places():
        with suppress(BlockedError):
            item = _item(fix, visit, code.line_above(visit), spill)
            texts = fix.texts | {model.joined.source: item.new}
            return dataclasses.replace(fix, spill=spill, texts=texts, items=[*fix.items, item])
    return dataclasses.replace(fix, no_spill=NoSpill.NO_PLACE)


def _uses_cupy(fix: WholeFix) -> bool:
    has_bytes = any(fix.model.own_peaks(fix.first, fix.last))
    sources = (fix.model.joined.source, *fix.model.files)
    return has_bytes or (bool(fix.gaps) and any("cupy" in source.text for source in sources))


def _is_up_to_others(fix: WholeFix, budget: int, code: "_Code") -> bool:
    """Whether other libraries or devices leave no room, or are what is in doubt."""
    others = fix.neighbours
    if others.unrecorded or others.crowded(budget) or others.reserved >= budget:
        return True
    if fix.is_within(budget) and fix.held + others.reserved > budget:
        return True
    return bool(fix.gaps) and any(words & _OTHER_LIBRARIES for words in code.words)


def _sized(fix: WholeFix, budget: int) -> SpillNeed:
    others, model = fix.neighbours, fix.model
    size = max(fix.peak_after + others.reserved - others.guests.total() - budget, 0)
    room = switch.host_room() + switch.spilled_bytes()  # a fresh run has those pages too
    most = max(size, fix.held + others.reserved - budget) + sum(gap.most or 0 for gap in fix.gaps)
    is_cut_short = model.evidence.has_failed and not fix.last.graph.is_whole
    is_sized = not is_cut_short and all(gap.most is not None for gap in fix.gaps)
    spans = (cell.span for cell in model.joined.cells if cell.span)
    runs = [span.spills[model.space] for span in spans if model.space in span.spills]
    seen, seconds = max((run.most for run in runs), default=0), sum(run.seconds for run in runs)
    is_recorded = bool(seen and seconds) and not model.evidence.has_failed
    seconds = seconds * size / seen if is_recorded else _estimate(fix, size)
    is_contested = _others_grow_late(fix, budget)
    return SpillNeed(size, room, seconds, is_recorded, is_sized and most <= room, is_contested)


def _others_grow_late(fix: WholeFix, budget: int) -> bool:
    """Whether another library asks for more once the card is full. CuPy makes no room for it."""
    is_full = False
    for cell, (*_, peak) in zip(fix.model.joined.cells, fix.peaks(), strict=False):
        is_full |= peak > budget
        if is_full and cell.span and guests_in(cell.span, fix.model.space, is_absolute=False):
            return True
    return False


def _estimate(fix: WholeFix, size: int) -> float:
    """Returns the seconds for the host's pages, and for the operations above the budget."""
    line, crossing = fix.last.peak - size, 0
    for node, level in zip(fix.last.graph.nodes, fix.last.levels, strict=True):
        if level > line and (node.work or node.allocated or node.workspace):
            crossing += min(level - line, node.bulk + node.workspace) * node.weight
    return size * _PAGE_SECONDS + _PASSES * crossing / _BUS_SPEED


def _item(fix: WholeFix, visit: Visit, code: str, spill: SpillNeed) -> Item:
    """Returns the step that puts a line above a statement. It raises if none can stand there."""
    text, joined = visit.text, fix.model.joined
    if text.ahead_of(visit.statement):
        raise BlockedError
    index = text.first_line(visit.statement) - 1
    new = "\n".join([*text.lines[:index], code, *text.lines[index:]])
    joined.split(new)
    message = (
        "Spill to the host if the card fills up. Getting ready for that takes up to about a second."
    )
    if spill.size:
        message = f"Spill {format_size(spill.size)} to the host, which adds {spill.cost}."
    source, line = joined.locate(text, visit.statement.lineno)
    step = Step(SPILL, source.cell, line, message, spill.size)
    return Item(step, source, frozenset({KEY}), text, new)


def _own_words(node: ast.AST) -> set[str]:
    parts = (getattr(node, key, None) for key in ("id", "attr", "arg", "name", "asname", "module"))
    words = {word for part in parts if type(part) is str for word in part.split(".")}
    return set() if isinstance(node, ast.keyword) else words


def _words(tree: ast.AST) -> set[str]:
    """Returns the names, attributes and imports in some code."""
    return set[str]().union(*map(_own_words, walk(tree)))


def _calls(tree: ast.AST, name: str) -> list[ast.Call]:
    calls = (node for node in walk(tree) if isinstance(node, ast.Call))
    return [c for c in calls if name in (getattr(c.func, "attr", ""), getattr(c.func, "id", ""))]


def _magic(tree: ast.AST) -> str:
    """Returns the words of a magic, and nothing for other code."""
    match tree:
        case ast.Expr(value):
            return _magic(value)
        case ast.Call(ast.Name("__magic__"), words):
            return " ".join(map(ast.unparse, words))
    return ""


def _magics(tree: ast.AST) -> list[str]:
    return list(map(_magic, _calls(tree, "__magic__")))


def _says_on(call: ast.Call) -> bool:
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return all(isinstance(x, ast.Constant) and x.value is True for x in given)


def _seen_to_allocate(fix: WholeFix, edited: Text) -> list[ast.AST]:
    """Returns the top-level statements in which the record has an allocation."""
    evidence, cells = fix.model.evidence, cells_of(edited)
    alone = (v for v in top_visits(fix.first.graph) if v.text.owns_its_lines(v.statement))
    seen = (v.statement for v in alone if evidence.has_allocated(v.frame, [v.statement]))
    found: list[ast.AST] = [s for s in seen if not isinstance(s, (*FUNCTIONS, ast.ClassDef))]
    # The record has no lines for a cell that is one magic, such as `%%timeit`.
    spans = (cell.span for cell in fix.model.joined.cells)
    busy = {n for n, span in enumerate(spans) if span and span.tally(fix.model.space).peak}
    return found + [s for s, (n, own) in cells.items() if _magic(s) and own == [s] and n in busy]


class _Code:
    """Finds where in the edited notebook spilling can be turned on.

    A position is the index of a top-level statement.
    """

    def __init__(self, fix: WholeFix, commands: Commands) -> None:
        self._graph = fix.last.graph
        self._visits = top_visits(self._graph)
        text = self._visits[0].text
        self._body, self._names = text.tree.body, Meanings([text.tree])
        self.words = list(map(_words, self._body))
        # What a statement runs in the user's functions and modules counts as a part of it.
        tops = {(v.statement, outermost(v).statement) for v in self._graph.visits}
        for statement, top in tops:
            self.words[text.position[top]] |= _words(statement)
        self._imported = {visit.statement for visit in self._graph.visits if visit.text != text}
        cells = [cells_of(text)[statement][0] for statement in self._body]
        self._commands = [(bisect.bisect_left(cells, above), words) for above, words in commands]
        self._recorded = set(map(ast.dump, _seen_to_allocate(fix, text)))
        making = (index for index, visit in enumerate(self._visits) if self._allocates(visit))
        self._first = next(making, len(self._visits) - 1)  # the position of the first array
        # The line has to be at this position or below it.
        self._top = max((i + 1 for i in range(self._first) if self._is_a_setting(i)), default=0)
        self._top = max([self._top, *(i for i in self._turned_off() if i <= self._first)])

    def _allocates(self, visit: Visit) -> bool:
        nodes = self._graph.nodes[visit.start : visit.end]
        is_modelled = any(node.allocated or node.workspace for node in nodes)
        return is_modelled or ast.dump(visit.statement) in self._recorded

    def _may_allocate(self, visit: Visit) -> bool:
        """Whether a statement may make an array, also by an unknown call or an import."""
        if isinstance(visit.statement, ast.Import | ast.ImportFrom):
            return _words(visit.statement).isdisjoint({"cupy", "cupyx", *_ON_THE_HOST})
        if _MAKES_NO_ARRAY.match(_magic(visit.statement)):
            return False
        nodes = self._graph.nodes[visit.start : visit.end]
        calls = (n for n in nodes if n.op == "opaque" and isinstance(n.tree, ast.Call))
        is_unknown = any(callee_path(n).partition(".")[0] not in _ON_THE_HOST for n in calls)
        return is_unknown or Closure in map(type, visit.values.values()) or self._allocates(visit)

    def _is_a_setting(self, index: int) -> bool:
        """Whether a statement has to come before CUDA starts, or is the docstring."""
        is_docstring = index == 0 and bool(ast.get_docstring(ast.Module(self._body, [])))
        prepares = any(map(_PREPARES.match, _magics(self._body[index])))
        return is_docstring or prepares or not self.words[index].isdisjoint(_ENVIRONMENT | _FORKS)

    def _turned_off(self) -> Iterator[int]:
        """Yields the positions from which spilling may be off. A function may run at any time."""
        end = len(self._body) - 1  # the joined text ends in a `pass` of ours
        yield from (i for i, words in self._commands if _OFF.fullmatch(words) and i < end)
        for index, statement in enumerate(self._body):
            is_off = any(map(_OFF.fullmatch, _magics(statement)))
            if is_off or not all(map(_says_on, _calls(statement, "set_spill"))):
                if _defines(statement):
                    yield end + 1
                elif index + 1 < end or not _magic(statement):
                    yield index + 1

    def _sets_only_plain_pools(self) -> bool:
        """Whether each allocator that the code sets is a plain pool, which spilling can follow."""
        tree = ast.Module(self._body, [])
        calls = _calls(tree, "set_allocator")
        if not all(len(c.args) == 1 and _is_a_plain_malloc(c.args[0], tree) for c in calls):
            return False
        # It is out of sight where it has another name, or is called in a module or a magic.
        callees = {call.func for call in calls if isinstance(call.func, ast.Attribute)}
        nodes = (node for each in (tree, *self._imported) for node in walk(each))
        return all(node in callees for node in nodes if _ALLOCATORS & _own_words(node))

    def objection(self) -> NoSpill | None:
        """Returns why this code cannot spill, if there is a reason."""
        if any(_SHARING.fullmatch(word) for words in self.words for word in words):
            return NoSpill.SHARING
        if not self._sets_only_plain_pools():
            return NoSpill.ALLOCATOR
        if any(index > self._first for index in self._turned_off()):
            return NoSpill.TURNED_OFF
        return None

    def is_on_in_time(self) -> bool:
        """Whether the notebook itself turns spilling on, above all that is known to allocate."""
        top = max(self._turned_off(), default=0)
        last = dict(self._commands)  # of those at each position
        if any(top <= index <= self._first and _ON.fullmatch(last[index]) for index in last):
            return True
        return any(map(_turns_it_on, self._visits[top : self._first]))

    def places(self) -> list[Visit]:
        """Returns the statements that the line may stand above, the best first."""
        # No line is both below a setting and above the first array, if one statement has both.
        mixed = [*filter(_defines, self._body[: self._first]), self._body[self._first]]
        if any(_SETTING.search(ast.unparse(statement)) for statement in mixed) or self._forks():
            return []
        visits = self._visits[self._top : self._first + 1]
        risky = (n for n, visit in enumerate(visits, 1) if self._may_allocate(visit))
        return visits[: next(risky, len(visits))][::-1]

    def _forks(self) -> bool:
        """Whether the statement with the first array starts processes before it makes that."""
        top, nodes = self._visits[self._first], self._graph.nodes
        end = next((n for n in range(top.start, top.end) if nodes[n].allocated), top.end)
        own = (v for v in self._graph.visits if v.start <= end and top in v.outwards())
        return any(_calls(visit.statement, name) for visit in own for name in _FORKS)

    def line_above(self, visit: Visit) -> str:
        """Returns the line that turns spilling on, spelt with what is loaded at a statement."""
        magics = [_magic(s) for s in self._body[: self._visits.index(visit)]]
        has_names = not any(words.startswith("reset") for words in magics)
        for name, value in visit.before.items():
            if has_names and path_of(value) == "memexplorer" and self._is_imported(name):
                return f"{name}.set_spill(True){_REMARK}"
        loading = [words for words in magics if "load_ext memexplorer" in words]
        if loading and _LOADS.match(loading[-1]):
            return "%gpumem spill on"
        if all(map(_imports_us, self._names.assignments("memexplorer"))):
            return f"import memexplorer; memexplorer.set_spill(True){_REMARK}"
        name = unused("mx", mentions(visit.text.tree), *self.words)
        return f"import memexplorer as {name}; {name}.set_spill(True){_REMARK}"

    def _is_imported(self, name: str) -> bool:
        """Whether it is sure to be the package, as against in one branch."""
        return all(maker in self._body for maker in self._names.assignments(name))


def _imports_us(maker: ast.AST) -> bool:
    return isinstance(maker, ast.Import) and all(a.asname != "memexplorer" for a in maker.names)


def _is_a_plain_malloc(malloc: ast.expr, tree: ast.AST) -> bool:
    """Whether it is a plain pool's `malloc`. A name must be one wherever it is assigned."""
    match malloc:
        case ast.Attribute(ast.Name(name), "malloc"):
            assigning = (n for n in walk(tree) if isinstance(n, ast.Assign))
            values: dict[ast.AST, ast.expr] = {n.targets[0]: n.value for n in assigning}
            uses = (n for n in walk(tree) if name in _own_words(n) and not hasattr(n, "attr"))
            pools = [values.get(n) for n in uses if type(getattr(n, "ctx", 0)) is not ast.Load]
        case ast.Attribute(pool, "malloc"):
            pools = [pool]
        case _:
            return False
    makers = ("MemoryPool()", "get_default_memory_pool()")
    return bool(pools) and all(p and ast.unparse(p).split(".")[-1] in makers for p in pools)


def _defines(statement: ast.stmt) -> bool:
    return any(isinstance(node, (*FUNCTIONS, ast.Lambda)) for node in walk(statement))


def _turns_it_on(visit: Visit) -> bool:
    match visit.statement:
        case ast.Expr(ast.Call() as call):
            if is_shown(visit.statement) and isinstance(call.args[0], ast.Call):
                call = call.args[0]
            is_ours = call_at(visit, call).path == "memexplorer.set_spill" and _says_on(call)
            return is_ours or bool(_ON.fullmatch(_magic(call)))
    return False
