"""Turns elementwise steps into one GPU kernel, which writes where the result belongs.

Before:
    new[1:-1] = 0.5 * (u[2:] + u[:-2])

After:
    @cp.fuse()
    def stencil(out, right, left):
        out[...] = 0.5 * (right + left)

    stencil(new[1:-1], u[2:], u[:-2])
"""

import ast
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import emit
from ..emit import BlockedError, Change, code_of, indented, piece
from ..graph import Array, Turn
from ..liveness import mentions, reads, writes
from ..ops.effect import broadcast
from ..ops.table import ELEMENTWISE, OPERATORS
from ..text import FUNCTIONS, assigned_name, is_simple, walk
from . import site as asking
from .kernel import Kernel, is_fusable, operands, reduction_under
from .site import Site

_MOST_STATEMENTS, _MOST_OFFERED = 400, 3


def changes(site: Site) -> Iterator[Change]:
    if site.node.turn.is_aside or not any(
        x.library == "cupy" for x in (*site.node.outputs, *site.node.inputs)
    ):
        if site.node.op != "kernel":
            return
    tried: set[object] = set()
    for turn in site.making_turns():
        count = 0
        for turns, root in _stretches(site, turn):
            if count == _MOST_OFFERED or (key := (turns[0], turns[-1], root)) in tried:
                continue
            tried.add(key)
            for into in ("target", "input", None):
                try:
                    change = _Fusion(site, turns, root, into).change()
                except BlockedError as error:
                    site.reasons.append(str(error))
                    continue
                yield change
                if not change.price:
                    count += 1
                    break


def _is_step(turn: Turn) -> bool:
    """Whether a statement can be a line of a kernel."""
    statement: Any = turn.statement
    if isinstance(statement, ast.AugAssign):
        return (
            isinstance(statement.target, ast.Name)
            and type(turn.values.get(statement.target)) is Array
        )
    return bool(assigned_name(statement)) and (
        is_fusable(turn, statement.value) or _calls_a_neighbour(turn)
    )


def _calls_a_neighbour(turn: Turn) -> bool:
    call = getattr(turn.statement, "value", None)
    function = turn.values.get(getattr(call, "func", turn.statement))
    return any(other.statement is getattr(function, "tree", None) for other in turn.block)


def roots_of(turn: Turn) -> list[ast.expr]:
    """A statement's largest fusable expressions, the bulkiest first."""
    found, pending = [], [getattr(turn.statement, "value", None)]
    for tree in filter(None, pending):
        if is_fusable(turn, tree) or reduction_under(turn, tree):
            found.append(tree)
        if not is_fusable(turn, tree) or reduction_under(turn, tree):
            if not isinstance(tree, ast.Lambda | ast.IfExp | ast.BoolOp) and not hasattr(
                tree, "generators"
            ):
                pending += ast.iter_child_nodes(tree)
        else:
            pending += _leaves(turn, tree)
    return sorted(
        found,
        key=lambda tree: (
            -max(x.nbytes for x in (*turn.nodes[tree].inputs, *turn.nodes[tree].outputs))
        ),
    )[:3]


def _leaves(turn: Turn, tree: ast.expr) -> list[ast.expr]:
    if not is_fusable(turn, tree):
        return [tree]
    return [leaf for part in operands(turn, tree) for leaf in _leaves(turn, part)]


def _stretches(site: Site, turn: Turn) -> Iterator[tuple[list[Turn], ast.expr | None]]:
    """Runs of statements, with the expression in the last one that the kernel gives, if not all of it."""
    block = turn.block
    here = first = last = block.index(turn)

    def may_join(other: Turn) -> bool:
        is_plain = is_simple(other.statement) or isinstance(other.statement, ast.FunctionDef)
        return is_plain and all(asking.is_pure(n, block[0].start) for n in site.nodes([other]))

    while first and here - first < _MOST_STATEMENTS and may_join(block[first - 1]):
        first -= 1
    while last + 1 < len(block) and last - first < _MOST_STATEMENTS and may_join(block[last]):
        last += 1
    steps = [
        i
        for i in range(first, last + 1)
        if _is_step(block[i]) or isinstance(block[i].statement, ast.FunctionDef)
    ]
    chain = _chain(block, here, first, last)
    starts = dict.fromkeys(
        [min([here, *steps]), chain[0], *(max(here - i, chain[0]) for i in (2, 1, 0))]
    )
    ends = dict.fromkeys([last, max([here, *steps]), chain[1] + 1, chain[1], here])
    for start in starts:
        for end in (end for end in ends if end <= last and is_simple(block[end].statement)):
            turns = block[start : end + 1]
            if _is_step(block[end]):
                yield turns, None
            if (
                not _is_step(block[end])
                or isinstance(block[end].statement, ast.AugAssign)
                or start == end
            ):
                whole = getattr(block[end].statement, "value", None)
                found = [
                    r
                    for r in roots_of(block[end])
                    if r is not whole
                    or not assigned_name(block[end].statement)
                    or not _is_step(block[end])
                ]
                is_name = isinstance(whole, ast.Name) and not isinstance(
                    block[end].statement, ast.Return | ast.Expr
                )
                yield from ((turns, root) for root in [*found, *[whole] * is_name])


def _chain(block: list[Turn], here: int, first: int, last: int) -> tuple[int, int]:
    """The steps around one that follow each other with nothing between."""
    low = high = here
    while low > first and _is_step(block[low - 1]):
        low -= 1
    while high < last and _is_step(block[high + 1]):
        high += 1
    return low, high


class _Fusion:
    """`into` is `target` to write into the last statement's, or `input` to write over an operand."""

    def __init__(
        self, site: Site, turns: list[Turn], root: ast.expr | None, into: str | None
    ) -> None:
        self.site, self.turns, self.root, self.into = site, turns, root, into
        self.first, self.last, self.text = turns[0], turns[-1], turns[0].text
        self.statements = [turn.statement for turn in turns]
        try:
            self.xp, self.imports = site.alias(self.first, "cupy", is_global=True), ""
        except BlockedError:
            self.xp = emit.unused("cp cupy", site.notebook.taken, mentions(self.text.tree))
            self.imports = f"import cupy as {self.xp}\n\n".replace("cupy as cupy\n", "cupy\n")
        self.kernel = Kernel(site, turns, self.xp)
        self.ahead: list[Turn] = []
        self.target: ast.expr | None = None
        self.price = self.overwrites = ""

    def _read(self) -> None:
        kernel, last = self.kernel, self.last
        statement: Any = last.statement
        if self.into == "target":
            self.target = (
                statement.target
                if isinstance(statement, ast.AugAssign)
                else getattr(statement, "targets", [None])[-1]
            )
            view = last.nodes.get(self.target)  # type: ignore[arg-type]
            if (
                self.root is not statement.value
                or not view
                or view.op not in ("view", "load")
                or getattr(statement, "targets", [0])[1:]
            ):
                raise BlockedError
            if ast.unparse(getattr(self.target, "slice", statement)) in ("...", ":"):
                self.target = self.target.value  # type: ignore[union-attr]
        elif self.into and self.root:
            raise BlockedError
        for turn in self.turns[: -1 if self.root else None]:
            if isinstance(turn.statement, ast.FunctionDef):
                kernel.define(turn)
            elif (
                isinstance(turn.statement, ast.Delete)
                and reads(turn.statement) <= kernel.computed.keys()
            ):
                continue
            elif _is_step(turn) and (
                assigned_name(turn.statement)
                or reads(turn.statement.target) <= kernel.computed.keys()
            ):  # type: ignore[attr-defined]
                kernel.step(turn)
            elif (
                mentions(turn.statement) & kernel.computed.keys()
                or writes(turn.statement) & kernel.mentioned
            ) or any(node.writes for node in self.site.nodes([turn])):
                raise BlockedError
            else:
                self.ahead.append(turn)
        if self.root:
            outside = [
                n for n in walk(statement) if isinstance(n, ast.Name) and n not in walk(self.root)
            ]
            if any(n.id in kernel.computed and isinstance(n.ctx, ast.Load) for n in outside):
                raise BlockedError
            kernel.finish(last, self.root)
        early = self.site.profile.graph.nodes[
            self.first.start : last.times[self.root][1] if self.root else last.end
        ]
        if self.turns[1:] and not all(
            asking.is_pure(node, self.first.start, may_draw=True) for node in early
        ):
            raise BlockedError
        if self.ahead and not all(asking.is_pure(node, self.first.start) for node in early):
            raise BlockedError

    def _outputs(self) -> list[str]:
        liveness, statements = self.site.liveness(self.last), self.statements
        is_top_level = self.site.is_top_level(self.last)
        again = (
            writes(self.last.statement)
            if self.root and assigned_name(self.last.statement)
            else set()
        )
        found = [
            name
            for name in self.kernel.computed
            if name in self.last.after and name not in again
            if liveness.is_needed(name, statements)
            or (is_top_level and liveness.is_assigned_elsewhere(name, statements))
        ]
        if (
            any(liveness.is_captured(name, statements[-1]) for name in self.kernel.computed)
            and self.turns[1:]
        ):
            if any(
                n.turn.frame is not self.first.frame and n.turn.frame.tree not in statements
                for n in self.site.nodes(self.turns)
            ):
                raise BlockedError
        if bool(found) == bool(self.root) or any(
            type(self.kernel.computed[name]) is not Array for name in found
        ):
            raise BlockedError(f"`{found[0]}` is read later" if found else "")
        return found

    def change(self) -> Change:
        self._read()
        kernel, last, site = self.kernel, self.last, self.site
        outputs = self._outputs()
        results = (
            [last.values[self.root]] if self.root else [kernel.computed[name] for name in outputs]
        )
        arrays = [x for x in kernel.values.values() if type(x) is Array]
        try:
            shape = broadcast(x.shape for x in arrays)
        except ValueError:
            raise BlockedError from None
        if kernel.operations < 2 - bool(self.into) or (
            not kernel.reduction and {x.shape for x in results} != {shape}
        ):
            raise BlockedError
        if self.into == "input":
            self._choose_an_input(outputs)
        written = (
            None
            if self.target is None
            else last.values[self.target]
            if self.into == "target"
            else self.first.before[self.overwrites]
        )
        if written:
            self._check_the_target(written, results[0])
        names = kernel.name_parameters(self.target, written)
        body = kernel.lines(names, self._last_line(names, outputs))
        helper, name = self._helper(list(names.values()), body)
        arguments = [piece(self.text, tree) for tree in map(kernel.trees.__getitem__, names)]
        room = site.room(self.first)
        if self.target:
            code = emit.call(name, arguments, room)
        elif self.root:
            code = self._in_place_of_the_root(name, arguments)
        else:
            code = emit.call(f"{', '.join(outputs)} = {name}", arguments, room)
        remarks = emit.comments_in(self.text, last.statement) if self.target and self.root else []
        lines = [
            *(code_of(self.text, [turn.statement]) for turn in self.ahead),
            emit.with_comments(code, remarks),
        ]
        removes = {
            n
            for n in kernel.computed
            if n not in outputs
            and n in last.after
            and not (self.root and n in writes(last.statement))
        }
        what = f"Fuse {kernel.operations} steps into one kernel"
        return Change(
            "fuse",
            f"{what}, which writes into `{piece(self.text, self.target)}`."
            if self.target
            else f"{what}.",
            self.turns,
            "\n".join(lines),
            self._guards(written, len(outputs)),
            helper,
            removes=removes if site.is_top_level(last) else set(),
            price=self.price,
            overwrites=self.overwrites,
            reorders=bool(kernel.reduction),
        )

    def _choose_an_input(self, outputs: list[str]) -> None:
        """`x = f(x)` can write over the old `x`, if nothing else has it."""
        name, first = outputs[0], self.first
        x, result = first.before.get(name), self.kernel.computed[name]
        if outputs[1:] or name not in self.kernel.values or type(x) is not Array or self.ahead:
            raise BlockedError
        if (x.shape, x.dtype) != (result.shape, result.dtype):
            raise BlockedError
        self.target, self.overwrites = self.kernel.trees[name], name
        self.price = asking.price_of_overwriting(self.site, first, name)

    def _check_the_target(self, written: Array, result: Array) -> None:
        kernel, key = self.kernel, ast.unparse(self.target or self.last.statement)
        if kernel.reduction or not np.can_cast(result.dtype, written.dtype, "same_kind"):
            raise BlockedError
        if (
            broadcast([written.shape, result.shape]) != written.shape
            or not written.ndim
            or written.library != "cupy"
        ):
            raise BlockedError
        for other, x in kernel.values.items():
            if (
                type(x) is Array
                and other != key
                and (x.buffer is written.buffer or written.buffer in x.buffer.may_be)
            ):
                raise BlockedError(f"`{other}` shares memory with the target")

    def _last_line(self, names: dict[str, str], outputs: list[str]) -> tuple[str, list[str]]:
        """What stands before the kernel's last expression, and the names that it gives, if any."""
        statement = self.last.statement
        if not self.target:
            return "return ", outputs
        name = names[ast.unparse(self.target)]
        if self.root and isinstance(statement, ast.AugAssign):
            if not OPERATORS[type(statement.op)][1]:
                raise BlockedError
            return f"{name} {OPERATORS[type(statement.op)][1]}= ", outputs
        return f"{name}[...] = ", outputs

    def _helper(self, parameters: list[str], body: list[str]) -> tuple[str, str]:
        """The definition and its name. There is no definition where the text has the same one."""

        def definition(name: str) -> str:
            head = emit.call(f"def {name}", parameters, emit.WIDTH, ":")
            return "\n".join([f"@{self.xp}.fuse()", head, *map(indented, body)])

        top = list(self.text.around(self.first.statement))[-1][0]
        for other in self.text.tree.body[: self.text.position[top]]:
            if isinstance(other, ast.FunctionDef) and definition(other.name) in self.text.text:
                return "", other.name
        owners = [
            o.name
            for _, o, _ in self.text.around(self.first.statement)
            if isinstance(o, (*FUNCTIONS, ast.ClassDef))
        ]
        written = self.target or next(iter(getattr(self.last.statement, "targets", ())), None)
        subject = (
            "" if written is None or isinstance(written, ast.Tuple) else self.kernel.noun(written)
        )
        if len(self.kernel.computed) > 1 and not self.root and owners:
            subject = ""
        verb = "stencil" if self.kernel.is_stencil else "update" if self.target else "fused"
        place = "_".join(owner.strip("_").lower() for owner in owners[::-1])
        wishes = (
            [[place, verb], [place, verb, subject]]
            if self.kernel.is_stencil or not subject
            else [[place, verb, subject]]
        )
        if place and subject and not self.target:
            wishes = [[place, subject], [place, subject, verb]]
        spelt = (
            re.sub(r"[^A-Za-z0-9_]|^\d", "", "_".join(filter(None, wish))).strip("_")
            for wish in wishes
        )
        name = emit.unused(
            " ".join(spelt),
            self.site.notebook.taken,
            mentions(self.text.tree),
            self.first.frame.globals,
        )
        return self.imports + definition(name), name

    def _in_place_of_the_root(self, name: str, arguments: list[str]) -> str:
        assert self.root
        statement, room = self.last.statement, self.site.room(self.last)
        code = code_of(
            self.text, [statement], [self.text.rename(self.root, f"{name}({', '.join(arguments)})")]
        )
        if max(map(len, code.split("\n"))) <= room:
            return code
        call = emit.call(name, arguments, min(room, len(name) + len(", ".join(arguments))))
        indent = self.text.indent(statement)
        return code_of(
            self.text, [statement], [self.text.rename(self.root, call.replace("\n", f"\n{indent}"))]
        )

    def _guards(self, written: Array | None, outputs: int) -> list[str]:
        """Fused code takes a number or a small integer for another type than plain code does."""
        site, first = self.site, self.first
        inputs = asking.inputs_of(self.turns)
        used = asking.inputs_of(
            self.turns, [*self.kernel.trees.values(), *(t.statement for t in self.ahead)]
        )
        arrays = {
            p: x for p, x in asking.arrays_in(inputs).items() if p in used and x.library == "cupy"
        }
        numbers = {p: x for p, x in used.items() if type(x) is not Array}
        has_numbers = any(node.numbers for node in site.nodes(self.turns) if node.op in ELEMENTWISE)
        is_known = lambda path: (
            not (has_numbers or self.into == "input") and site.is_private(first, path, arrays[path])
        )
        typed = {path: x for path, x in arrays.items() if not is_known(path)}
        guards = asking.dtypes(site, first, typed | numbers, by_kind=self.into != "input")
        if outputs > 1 or self.into == "input":
            whole = max(arrays, key=lambda path: arrays[path].size, default="")
            guards += [
                f"{p}.shape == {whole}.shape"
                for p, x in arrays.items()
                if p != whole and x.shape == arrays[whole].shape
            ]
            if self.into == "input" and len({x.shape for x in arrays.values()}) > 1:
                guards += asking.ranks(arrays)
        if written:
            shared = {x.buffer for x in self.kernel.values.values() if type(x) is Array}
            targets = {path: x for path, x in arrays.items() if x.buffer is written.buffer}
            others = {p: x for p, x in arrays.items() if x.buffer in shared and p not in targets}
            guards += asking.apart(site, first, targets, others)
        return guards
