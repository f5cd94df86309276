"""The code whose needs a model lacks, and that may therefore break the promise of a plan.

Code that has not run counts unless it is known to need little. Code that has run counts if the
record has blocks from it that the model has not.
"""

import ast
import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...core.libraries import is_library
from ...core.operands import Library, Object, Source, parse
from ...core.record import Record
from ...core.spans import Span
from ...core.stacks import Frame
from ...core.totals import Tally
from ..code.liveness import reads
from ..code.places import Locator, is_magic, line_of, place_in, quoted
from ..code.text import FUNCTIONS, walk
from ..graph import Array, Closure, Graph, Node, Unknown, Visit, has_hooks, parts
from ..interpret.deeds import is_used_up
from ..interpret.escape import callee_path, path_of
from ..interpret.evidence import Evidence, origin
from ..interpret.modules import full_name
from ..ops.backends import backend_of
from . import guesses

NOTICEABLE = 200  # an array matters if the largest is less than so many times its size
# These give a number, a string or nothing, whatever they are given.
_SCALAR = re.compile(
    r"builtins\.(print|str|repr|format|isinstance|len|type|hasattr|int|float|bool|range|id)\b"
    r"|IPython\.(displayhook|(core\.)?display)|math\.|memexplorer\b"
)
# These make no large array, unless they are given an array or a function to call.
_LIGHT = re.compile(
    r"(builtins(?!\.(eval|exec|__import__|pow|divmod))|time|datetime|os|posix\w*|sys|pathlib|glob|platform|gc"
    r"|warnings|logging|argparse|re|json|string|random|itertools|collections|typing|types|tqdm"
    r"|contextlib|tempfile|dataclasses|_io|matplotlib(?!.*imread)|mpl_toolkits)\b"
    r"|cupy\.(get_default_\w+|cuda\.(Event|get_\w+|runtime\.(get|memGet|\w+Version)))"
    r"|cupy\.(\w+Kernel|RawModule|cuda\.(device\.)?Device)(\(\))?$|cupy\.cuda\..*Device\(\)\."
    r"|.*\.(\w*seed|set_\w+|set|seterr|synchronize|is_available|device|__version__)(\(\))?$"
)
_WRAPPING = re.compile(r"(_?functools|contextlib|typing|numba|cupyx?|torch|jax|numpy\.vectorize)\b")
_ON_THE_HOST = re.compile(
    r"(numpy|scipy|pandas|matplotlib|seaborn|plotly|PIL|skimage|sklearn|h5py|imageio|cv2)\b"
)
_LIGHT_MAGIC = re.compile(
    r"([\w, ]+=\s*)?(!|\?|.*\?$|%%(bash|sh|script|html|markdown|latex|javascript|writefile)\b"
    r"|%((re|un)?load_ext|gpumem|matplotlib|config|autoreload|pip|conda|env|cd|pwd|ls|whos?)\b)"
)
_DECLARING = re.compile(r"(dataclasses\.)?field|(enum\.)?auto|property|staticmethod|classmethod")
_JUDGED_APART = (ast.Import, ast.ImportFrom)


class Gap(NamedTuple):
    """Code that could not be sized. `most` is what it can need at worst, if the record tells."""

    code: str
    place: str
    most: int | None = None

    def __str__(self) -> str:
        return f"`{self.code}` ({self.place})"


def least_in(graph: Graph) -> int:
    """Returns the size from which an array matters in a graph."""
    return max((buffer.size for buffer in graph.buffers), default=0) // NOTICEABLE


def gap_at(node: Node, locate: Locator) -> Gap:
    return Gap(quoted(node.tree), str(locate(node.visit.text, node.visit.line)))


def reached(record: Record, span: Span, source: Source) -> int:
    """Returns the first line of the statement that a failed run is last known to have been in."""
    stacks = {f.stack for f in span.failures}.union(*(t.count for t in span.tallies.values()))
    own = ([f.line for f in record.stacks[s].frames if f.file == source.file] for s in stacks)
    line = max((lines[-1] for lines in own if lines), default=0)
    return max((s.lineno for s in parse(source.text).body if s.lineno <= line), default=0)


def not_run(graph: Graph, evidence: Evidence, nodes: list[Node], locate: Locator) -> list[Gap]:
    """Returns the gaps among nodes that have not run, less those that only follow from another."""
    judge, own = Judge(graph, evidence, locate), set(nodes)
    found = list(guesses.heads(graph, nodes, judge.least))
    for visit in graph.visits:
        if isinstance(statement := visit.statement, ast.Import | ast.ImportFrom):
            if _runs_a_module(statement, visit, evidence):
                found.append((visit, quoted(statement)))
        elif _is_a_skipped_class(visit) and (
            evidence.is_unseen(visit) or own.intersection(graph.nodes[visit.start : visit.end + 1])
        ):
            found += ((visit, quoted(member)) for member in _computed_members(visit.statement))
    for node in graph.nodes:
        if node.op == "opaque" and node in own:
            found += judge.gaps(node)
        elif node.op == "opaque":
            judge.needs_little(node)
        elif node in own and _is_elsewhere(node, evidence, judge.least):
            found.append((node.visit, quoted(node.tree)))
    places = ((code, locate(visit.text, visit.line)) for visit, code in found)
    return list(dict.fromkeys(Gap(code, str(place)) for code, place in places))


def after_a_failure(record: Record, span: Span, graph: Graph, evidence: Evidence) -> list[Gap]:
    """Returns the gaps in the part of a failed cell that did not run."""
    if not (graph.visits and span.study.entry):
        return [Gap(span.first_line, f"{span.title}, which ended in an error")]
    line = reached(record, span, span.study.entry.source)
    start = min((v.start for v in graph.visits[0].block if v.statement.lineno >= line), default=0)
    return not_run(graph, evidence, graph.nodes[start:], place_in)


def _runs_a_module(
    statement: ast.Import | ast.ImportFrom, visit: Visit, evidence: Evidence
) -> bool:
    """Whether it may run a module of the user's for the first time, and we do not follow that."""
    home = ""
    if isinstance(statement, ast.ImportFrom):
        home = f"{full_name(statement, visit.frame.globals)}."
    if home.startswith("."):
        return True
    followed = evidence.modules.found if evidence.modules else {}
    for path in (home + alias.name for alias in statement.names):
        top = path.partition(".")[0]
        if path in followed or home[:-1] in followed:
            continue
        if _is_loaded(path) or top in sys.stdlib_module_names or _ON_THE_HOST.match(top):
            continue
        loaded = sys.modules.get(top)
        spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(top)
        if not (is_library(spec.origin or "") if spec else visit.is_guarded):
            return True
    return False


def _is_loaded(path: str) -> bool:
    """Whether a module, or a name in one, has been imported already."""
    parent, _, name = path.rpartition(".")
    if path in sys.modules:
        return True
    return parent in sys.modules and (name == "*" or name in vars(sys.modules[parent]))


def _is_a_skipped_class(visit: Visit) -> bool:
    return isinstance(visit.statement, ast.ClassDef) and visit.statement in visit.nodes


def _computed_members(definition: Any) -> Iterator[ast.AST]:
    """Yields the parts of a class that may compute an array, which the interpreter skips."""
    for member in (s.args if isinstance(s, FUNCTIONS) else s for s in definition.body):
        if isinstance(member, ast.arguments):
            values: list[Any] = [*member.defaults, *member.kw_defaults]
        else:
            values = [member.value if isinstance(member, ast.AnnAssign) else member]
        for value in filter(None, values):
            callees = (ast.unparse(tree.func) for tree in walk(value) if isinstance(tree, ast.Call))
            has_operands = any(isinstance(tree, ast.BinOp) and reads(tree) for tree in walk(value))
            if has_operands or not all(map(_DECLARING.fullmatch, callees)):
                yield value if isinstance(member, ast.arguments) else member


def _is_elsewhere(node: Node, evidence: Evidence, least: int) -> bool:
    """Whether it makes a large array on another GPU than the plan's."""
    if node.visit.is_aside or node.is_fused or not evidence.backend.is_gpu:
        return False
    made = (x for x in node.outputs if x.buffer.born == node.time and x.library == evidence.library)
    return any(x.nbytes > least and not x.buffer.size for x in made)


class Judge:
    """Goes through the steps that are not understood, in order, and tells which are gaps.

    A value or a call is *light* if it is known to have or make no array that matters.
    """

    def __init__(self, graph: Graph, evidence: Evidence, locate: Locator) -> None:
        self.least, self._evidence, self._locate = least_in(graph), evidence, locate
        self._light: dict[int, bool] = {}  # by the id of an unknown value: it has no large array
        self._named: set[int] = set()  # the ids of values that come from a gap

    def gaps(self, node: Node) -> Iterator[tuple[Visit, str]]:
        """Takes in a step that has not run, and yields its code if that is a gap."""
        visit, tree = node.visit, node.tree
        value = visit.values.get(tree)
        is_decorator = any(tree in getattr(s, "decorator_list", ()) for s in walk(visit.statement))
        only_wraps = is_decorator and _WRAPPING.match(path_of(value))
        if isinstance(visit.statement, _JUDGED_APART) or _is_a_skipped_class(visit) or only_wraps:
            return
        if tree is visit.statement and not (visit.values or visit.inner):  # it was skipped whole
            yield visit, quoted(tree)
        elif is_magic(tree):
            code = self._locate(visit.text, visit.line).code
            self._light[id(value)] = is_light = bool(_LIGHT_MAGIC.match(code))
            if not is_light:
                yield visit, code
        elif not (self.needs_little(node) or self._is_sized(node)):
            if not any(map(self._follows, given_to(node))):
                yield visit, quoted(tree)
            self._named.update(id(x) for x in parts(value) if type(x) is Unknown)

    def _is_sized(self, node: Node) -> bool:
        """Whether a trial has measured this very call."""
        visit, tree = node.visit, node.tree
        if any(keyword.arg == "nan_policy" for keyword in getattr(tree, "keywords", ())):
            return False  # a trial's data has no gaps
        if visit.is_aside or not self._evidence.tried.get(origin(visit.frame, tree)):
            return False
        is_dropped = isinstance(visit.statement, ast.Expr)
        return is_dropped or Unknown not in map(type, parts(visit.values.get(tree)))

    def needs_little(self, node: Node) -> bool:
        """Whether a step is light. Its result is noted as such, for the steps that use it."""
        if isinstance(node.tree, ast.With):  # each stream has a cache of its own
            return not self._evidence.backend.is_gpu
        is_light = self._is_light_step(node)
        if type(value := node.visit.values.get(node.tree)) is Unknown:
            self._light.setdefault(id(value), is_light)
        return is_light

    def _is_light_step(self, node: Node) -> bool:
        path, given = callee_path(node), given_to(node)
        gives_a_scalar = isinstance(node.tree, ast.JoinedStr | ast.NamedExpr) or _SCALAR.match(path)
        if gives_a_scalar and not any(map(self._may_run_code, given)):
            return True
        if all(map(self._is_light, given)) and not self._may_pile_up(node, given):
            return True
        return path in ("numpy.save", "cupy.save") and len(node.inputs) == 1

    def _may_run_code(self, value: Any) -> bool:
        """Whether even `len` or `print` may run the user's code, unless that is a gap already."""
        return has_hooks(value) and id(value) not in self._light and not self._follows(value)

    def _may_pile_up(self, node: Node, given: list[Any]) -> bool:
        """Whether a step's operands would matter if it kept them in each turn."""
        packed = parts([x.sources for x in given if type(x) is Unknown])
        arrays = (x for x in (*given, *packed) if type(x) is Array)
        sizes = (x.nbytes for x in arrays if x.library == self._evidence.library)
        return node.weight * max(sizes, default=0) > self.least

    def _is_light(self, value: Any) -> bool:
        if (kind := type(value)) is Array:
            is_elsewhere = self._evidence.backend.is_gpu and not backend_of(value.library).is_gpu
            # Even from a small array a call may make a large one, as `repeat` and `hist2d` do.
            return is_elsewhere or (not value.ndim and value.nbytes <= self.least)
        if kind not in (Library, Unknown):
            return kind not in (Closure, Object)
        if id(value) in self._light:
            return self._light[id(value)]
        if (path := path_of(value)) and not _is_light_path(path, self._evidence.backend.is_gpu):
            return False
        if value.path and "()" not in value.path:  # a module or a name in one, and not a result
            return True
        if not (value.origin or value.sources) and is_used_up(value):  # it may run the user's code
            return not path.startswith(("builtins", "collections", "itertools"))
        return bool(path or value.sources) and all(map(self._is_light, value.sources))

    def _follows(self, value: Any) -> bool:
        """Whether a value is made from one that a gap gave."""
        waiting, seen = [value], set()
        while waiting:
            if id(x := waiting.pop()) in self._named:
                return True
            if type(x) is Unknown and id(x) not in seen and id(x) not in self._light:
                seen.add(id(x))
                waiting += x.sources
        return False


@functools.lru_cache(1024)
def _is_light_path(path: str, is_for_a_gpu: bool) -> bool:
    is_elsewhere = is_for_a_gpu and _ON_THE_HOST.match(path)
    return bool(is_elsewhere or _SCALAR.match(path) or _LIGHT.match(path))


def given_to(node: Node) -> list[Any]:
    """Returns the callee and all the operands of a step that is not understood."""
    values, value = node.visit.values, node.visit.values.get(node.tree)
    if isinstance(node.tree, ast.stmt):
        return list(node.inputs)
    children = [
        child.value if isinstance(child, ast.keyword | ast.Starred) else child
        for child in ast.iter_child_nodes(node.tree)
    ]
    given = parts([values[child] for child in children if child in values])
    return [*node.inputs, *given, *(value.sources if type(value) is Unknown else ())]


def modelled_lines(graph: Graph) -> set[tuple[str, int]]:
    """Returns the files and lines on which the model allocates."""
    found: set[tuple[str, int]] = set()
    for visit, tree in {(n.visit, n.tree) for n in graph.nodes if n.allocated or n.workspace}:
        for part in (tree, visit.statement) if not visit.inner else (tree,):
            lines = range(getattr(part, "lineno", 0), getattr(part, "end_lineno", 0) + 1)
            found.update((visit.text.source.file, line) for line in lines)
    return found


def unexplained(
    record: Record, span: Span, space: int, is_modelled: Callable[[Frame], bool], lacking: int
) -> list[Gap]:
    """Returns the lines that allocated unknown to the model, as in a thread or a skipped branch.

    `lacking` is what the model's peak is short of the recorded one.
    """
    tally, sizes = span.tally(space), dict[Frame, int]()
    highest = peak_maker(tally)
    for index, size in tally.allocated.items():
        stack = record.stacks[index]
        is_short = index == highest and lacking * 20 > tally.peak
        if stack.owner.user and (is_short or not any(map(is_modelled, stack.frames))):
            sizes[stack.owner] = sizes.get(stack.owner, 0) + size
    return [
        Gap(frame.expression or frame.source, line_of(frame.file, frame.line), size)
        for frame, size in sizes.items()
        if size * NOTICEABLE > tally.peak
    ]


def peak_maker(tally: Tally) -> int:
    """Returns the stack that reached the peak, or if it added little, the largest one there."""
    if tally.at_peak[tally.peak_stack] * 8 >= tally.peak:
        return tally.peak_stack
    return max(tally.at_peak, key=tally.at_peak.__getitem__, default=tally.peak_stack)
