"""Replaces a run of statements by one kernel and its call, and gives the conditions for that."""

import ast
import re
from typing import Any, Literal

import numpy as np

from ...code import emit
from ...code.emit import BlockedError, code_of, indented, piece
from ...code.liveness import mentions, reads, writes
from ...code.text import FUNCTIONS, WIDTH, assigned_name, text_of, walk
from ...graph import Array, Plain, Visit
from ...model.prices import Prices
from ...model.rounding import is_float
from ...ops.effect import broadcast, items
from ...ops.table import ELEMENTWISE, OPERATORS
from .. import guards
from ..change import Change
from ..ownership import is_private, price_of_overwriting
from ..site import Site
from ..steps import is_pure
from . import naming
from .kernel import ONE, Kernel, contractible, is_fusable

_WHY = f"# `{ONE}` is 1.0. It has each product rounded, as it is without this kernel."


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
    """Whether it may be a `+=` of ours. It must raise for a larger operand; no kernel does."""
    target, text = getattr(visit.statement, "target", None), visit.text

    def updates(tree: ast.AST) -> int:
        targets = (node.target for node in walk(tree) if isinstance(node, ast.AugAssign))
        return sum(getattr(each, "id", "") == getattr(target, "id", None) for each in targets)

    return target is not None and updates(text.tree) > updates(text_of(text.source).tree)


class Fusion:
    """It writes `into` the last statement's target, over an input, or else into new arrays."""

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
            self.xp, self.imports = site.alias(self.first, "cupy", is_global=True), ""
        except BlockedError:
            self.xp = emit.unused("cp cupy", site.notebook.taken, mentions(self.text.tree))
            self.imports = f"import cupy as {self.xp}\n\n".replace("cupy as cupy\n", "cupy\n")
        self._joinable = contractible(site.nodes(visits))
        is_magnified = bool(self._joinable) and site.magnifier(self._joinable, is_slight=True)
        rounded = {node.tree for node in self._joinable} if is_magnified else set()
        self.kernel = Kernel(site, visits, self.xp, rounded)
        self.ahead: list[Visit] = []  # statements among the steps that stay outside
        self.prices: Prices = ()
        self.overwrites = ""
        views = (n for s in self.statements for n in walk(s) if isinstance(n, ast.Subscript))
        self._viewed = {getattr(view.value, "id", None) for view in views}

    def _target(self) -> ast.expr:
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
        kernel, last, computed = self.kernel, self.last, self.kernel.computed.keys()
        for visit in self.visits[: -1 if self.root else None]:
            statement: Any = visit.statement
            if isinstance(statement, ast.FunctionDef):
                kernel.define(visit)
            elif isinstance(statement, ast.Delete) and reads(statement) <= computed:
                continue
            elif self._is_inside(visit):
                kernel.step(visit)
            elif mentions(statement) & computed or writes(statement) & self._read_above(visit):
                raise BlockedError
            else:
                self.ahead.append(visit)
        steps = self.visits[: -1 if self.root else None]
        if any(_may_outgrow(visit) for visit in steps if visit not in self.ahead):
            raise BlockedError
        if self.root:
            outside = set(walk(last.statement)) - set(walk(self.root))
            names = (node for node in outside if isinstance(node, ast.Name))
            if any(name.id in computed and isinstance(name.ctx, ast.Load) for name in names):
                raise BlockedError
            kernel.finish(last, self.root)
        start, end = self.first.start, last.times[self.root][1] if self.root else last.end
        moved = self.site.graph.nodes[start:end] if self.visits[1:] else []
        if not all(is_pure(node, start, may_draw=not self.ahead) for node in moved):
            raise BlockedError
        if any(node.writes for visit in self.ahead for node in self.site.nodes([visit])):
            raise BlockedError

    def _read_above(self, visit: Visit) -> set[str]:
        """The names that the kernel's steps above a statement mention, or their callees read."""
        steps = (t for t in self.visits[: self.visits.index(visit)] if t not in self.ahead)
        return set(self.kernel.mentioned).union(*map(self.site.reads, steps))

    def _is_inside(self, visit: Visit) -> bool:
        """A step stays outside the kernel if a later one takes a view of its result."""
        statement: Any = visit.statement
        computed, name = self.kernel.computed.keys(), assigned_name(statement)
        if not is_step(visit) or not name:
            return is_step(visit) and statement.target.id in computed
        return bool(mentions(statement) & computed) or name not in self._viewed

    def _outputs(self) -> list[str]:
        """The variables that the kernel has to give."""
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
        return found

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
        body = kernel.lines(names, self._last_head(names), outputs)
        parameters, arguments = list(names.values()), list(map(self._argument, names))
        if kernel.has_one:
            if ONE in {*parameters, *kernel.mentioned}:
                raise BlockedError
            parameters, arguments, body = [*parameters, ONE], [*arguments, "1.0"], [_WHY, *body]
        helper, name = self._helper(parameters, body, is_stencil=is_stencil)
        reduction = last.nodes[kernel.reduction] if kernel.reduction else None
        is_summed = (
            reduction
            and is_float(reduction)
            and "max" not in reduction.op
            and "min" not in reduction.op
        )
        lines = [code_of(self.text, [visit.statement]) for visit in self.ahead]
        removes = {name for name in kernel.computed if name in last.after} - set(outputs)
        removes -= writes(last.statement) if self.root else set()
        where = f", which writes into `{piece(self.text, self.target)}`" if self.target else ""
        return Change(
            "fuse",
            f"Fuse {kernel.operations} steps into one kernel{where}.",
            self.visits,
            "\n".join([*lines, self._call(name, arguments, outputs)]),
            self._guards(written, len(results)),
            helper,
            removes=removes if self.site.is_top_level(last) else set(),
            prices=self.prices,
            overwrites=self.overwrites,
            reorders=bool(kernel.reduction),
            rounds=[reduction] if reduction and is_summed else [],
            may_round=[
                n for n in self.site.nodes(self.visits) if n.op in ELEMENTWISE and is_float(n)
            ],
        )

    def _argument(self, key: str) -> str:
        """Where an operand might outgrow the target, `broadcast_to` raises for it."""
        code, x = piece(self.text, self.kernel.trees[key]), self.kernel.values[key]
        target = ast.unparse(self.target) if self.target and self.root else key
        if key == target or type(x) is not Array or not x.ndim or not _may_outgrow(self.last):
            return code
        return f"{self.xp}.broadcast_to({code}, {target}.shape)"

    def _check_the_shapes(self, results: list[Array]) -> None:
        """A kernel gives all of its results the shape that its operands broadcast to."""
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
        """`x = f(x)` can write over the old `x`, if nothing else has it."""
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
        if not fits or written.library != "cupy":
            raise BlockedError
        key = ast.unparse(self.target or self.last.statement)
        for other, x in self.kernel.values.items():
            if type(x) is Array and other != key and written.buffer in (x.buffer, *x.buffer.may_be):
                raise BlockedError(f"`{other}` shares memory with the target")

    def _last_head(self, names: dict[str, str]) -> str:
        """What stands before the kernel's last expression."""
        if not self.target:
            return "return "
        statement, name = self.last.statement, names[ast.unparse(self.target)]
        if not (self.root and isinstance(statement, ast.AugAssign)):
            return f"{name}[...] = "
        if not (sign := OPERATORS[type(statement.op)][1]):
            raise BlockedError
        return f"{name} {sign}= "

    def _helper(self, names: list[str], body: list[str], *, is_stencil: bool) -> tuple[str, str]:
        """The definition and its name. There is no definition where the text has the same one."""

        def definition(name: str) -> str:
            head = emit.call(f"def {name}", names, WIDTH, ":")
            return "\n".join([f"@{self.xp}.fuse()", head, *map(indented, body)])

        around = list(self.text.around(self.first.statement))
        for other in self.text.tree.body[: self.text.position[around[-1][0]]]:
            if isinstance(other, ast.FunctionDef) and definition(other.name) in self.text.text:
                return "", other.name
        owners = [o.name for _, o, _ in around if isinstance(o, (*FUNCTIONS, ast.ClassDef))]
        place = "_".join(owner.strip("_").lower() for owner in reversed(owners))
        written = self.target or next(iter(getattr(self.last.statement, "targets", ())), None)
        is_whole_function = place and not self.root and len(self.kernel.computed) > 1
        subject = "" if written is None or is_whole_function else naming.noun(written)
        verb = "stencil" if is_stencil else "update" if self.target else "fused"
        wishes = [[place, verb]] * is_stencil + [[place, verb, subject]]
        if place and subject and not self.target:
            wishes = [[place, subject], [place, subject, verb]]
        wishes += [[place, name] for name in list(self.kernel.computed)[-1:] if place]
        spelt = (re.sub(r"[^A-Za-z0-9_]|^\d", "", "_".join(filter(None, w))) for w in wishes)
        taken = (self.site.notebook.taken, mentions(self.text.tree), self.first.frame.globals)
        name = emit.unused(" ".join(word.strip("_") for word in spelt), *taken)
        return self.imports + definition(name), name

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
        call = call.replace("\n", f"\n{text.indent(statement)}")
        return code_of(text, [statement], [text.rename(self.root, call)])

    def _guards(self, written: Array | None, results: int) -> list[str]:
        """Fused code takes a number or a small integer for another type than plain code does."""
        site, first, overwrites = self.site, self.first, self.into == "input"
        within = [*self.kernel.trees.values(), *(visit.statement for visit in self.ahead)]
        used = guards.inputs_of(self.visits, within)
        arrays = {p: x for p, x in guards.arrays_in(used).items() if x.library == "cupy"}
        typed = {path: x for path, x in used.items() if path in arrays or type(x) is not Array}
        if not overwrites and not any(
            n.numbers for n in site.nodes(self.visits) if n.op in ELEMENTWISE
        ):
            own = {path for path, x in arrays.items() if is_private(site, first, path, x)}
            typed = {path: x for path, x in typed.items() if path not in own}
        found = guards.dtypes(site, first, typed, by_kind=not overwrites)
        found += guards.ranks(arrays) if self.kernel.reduction else []
        if self.kernel.widens:
            site.need_builtins(first, "type", "int", "float")
            kinds = {path: type(x.value) for path, x in used.items() if type(x) is Plain}
            found += [
                f"type({path}) is {f'{self.xp}.' * issubclass(kind, np.generic)}{kind.__name__}"
                for path, kind in kinds.items()
                if kind in (int, float) or issubclass(kind, np.number)
            ]
        if results > 1 or overwrites:
            whole = max(arrays, key=lambda path: arrays[path].size, default="")
            alike = [path for path, x in arrays.items() if x.shape == arrays[whole].shape]
            found += [f"{path}.shape == {whole}.shape" for path in alike if path != whole]
            found += guards.ranks(arrays) if overwrites and len(alike) < len(arrays) else []
        if written:
            shared = {x.buffer for x in self.kernel.values.values() if type(x) is Array}
            targets = {path: x for path, x in arrays.items() if x.buffer is written.buffer}
            others = {p: x for p, x in arrays.items() if x.buffer in shared and p not in targets}
            found += guards.apart(site, first, targets, others)
        return found
