"""Turns the largest elementwise regions of a run into `cupy.fuse` functions."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from ..core.operands import Plain
from .calls import NotUnderstoodError
from .extract import Extraction, axis_of, can_fuse, function_name, is_impure
from .liveness import free_names, reads, writes
from .plan import Patch, Run, cost
from .text import Edit, apply, call, value_of

_FEWEST_ROWS = 4096  # a fused reduction with fewer results than this leaves the GPU idle
_LOOK_AHEAD = 400


def patches(run: Run) -> Iterator[Patch]:
    if not any(
        tensor.library == "cupy" for tensor in filter(None, map(run.facts.tensor, run.facts.steps))
    ):
        return
    index = 0
    while index < len(run.statements):
        statement = run.statements[index]
        if patch := _longest_group(run, index) or _expressions(run, statement):
            yield patch
        with suppress(NotUnderstoodError):
            yield _into_target(run, statement)
        index += len(patch.statements) if patch else 1


def _target(statement: ast.stmt) -> str | None:
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    return target.id if isinstance(target, ast.Name) else None


def _computes(run: Run, node: ast.AST | None) -> bool:
    tensor = run.facts.tensor(node) if node else None
    fusable = node is not None and (can_fuse(run.facts, node) or node in run.facts.helpers)
    return bool(tensor and tensor.library == "cupy" and tensor.fresh and fusable)


class _Group:
    """Consecutive statements that move into one function, and those that stay ahead of its call."""

    def __init__(self, run: Run, first: ast.stmt) -> None:
        self.run, self.function = run, Extraction(run, first, can_fuse)
        self.statements: list[ast.stmt] = []
        self.stay: list[ast.stmt] = []
        self.edits: list[Edit] = []
        self.returned: list[frozenset[str]] = []  # the arrays behind the last statement's values

    def add(self, statement: ast.stmt) -> None:
        run, function, name = self.run, self.function, _target(statement)
        value: ast.expr | None = getattr(statement, "value", None)
        known = run.facts.value.get(value) if value else None
        in_function = not run.liveness.is_top_level(statement)
        earlier = set().union(
            *(reads(s) | writes(s) for s in self.statements if s not in self.stay)
        )
        if (
            self.returned
            or not run.text.owns_its_lines(statement)
            or is_impure(run.facts, statement)
        ):
            raise NotUnderstoodError
        if isinstance(statement, ast.FunctionDef):
            if not in_function or statement.name in earlier:
                raise NotUnderstoodError
        elif name and value and _computes(run, value):
            edits, arrays = function.visit(value, run.facts)
            if (
                function.leaves.get(edits[0].text if edits else "") is value
                or name in function.constants
            ):
                raise NotUnderstoodError
            self.edits += edits
            function.local[name] = arrays
        elif (
            name
            and value
            and in_function
            and isinstance(known, Plain)
            and known.literal
            and reads(value) <= function.constants
            and name not in earlier
            and self._only_used_here(name, statement)
        ):
            function.constants.add(name)
        elif (
            isinstance(statement, ast.Assign)
            and (name or isinstance(statement.targets[0], ast.Tuple))
            and all(
                isinstance(n, ast.Name | ast.Tuple | ast.Store)
                for n in ast.walk(statement.targets[0])
            )
        ):
            if (
                reads(statement) & (function.local.keys() | function.constants)
                or writes(statement) & earlier
                or (value and cost(run.facts, value)[0] > 0 and not self.function.local)
            ):
                raise NotUnderstoodError
            self.stay.append(statement)
        elif value and self.statements:
            self._end_with(statement, value)
        else:
            raise NotUnderstoodError
        self.statements.append(statement)

    def _only_used_here(self, name: str, statement: ast.stmt) -> bool:
        """Whether a constant may move in: only elementwise code in this run reads it."""
        run = self.run
        users = [
            s for s in run.statements[run.statements.index(statement) + 1 :] if name in reads(s)
        ]
        computes = all(
            isinstance(s, ast.FunctionDef) or _computes(run, getattr(s, "value", None))
            for s in users
        )
        return bool(users) and computes and not run.liveness.read_after(name, users[-1])

    def _end_with(self, statement: ast.stmt, value: ast.expr) -> None:
        """`return ...`, `out[...] = ...` or `x += ...`: its value is what the function returns."""
        inner = self.function.local.keys() | self.function.constants
        others = [part for part in ast.iter_child_nodes(statement) if part is not value]
        values = value.elts if isinstance(value, ast.Tuple) else [value]
        names = [v.id for v in values if isinstance(v, ast.Name)]
        if any((reads(part) | writes(part)) & inner for part in others) or len(set(names)) < len(
            names
        ):
            raise NotUnderstoodError
        for part in values:
            if not (_computes(self.run, part) or getattr(part, "id", None) in self.function.local):
                raise NotUnderstoodError
            edits, arrays = self.function.visit(part, self.run.facts)
            if self.function.leaves.get(edits[0].text if edits else "") is part:
                raise NotUnderstoodError
            self.edits += edits
            self.returned.append(arrays)

    def outputs(self) -> list[str] | None:
        """The names that the call must assign, or None if the group cannot end here."""
        run, function, last = self.run, self.function, self.statements[-1]
        if last in self.stay or function.steps < 2 or isinstance(last, ast.FunctionDef):
            return None
        unread: set[str] = set()
        for statement in self.statements:
            unread = (unread - reads(statement)) | ({_target(statement)} & function.local.keys())  # type: ignore[assignment]
        needed = [
            n
            for n in function.local
            if n in unread or not run.liveness.may_drop(n, self.statements)
        ]
        definitions = [s for s in self.statements if isinstance(s, ast.FunctionDef)]
        private = [*function.constants, *(definition.name for definition in definitions)]
        if any(run.liveness.read_after(name, last) for name in private) or (
            self.returned and needed
        ):
            return None
        if set(definitions) != function.helpers.keys():
            return None
        # Results with different arrays behind them could differ in shape, and fuse would broadcast.
        arrays = {name for name, node in function.leaves.items() if run.facts.tensor(node)}
        results = self.returned or [function.local[name] for name in needed]
        return needed if results and all(behind == arrays for behind in results) else None

    def patch(self, needed: list[str]) -> Patch:
        run, text, function = self.run, self.run.text, self.function
        first, last = self.statements[0], self.statements[-1]
        indent, edits = (
            text.indent(first),
            [*self.edits, *(e for some in function.helpers.values() for e in some)],
        )
        ahead = [apply(text.text, [], text.start(s), text.line_end(s)) for s in self.stay]
        edits += [Edit(text.start(s) - len(indent), text.line_end(s) + 1, "") for s in self.stay]
        head, tail = f"{', '.join(needed)} = ", f"\n{indent}return {', '.join(needed)}"
        if self.returned or needed == [_target(last)]:
            value = value_of(last)
            lead = text.text[text.start(last) : text.start(value)].rstrip("( \n\\") + " " * (
                not isinstance(last, ast.Expr)
            )
            start = min(
                [
                    text.start(last) + len(lead),
                    *(e.start for e in edits if e.start >= text.start(last)),
                ]
            )
            edits.append(Edit(text.start(last), start, "return "))
            head, tail = lead, ""
        body = apply(text.text, edits, text.start(first) - len(indent), text.line_end(last)) + tail
        body = "\n".join(line.removeprefix(indent) for line in body.split("\n"))
        name = function_name(run, last, "fused", text.taken)
        use = head + call(name, list(function.arguments.values()), indent, used=len(head))
        change = Edit(text.start(first), text.line_end(last), f"\n{indent}".join([*ahead, use]))
        sizes = [
            run.before[last].get(n) if n != _target(last) else run.facts.tensor(value_of(last))
            for n in needed
        ]
        after = sum(size.nbytes for size in sizes if size) or cost(run.facts, value_of(last))[1]
        after = after or len(self.returned) * max(
            t.nbytes for t in map(run.before[last].get, function.local) if t
        )
        after += sum(cost(run.facts, node)[1] for node in function.leaves.values())
        removes = tuple(n for n in function.local if n not in needed) * run.liveness.is_top_level(
            last
        )
        definition = text.define(first, function.definition(name, body))
        return Patch(
            "fuse",
            run,
            self.statements,
            [change],
            run.peak(self.statements),
            after,
            definition,
            removes,
        )


def _longest_group(run: Run, index: int) -> Patch | None:
    statements = run.statements[index : index + _LOOK_AHEAD]

    def build(count: int) -> _Group:
        group = _Group(run, statements[0])
        with suppress(NotUnderstoodError):
            for statement in statements[:count]:
                group.add(statement)
        return group

    longest = build(len(statements))
    if statements[0] in longest.stay:
        return None
    for count in range(len(longest.statements), 1, -1)[:12]:
        group = build(count)
        needed = group.outputs()
        if needed is not None and not any(
            free_names(s) & set(needed) for s in group.function.helpers
        ):
            return group.patch(needed)
    return None


def _fusable_reduction(run: Run, node: ast.AST) -> ast.AST | None:
    """A reduction along one axis under `node`, with only one-operand steps after it."""
    facts = run.facts
    while can_fuse(facts, node):
        others = [o for o in facts.steps[node].operands if not isinstance(o, ast.Constant)]
        if len(others) != 1:
            return None
        node = others[0]
    name, args = facts.called.get(node, ("", []))
    result, keywords = facts.tensor(node), {k.arg for k in getattr(node, "keywords", ())}
    if (
        name != "sum"
        or not result
        or result.size < _FEWEST_ROWS
        or result.dtype.kind != "f"
        or result.dtype.itemsize < 4
    ):
        return None
    with suppress(NotUnderstoodError):
        if keywords <= {"axis"} and can_fuse(facts, args[0]) and type(axis_of(facts, node)) is int:
            return node
    return None


def _expressions(run: Run, statement: ast.stmt, *, reduce: bool = True) -> Patch | None:
    """Each elementwise region within one statement, fused around whatever else is there."""
    definitions: list[str] = []
    sizes: list[int] = []
    text = run.text

    def within(node: ast.AST) -> list[Edit]:
        return [edit for child in ast.iter_child_nodes(node) for edit in replace(child)]

    def replace(node: ast.AST) -> list[Edit]:
        result, reduction = run.facts.tensor(node), _fusable_reduction(run, node)
        if not result or not (_computes(run, node) or (reduction and result.library == "cupy")):
            sizes.append(result.nbytes if result and result.fresh else 0)
            return within(node)
        trial = Extraction(run, statement, can_fuse)
        trial.reduction = reduction
        with suppress(NotUnderstoodError):
            trial.visit(node, run.facts)
            if trial.steps >= 2 and not trial.helpers:
                function = Extraction(run, statement, can_fuse)
                function.reduction, function.nested = reduction, within
                function.needs_import &= not definitions
                edits, _ = function.visit(node, run.facts)
                whole = len(edits) == 1 and edits[0][:2] == (text.start(node), text.end(node))
                body = edits[0].text if whole else text.of(node, edits)
                if "\n" in body:
                    body = (
                        "(\n"
                        + "\n".join(f"    {line.strip()}" for line in body.split("\n"))
                        + "\n)"
                    )
                name = function_name(run, statement, "fused", text.taken)
                definitions.append(function.definition(name, f"return {body}"))
                sizes.append(
                    result.nbytes
                    + sum(cost(run.facts, leaf)[1] for leaf in function.leaves.values())
                )
                indent, used = text.indent(statement), getattr(node, "col_offset", 0)
                return [
                    text.replace(
                        node,
                        call(
                            name, list(function.arguments.values()), indent, used=used - len(indent)
                        ),
                    )
                ]
        sizes.append(cost(run.facts, node)[1])
        return within(node)

    if isinstance(statement, ast.FunctionDef) or not (edits := replace(value_of(statement))):
        return None
    definition = text.define(statement, "\n\n".join(definitions))
    return Patch("fuse", run, [statement], edits, run.peak([statement]), max(sizes), definition)


def _into_target(run: Run, statement: ast.stmt) -> Patch:
    """The variant that makes no array at all, by writing into the statement's target."""
    facts, text = run.facts, run.text
    if not isinstance(statement, ast.Assign | ast.AugAssign) or not _computes(run, statement.value):
        raise NotUnderstoodError
    node = statement.target if isinstance(statement, ast.AugAssign) else statement.targets[0]
    rebinds = node not in facts.value
    target = run.before[statement].get(facts.read.get(node, "")) if rebinds else facts.tensor(node)
    result, spelt = facts.value[statement.value], text.of(node)
    function = Extraction(run, statement, can_fuse)
    edits, arrays = function.visit(statement.value, facts)
    others = [name for name in sorted(arrays) if function.arguments[name] != spelt]
    if (
        target is None
        or target[:3] != result[:3]
        or function.helpers
        or not function.steps
        or "\n" in text.of(statement)
    ):
        raise NotUnderstoodError
    if rebinds and not (
        target.alone and len(others) < len(arrays) and run.liveness.is_top_level(statement)
    ):
        raise NotUnderstoodError
    for leaf in (function.leaves[name] for name in others):
        same_block = 0 < target.serial == facts.value[leaf].serial
        if not facts.value[leaf].fresh and (
            same_block or reads(leaf) & (reads(node) | writes(node)) - {"self"} - _indexes(node)
        ):
            raise NotUnderstoodError  # a shifted view of the target would be a data race
    if len(others) == len(arrays):
        function.arguments["out" if "out" not in function.arguments else "target_"] = spelt
    out = next(name for name, argument in function.arguments.items() if argument == spelt)
    value = text.of(statement.value, edits)
    sign = (
        ""
        if isinstance(statement, ast.Assign)
        else text.text[text.end(node) : text.start(statement.value)].strip(" (")
    )
    name = function_name(run, statement, "update", text.taken)
    definition = function.definition(
        name, f"{out} {sign} {value}" if sign else f"{out}[...] = {value}"
    )
    use = call(name, list(function.arguments.values()), text.indent(statement))
    shared = [
        f"`{function.arguments[n]}`" for n in others if not facts.value[function.leaves[n]].fresh
    ]
    assumes = (
        f"`{spelt}` never overlaps "
        f"{', '.join(shared[:3])}{' or the other operands' * bool(shared[3:])}."
        if shared
        else None
    )
    if rebinds:
        assumes = f"Nothing else refers to the array `{spelt}`, since it is overwritten."
    after = sum(cost(facts, leaf)[1] for leaf in function.leaves.values())
    change = [text.replace(statement, use)]
    return Patch(
        "fuse",
        run,
        [statement],
        change,
        run.peak([statement]),
        after,
        text.define(statement, definition),
        (),
        assumes,
        spelt if rebinds else None,
    )


def _indexes(node: ast.AST) -> set[str]:
    return reads(node.slice) if isinstance(node, ast.Subscript) else set()
