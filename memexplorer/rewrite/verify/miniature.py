"""Makes a top-level statement, and the functions that it calls, run as a trial at a small size.

The lengths that are written into the code are scaled. Random numbers come from a generator of the
trial's own. Where a step that we do not understand cannot run, its recorded value stands in.
"""

import ast
import copy
import importlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ..code.liveness import Liveness, reads
from ..code.text import walk
from ..graph import Array, Graph, Node, Plain, Unknown, Visit
from ..interpret.escape import path_of
from ..interpret.standard import PROGRESS
from ..ops.pure import ImpureError
from ..ops.table import row_of
from ..passes.change import Change
from . import data
from .bounds import Bounds, StoppedError
from .confine import Confinement, Unrun
from .trial import Trial

_HOOKS = "__trial_{}__"


def _hook(name: str, *args: ast.expr, **named: ast.expr) -> ast.Call:
    keywords = [ast.keyword(key, value) for key, value in named.items()]
    return ast.Call(ast.Name(_HOOKS.format(name), ast.Load()), list(args), keywords)


class _Hooks(Confinement):
    """A confinement whose code can also draw numbers, and go on past a step that cannot run."""

    def __init__(self, bounds: Bounds, seed: int) -> None:
        super().__init__(bounds)
        self.nodes: list[Node] = []  # the code names its steps by their places here
        self.real: Callable[[Any], Any] = lambda _: None  # makes an abstract value
        self.failed: set[int] = set()  # the steps that ran, and raised an error of their own
        self.shown: dict[str, Any] = {}  # the variables that such steps were last given
        self._generator = np.random.default_rng(seed)
        self._state = np.random.RandomState(self._generator.bit_generator)

    def globals(self) -> dict[str, Any]:
        hooks = {"draw": self._drawing, "attempt": self._attempt, "show": self._show}
        return super().globals() | {_HOOKS.format(name): hook for name, hook in hooks.items()}

    def _drawing(self, index: int) -> Callable[..., Any]:
        """Returns a function that draws as a step does, but on the host."""
        op, outputs = self.nodes[index].op, self.nodes[index].outputs
        draw = getattr(self._generator if ".Generator." in op else self._state, op.split(".")[-1])

        def on_the_host(x: Any) -> Any:
            return data.to_host(x) if hasattr(x, "ndim") and not isinstance(x, type) else x

        def call(*args: Any, **named: Any) -> Any:
            options = {key: on_the_host(x) for key, x in named.items() if key != "dtype"}
            drawn = draw(*map(on_the_host, args), **options)
            if not outputs:
                return drawn
            return importlib.import_module(outputs[0].library).asarray(drawn, outputs[0].dtype)

        return call

    def _attempt(self, index: int, step: Callable[[], Any]) -> Any:
        try:
            if type(result := step()) is not Unrun:
                return result
        except (MemoryError, StoppedError):
            raise
        except Exception as error:
            if not isinstance(error, ImpureError):
                self.failed.add(index)
        node = self.nodes[index]
        if type(value := node.visit.values.get(node.tree)) is Unknown:
            return Unrun(lambda _: None, "it needs a value that is not known")
        return self.real(value)

    def _show(self, /, **variables: Any) -> None:
        self.shown |= variables


class Miniature(Trial):
    """The trial of one top-level statement. Its `code` is what to run."""

    def __init__(
        self, graph: Graph, top: Visit, liveness: Liveness, bounds: Bounds, scale: data.Scale
    ) -> None:
        nodes = graph.nodes[top.start : top.end]
        super().__init__(Change("", "", [top], ast.unparse(top.statement)), nodes, liveness, bounds)
        self.confinement = self.hooks = _Hooks(bounds, top.block.index(top))
        self.stand_ins, self._scale, self._top = {}, scale, top
        self._nodes = {n.tree: n for n in nodes if n.op == "opaque" or row_of(n.op).is_random}
        self._runs = defaultdict[ast.AST, list[Visit]](list)  # of each statement and expression
        later = itertools.islice(graph.visits, top.number, None)
        for visit in (top, *itertools.takewhile(lambda visit: visit.parent, later)):
            for tree in (visit.statement, *visit.values):
                self._runs[tree].append(visit)
        self.code = ast.unparse(self.copy_of(top.statement))

    def copy_of(self, tree: Any) -> Any:
        """Returns the code to run in place of some of the user's."""
        if isinstance(tree, list):
            return list(map(self.copy_of, tree))
        if not isinstance(tree, ast.AST):
            return tree
        if (length := self._length(tree)) is not None:
            return ast.Constant(length)
        new: Any = copy.copy(tree)
        vars(new).update({field: self.copy_of(value) for field, value in ast.iter_fields(tree)})
        if isinstance(tree, ast.If) and self._is_a_guess(tree):
            runs = (inner for visit in self._runs[tree] for inner in visit.inner)
            taken = {inner.statement for inner in runs if not inner.is_aside}
            new.test = ast.Constant(tree.body[0] in taken)
        elif isinstance(tree, ast.Expr) and tree.value in self._nodes:
            new.value = ast.Tuple([self._showing(tree), new.value], ast.Load())
        elif isinstance(tree, ast.Call) and tree.args and (bar := self._progress_bar(tree)):
            counting = ast.Call(ast.Name("range", ast.Load()), new.args, [])
            return counting if bar.endswith("range") else new.args[0]
        elif isinstance(tree, ast.expr) and (node := self._nodes.get(tree)):
            return self._stood_in(node, new)
        return new

    def _length(self, tree: ast.AST) -> int | None:
        """Returns the small length for an expression that gives a long one, if it is to change."""
        if not (isinstance(tree, ast.Constant | ast.BinOp) and (runs := self._runs.get(tree))):
            return None
        x, is_on_top = runs[0].values[tree], runs[0].frame is self._top.frame
        if type(x) is not Plain or not x.is_known or type(x.value) is not int:
            return None
        small: int = self._scale.of(x.value)
        return small if small != x.value and (is_on_top or not reads(tree)) else None

    def _progress_bar(self, call: ast.Call) -> str:
        """Returns the path of a callee that only shows a loop's progress, or else nothing."""
        paths = (path_of(visit.values[call.func]) for visit in self._runs.get(call.func, ()))
        return next((path for path in paths if PROGRESS.fullmatch(path)), "")

    def _is_a_guess(self, branch: ast.If) -> bool:
        """Whether a test reads an unknown value, so that only the record tells how it came out."""
        values = (visit.values.get(t) for visit in self._runs[branch] for t in walk(branch.test))
        return Unknown in map(type, values)

    def _showing(self, statement: ast.Expr) -> ast.expr:
        """Returns a call that notes the numbers which a statement prints, plots or saves."""
        names = (
            name
            for name in sorted(reads(statement))
            if all(type(v.before.get(name)) in (Array, Plain) for v in self._runs[statement])
        )
        return _hook("show", **{name: ast.Name(name, ast.Load()) for name in names})

    def _stood_in(self, node: Node, new: Any) -> Any:
        """Returns the code for a draw, or for a step that we do not understand."""
        index = ast.Constant(len(self.hooks.nodes))
        self.hooks.nodes.append(node)
        if node.op != "opaque":
            new.func = _hook("draw", index)
            return new
        is_read = isinstance(getattr(new, "ctx", ast.Load()), ast.Load)
        if not is_read or isinstance(new, ast.Starred | ast.NamedExpr | ast.FormattedValue):
            return new
        step = ast.Lambda(ast.arguments([], [], None, [], [], None, []), new)
        return _hook("attempt", index, step)
