"""Replaces a run of statements by one kernel and its call, and gives the conditions for that."""

import ast
from typing import Any, Literal

import numpy as np

from ...code import emit
from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, code_of, indented, piece
from ...code.liveness import mentions, reads, writes
from ...code.text import WIDTH, assigned_name, text_of, walk
from ...graph import Array, Node, Plain, Visit
from ...model.prices import Prices
from ...model.rounding import is_float
from ...ops.backends import CUPY, backend_of
from ...ops.effect import broadcast, items
from ...ops.table import ELEMENTWISE, OPERATORS, is_square, row_of
from .. import guards, origins
from ..change import Change
from ..ownership import price_of_overwriting
from ..repeats import shape_of, working
from ..site import Site
from ..steps import is_pure, names_in
from . import naming, sharing
from .kernel import ONE, Kernel, contractible, hangs_on_dtypes, is_fusable

_MOST_PARAMETERS = 11  # unless a budget needs the kernel. A 9-point stencil has as many
_FEWEST_STEPS = 3  # of cheap ones, unless they are a stencil or a budget needs the kernel
_WHY = f"# `* {ONE}` (1.0) stops the compiler from merging * and +, which would round differently."
_PUZZLING = 8  # the lines that such a kernel costs besides its own


def is_step(visit: Visit) -> bool:
    """Whether a statement can be a line of a kernel."""
    statement: Any = visit.statement
    if isinstance(statement, ast.AugAssign):
        is_named = isinstance(statement.target, ast.Name)
        return is_named and type(visit.values.get(statement.target)) is Array
    if not assigned_name(statement):
        return False
    callee = getattr(visit.values.get(getattr(statement.value, "func", None)), "tree", None)
    return is_fusable(visit, statement.value) or any(t.statement is callee for t in visit.block)


def _may_outgrow(visit: Visit) -> bool:
    """Whether a statement may be a `+=` that an earlier change wrote.

    Such a statement relies on raising for a larger operand, which a kernel does not do.
    """
    target, text = getattr(visit.statement, "target", None), visit.text

    def updates(tree: ast.AST) -> int:
        targets = (node.target for node in walk(tree) if isinstance(node, ast.AugAssign))
        return sum(getattr(each, "id", "") == getattr(target, "id", None) for each in targets)

    return target is not None and updates(text.tree) > updates(text_of(text.source).tree)


class Fusion:
    """One attempt to fuse some statements, ending in the expression `root` if there is one.

    The kernel writes `into` the last statement's target, or over an input, or else into new arrays.
    """

    def __init__(
        self,
        site: Site,
        visits: list[Visit],
        root: ast.expr | None,
        into: Literal["target", "input"] | None,
    ) -> None:
        self.site, self.visits, self.root, self.into = site, visits, root, into
        self.first, self.last, self.text = visits[0], visits[-1], visits[0].text
        self.statements = [visit.statement for visit in visits]
        self.target = self._target() if into == "target" else None
        if into == "input" and root:
            raise BlockedError
        try:
            self.xp, self.imports = site.alias(self.first, CUPY.name, is_global=True), ""
        except BlockedError:
            self.xp = emit.unused("cp cupy", site.notebook.taken, mentions(self.text.tree))
            self.imports = (
                "import cupy\n\n" if self.xp == "cupy" else f"import cupy as {self.xp}\n\n"
            )
        joinable = contractible(site.nodes(visits))
        is_magnified = bool(joinable) and site.magnifier(joinable, is_slight=True)
        rounded = {node.tree for node in joinable} if is_magnified else set()
        self.kernel = Kernel(site, visits, self.xp, rounded, sharing.twins_of(site, visits))
        self.kernel.may_split = into is None
        self.ahead: list[Visit] = []  # statements among the steps that stay outside
        self.prices: Prices = ()
        self.overwrites = ""
        views = (n for s in self.statements for n in walk(s) if isinstance(n, ast.Subscript))
        self._viewed = {getattr(view.value, "id", None) for view in views}

    def _target(self) -> ast.expr:
        """Returns the view or the variable that the last statement writes into."""
        statement: Any = self.last.statement
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        view = self.last.nodes.get(targets[0])
        if targets[1:] or not view or view.op not in ("view", "load"):
            raise BlockedError
        if self.root is not statement.value:
            raise BlockedError
        target: Any = targets[0]
        is_whole = isinstance(target, ast.Subscript) and ast.unparse(target.slice) in ("...", ":")
        return target.value if is_whole else target  # type: ignore[no-any-return]

    def _read(self) -> None:
        """Puts each statement into the kernel, or ahead of it."""
        last, steps = self.last, self.visits[:-1] if self.root else self.visits
        for visit in steps:
            self._place(visit)
        if any(_may_outgrow(visit) for visit in steps if visit not in self.ahead):
            raise BlockedError
        if self.site.aim.budget is None and self.target and _may_outgrow(last):
            raise BlockedError  # nobody would keep a kernel amid our own steps in place
        if self.root:
            uses = set(names_in(last.statement, *self.kernel.computed)) - set(walk(self.root))
            if any(isinstance(use.ctx, ast.Load) for use in uses):
                raise BlockedError
            self.kernel.finish(last, self.root)
        start, end = self.first.start, last.times[self.root][1] if self.root else last.end
        moved = self.site.graph.nodes[start:end] if self.visits[1:] else []
        if not all(is_pure(node, start, may_draw=not self.ahead) for node in moved):
            raise BlockedError
        if any(node.writes for visit in self.ahead for node in self.site.nodes([visit])):
            raise BlockedError

    def _place(self, visit: Visit) -> None:
        statement, computed = visit.statement, self.kernel.computed.keys()
        if isinstance(statement, ast.FunctionDef):
            self.kernel.define(visit)
        elif isinstance(statement, ast.Delete) and reads(statement) <= computed:
            return
        elif self._is_inside(visit):
            self.kernel.step(visit)
        elif mentions(statement) & computed or writes(statement) & self._read_above(visit):
            raise BlockedError
        else:
            self.ahead.append(visit)

    def _read_above(self, visit: Visit) -> set[str]:
        """Returns the names that the steps above a statement mention, or their callees read."""
        steps = (t for t in self.visits[: self.visits.index(visit)] if t not in self.ahead)
        return set(self.kernel.mentioned).union(*map(self.site.reads, steps))

    def _is_inside(self, visit: Visit) -> bool:
        """Whether a statement goes into the kernel, which it cannot if its result is sliced."""
        statement: Any = visit.statement
        computed, name = self.kernel.computed.keys(), assigned_name(statement)
        if not is_step(visit) or not name:
            return is_step(visit) and statement.target.id in computed
        return bool(mentions(statement) & computed) or name not in self._viewed

    def _outputs(self) -> list[str]:
        """Returns the variables that the kernel has to give."""
        site, last, statements = self.site, self.last, self.statements
        liveness, computed = site.liveness(last), self.kernel.computed
        again = assigned_name(last.statement) if self.root else None
        found = [
            name
            for name in computed
            if name in last.after and name != again
            if liveness.is_needed(name, statements) or site.would_show_through(self.visits, name)
        ]
        frames = {node.visit.frame for node in site.nodes(self.visits)} - {self.first.frame}
        calls_out = self.visits[1:] and any(frame.tree not in statements for frame in frames)
        if calls_out and any(liveness.is_captured(name, statements[-1]) for name in computed):
            raise BlockedError
        if bool(found) == bool(self.root) or any(type(computed[n]) is not Array for n in found):
            why = "is read later, so one kernel cannot do without it"
            raise BlockedError(f"`{found[0]}` {why}" if found else "")
        if found[1:] and len(found) == len(computed) and self._is_repeated():
            raise BlockedError  # each of them can call one short kernel
        return found

    def _is_repeated(self) -> bool:
        """Whether all its statements have the same shape."""
        return len({str(shape_of(self.site, visit)) for visit in working(self.visits)}) == 1

    def change(self) -> Change:
        self._read()
        kernel, last, outputs = self.kernel, self.last, self._outputs()
        results = [kernel.computed[name] for name in outputs]
        results += items(last.values[self.root]) if self.root else []
        self._check_the_shapes(results)
        written = None
        if self.into:
            written = last.values[self.target] if self.target else self._choose_an_input(outputs)
            self._check_the_target(written, results[0])
            kernel.add_target(self.target, written)
        names, is_stencil = naming.parameters(kernel, self.target, written)
        if self.site.aim.budget is None and not is_stencil and self._is_trifling():
            raise BlockedError
        body = kernel.lines(names, self._last_head(names), outputs)
        parameters, arguments = list(names.values()), list(map(self._argument, names))
        if kernel.has_one:
            if ONE in {*parameters, *kernel.mentioned}:
                raise BlockedError
            parameters, arguments, body = [*parameters, ONE], [*arguments, "1.0"], [_WHY, *body]
        if len(parameters) > _MOST_PARAMETERS and self.site.aim.budget is None:
            raise BlockedError(f"one kernel for it would take {len(parameters)} arguments")
        name = naming.function(kernel, self.target, outputs, is_stencil=is_stencil)
        helper, name, passed = self._helper(parameters, body, name)
        arguments = [arguments[parameters.index(each)] for each in passed]
        lines = [code_of(self.text, [visit.statement]) for visit in self.ahead]
        rounds, may_round = self._rounding()
        where = f", which writes into `{piece(self.text, self.target)}`" if self.target else ""
        return Change(
            "fuse",
            f"Fuse {kernel.operations} steps into one kernel{where}.",
            self.visits,
            "\n".join([*lines, self._call(name, arguments, outputs)]),
            self._guards(written, len(results)),
            helper,
            first_user=sharing.first_user(self.visits, kernel.twins),
            removes=self._removed(outputs),
            prices=self.prices,
            overwrites=self.overwrites,
            reorders=bool(kernel.reduction),
            rounds=rounds,
            may_round=may_round,
            clutter=_PUZZLING if kernel.has_one and helper else 0,
        )

    def _is_trifling(self) -> bool:
        """Whether it has only a step or two of plain arithmetic, which nobody makes a kernel of."""
        kernel, last = self.kernel, self.last
        end = last.times[self.root][1] if self.root else last.end
        nodes = self.site.graph.nodes[self.first.start : end]
        is_costly = any(row_of(node.op).is_costly and not is_square(node) for node in nodes)
        return kernel.operations < _FEWEST_STEPS and not (is_costly or kernel.reduction)

    def _removed(self, outputs: list[str]) -> set[str]:
        """Returns the top-level variables that then exist only inside the kernel."""
        if not self.site.is_top_level(self.last):
            return set()
        names = {name for name in self.kernel.computed if name in self.last.after} - set(outputs)
        return names - writes(self.last.statement) if self.root else names

    def _rounding(self) -> tuple[list[Node], list[Node]]:
        """Returns the steps that the kernel rounds differently, and those that it may."""
        reductions = [self.last.nodes[self.kernel.reduction]] if self.kernel.reduction else []
        sums = [node for node in reductions if is_float(node) and row_of(node.op).adds]
        return sums, [
            n for n in self.site.nodes(self.visits) if n.op in ELEMENTWISE and is_float(n)
        ]

    def _argument(self, key: str) -> str:
        """Returns an argument's code. If it might outgrow the target, `broadcast_to` raises."""
        code, x = piece(self.text, self.kernel.trees[key]), self.kernel.values[key]
        target = ast.unparse(self.target) if self.target and self.root else key
        if key == target or type(x) is not Array or not x.ndim or not _may_outgrow(self.last):
            return code
        return f"{self.xp}.broadcast_to({code}, {target}.shape)"

    def _check_the_shapes(self, results: list[Array]) -> None:
        """Raises unless each result has the shape that all the operands broadcast to."""
        kernel = self.kernel
        try:
            shape = broadcast(x.shape for x in kernel.values.values() if type(x) is Array)
        except ValueError:
            raise BlockedError from None
        if not kernel.reduction and {x.shape for x in results} != {shape}:
            raise BlockedError
        if kernel.operations < (1 if self.into else 2):
            raise BlockedError

    def _choose_an_input(self, outputs: list[str]) -> Array:
        """Returns the old `x` of `x = f(x)`, which the kernel is then to write over."""
        name, first = outputs[0], self.first
        x, result = first.before.get(name), self.kernel.computed[name]
        if outputs[1:] or name not in self.kernel.values or type(x) is not Array or self.ahead:
            raise BlockedError
        if (x.shape, x.dtype) != (result.shape, result.dtype):
            raise BlockedError
        self.target, self.overwrites = self.kernel.trees[name], name
        self.prices = price_of_overwriting(self.site, first, name)
        return x

    def _check_the_target(self, written: Array, result: Array) -> None:
        if self.kernel.reduction or not np.can_cast(result.dtype, written.dtype, "same_kind"):
            raise BlockedError
        fits = written.ndim and broadcast([written.shape, result.shape]) == written.shape
        if not fits or not backend_of(written.library).can_fuse:
            raise BlockedError
        key = ast.unparse(self.target or self.last.statement)
        for other, x in self.kernel.values.items():
            if type(x) is Array and other != key and written.buffer in (x.buffer, *x.buffer.may_be):
                raise BlockedError(f"`{other}` shares memory with the target")

    def _last_head(self, names: dict[str, str]) -> str:
        """Returns what stands before the kernel's last expression, such as `out[...] = `."""
        if not self.target:
            return "return "
        statement, name = self.last.statement, names[ast.unparse(self.target)]
        if not (self.root and isinstance(statement, ast.AugAssign)):
            return f"{name}[...] = "
        if not (sign := OPERATORS[type(statement.op)][1]):
            raise BlockedError
        return f"{name} {sign}= "

    def _helper(self, names: list[str], body: list[str], name: str) -> tuple[str, str, list[str]]:
        """Returns the kernel's definition, its name, and the parameters to pass it in order.

        The definition is empty if the text has a kernel that does the same.
        """
        head = emit.call(f"def {name}", names, WIDTH, ":")
        definition = "\n".join([f"@{self.xp}.fuse()", head, *map(indented, body)])
        found = sharing.existing(self.site, self.first, definition)
        if found and (found[1] == names or not self.kernel.has_effects):
            return "", *found
        return self.imports + definition, name, names

    def _call(self, name: str, arguments: list[str], outputs: list[str]) -> str:
        text, statement, room = self.text, self.last.statement, self.site.room(self.last)
        if self.target:
            remarks = emit.comments_in(text, statement) if self.root else []
            return emit.with_comments(emit.call(name, arguments, room), remarks)
        if not self.root:
            return emit.call(f"{', '.join(outputs)} = {name}", arguments, room)
        call = f"{name}({', '.join(arguments)})"
        code = code_of(text, [statement], [text.rename(self.root, call)])
        strings = (tree for tree in walk(statement) if isinstance(tree, ast.JoinedStr))
        if max(map(len, code.split("\n"))) <= room or any(self.root in walk(s) for s in strings):
            return code
        call = emit.call(name, arguments, min(room, len(call) - 1))
        call = call.replace("\n", f"\n{text.indent(self.root)}")
        return code_of(text, [statement], [text.rename(self.root, call)])

    def _guards(self, written: Array | None, results: int) -> list[Condition]:
        within = [*self.kernel.trees.values(), *(visit.statement for visit in self.ahead)]
        used = guards.inputs_of(self.visits, within)
        arrays = {p: x for p, x in guards.arrays_in(used).items() if backend_of(x.library).can_fuse}
        found = self._dtypes(used, arrays)
        if self.kernel.reduction:
            found += guards.ranks(arrays)
        if self.kernel.widens:
            found += self._types_of_numbers(used)
        if results > 1 or self.overwrites:
            found += self._shapes(arrays)
        if written:
            shared = {x.buffer for x in self.kernel.values.values() if type(x) is Array}
            targets = {path: x for path, x in arrays.items() if x.buffer is written.buffer}
            others = {p: x for p, x in arrays.items() if x.buffer in shared and p not in targets}
            found += guards.apart(self.site, self.first, targets, others)
        return found

    def _dtypes(self, used: dict[str, Any], arrays: dict[str, Array]) -> list[Condition]:
        """Returns guards on dtypes, since a kernel has its own rules for promoting them."""
        site, first = self.site, self.first
        typed = {path: x for path, x in used.items() if path in arrays or type(x) is not Array}
        is_once = first.parent is None  # so no other run can have a number for one of the arrays
        has_other_rules = self.overwrites or hangs_on_dtypes(site.nodes(self.visits))
        if not has_other_rules and (is_once or len(arrays) == len(self.kernel.values) == 1):
            return []
        return guards.dtypes(site, first, typed, by_kind=not self.overwrites)

    def _types_of_numbers(self, used: dict[str, Any]) -> list[Condition]:
        self.site.need_builtins(self.first, "type", "int", "float")
        found, kernel = [], self.kernel
        numbers = [tree for key, tree in kernel.trees.items() if type(kernel.values[key]) is Plain]
        passed = guards.inputs_of(self.visits, numbers)
        for path, x in used.items():
            if path not in passed and origins.is_number(self.site, self.first, path):
                continue  # it is such as the length in a call that makes an operand
            if type(x) is Plain and type(x.value) in (int, float):
                found.append(Need.TYPE.of(path, type(x.value).__name__))
            elif type(x) is Plain and isinstance(x.value, np.number):
                found.append(Need.TYPE.of(path, f"{self.xp}.{type(x.value).__name__}"))
        return found

    def _shapes(self, arrays: dict[str, Array]) -> list[Condition]:
        whole = max(arrays, key=lambda path: arrays[path].size, default="")
        alike = [path for path, x in arrays.items() if x.shape == arrays[whole].shape]
        found = [Need.SAME_SHAPE.of(path, whole) for path in alike if path != whole]
        return (
            found + guards.ranks(arrays) if self.overwrites and len(alike) < len(arrays) else found
        )
