"""Turns the largest elementwise regions of a run into `cupy.fuse` functions."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from ..core.operands import Plain, Tensor
from .calls import NotUnderstoodError
from .extract import Extraction, axis_of, can_fuse, function_name
from .liveness import free_names, mentions, reads, writes
from .plan import Patch, Run, cost, overwriting
from .text import Edit, apply, assigned_name, target_of, value_of

_FEWEST_ROWS = 4096  # a fused reduction with fewer results than this leaves the GPU idle
_LONGEST_GROUP, _ENDS_TRIED = 400, 12


def patches(run: Run) -> Iterator[Patch]:
    if not any(t.library == "cupy" for t in filter(None, map(run.facts.tensor, run.facts.steps))):
        return
    index, reach = 0, _LONGEST_GROUP
    while index < len(run.statements):
        statement = run.statements[index]
        longest = _Group(run, run.statements[index : index + reach])
        patch = longest.best_patch()
        if patch is None and len(longest.statements) > _ENDS_TRIED:
            # Or each further statement would start the same long search again.
            reach = max(reach * 3 // 4, _ENDS_TRIED)
        if patch := patch or _expressions(run, statement):
            yield patch
        with suppress(NotUnderstoodError):
            yield _into_target(run, statement)
        index += len(patch.statements) if patch else 1


def _computes(run: Run, node: ast.AST) -> bool:
    tensor = run.facts.made(node)
    if tensor is None or tensor.library != "cupy":
        return False
    return can_fuse(run.facts, node) or node in run.facts.helpers


class _Group:
    """As many of these statements as move into one function, or stay ahead of its call."""

    def __init__(self, run: Run, statements: list[ast.stmt]) -> None:
        self.run = run
        self.function = Extraction(run, statements[0])
        self.statements: list[ast.stmt] = []
        self.stay: list[ast.stmt] = []
        self.edits: list[Edit] = []
        self.returned: list[frozenset[str]] = []  # the arrays behind the last statement's values
        self._sizes: dict[str, int] = {}  # of the arrays that the function assigns
        self._mentioned: set[str] = set()  # by the statements that move
        self._partial: set[ast.stmt] = set()  # those whose value does not depend on every array
        with suppress(NotUnderstoodError):
            for statement in statements:
                self._add(statement)
                self.statements.append(statement)
                if self.stay[-1:] != [statement]:
                    self._mentioned |= mentions(statement)

    def _add(self, statement: ast.stmt) -> None:
        run, function = self.run, self.function
        movable = run.text.owns_its_lines(statement) and not run.facts.is_impure(statement)
        if self.returned or not movable:
            raise NotUnderstoodError
        if isinstance(statement, ast.FunctionDef):
            if run.liveness.is_top_level(statement) or statement.name in self._mentioned:
                raise NotUnderstoodError
            return
        name, value = assigned_name(statement), value_of(statement)
        if name and _computes(run, value):
            if name in function.constants:
                raise NotUnderstoodError
            function.local[name] = self._lift(value)
            self._sizes[name] = run.facts.value[value].nbytes
            if len(function.local[name]) < len(function.arrays):
                self._partial.add(statement)
        elif name and self._is_constant(name, statement):
            function.constants.add(name)
        elif _assigns_names(statement):
            leads = not function.local and cost(run.facts, value)[0] > 0
            if leads or function.has_any(reads(statement)) or writes(statement) & self._mentioned:
                raise NotUnderstoodError
            self.stay.append(statement)
        elif self.statements:
            self._end_with(statement, value)
        else:
            raise NotUnderstoodError

    def _lift(self, value: ast.expr) -> frozenset[str]:
        edits, arrays = self.function.lift(value)
        self.edits += edits
        return arrays

    def _is_constant(self, name: str, statement: ast.stmt) -> bool:
        """Whether it is a function's literal that only elementwise code in this run reads."""
        run, value = self.run, value_of(statement)
        known = run.facts.value[value]
        is_literal = isinstance(known, Plain) and known.literal
        if not is_literal or run.liveness.is_top_level(statement) or name in self._mentioned:
            return False
        if not reads(value) <= self.function.constants:
            return False
        users = [s for s in run.users[name] if s.lineno > statement.lineno and name in reads(s)]
        computes = all(isinstance(s, ast.FunctionDef) or _computes(run, value_of(s)) for s in users)
        return bool(users) and computes and not run.liveness.read_after(name, users[-1])

    def _end_with(self, statement: ast.stmt, value: ast.expr) -> None:
        """`return ...`, `out[...] = ...` or `x += ...`: its value is what the function returns."""
        target = target_of(statement)
        values = value.elts if isinstance(value, ast.Tuple) else [value]
        names = [v.id for v in values if isinstance(v, ast.Name)]
        if (target and self.function.has_any(mentions(target))) or len(set(names)) < len(names):
            raise NotUnderstoodError
        for part in values:
            if not (_computes(self.run, part) or getattr(part, "id", None) in self.function.local):
                raise NotUnderstoodError
            self.returned.append(self._lift(part))

    def best_patch(self) -> Patch | None:
        """For this group, or for one that ends a little earlier."""
        if self.stay[:1] == self.statements[:1]:
            return None
        for count in range(len(self.statements), 1, -1)[:_ENDS_TRIED]:
            if self.statements[count - 1] not in self._partial:
                group = _Group(self.run, self.statements[:count])
                if (needed := group._outputs()) is not None:
                    return group._patch(needed)
        return None

    def _outputs(self) -> list[str] | None:
        """The names that the call must assign, or None if the group cannot end here."""
        liveness, function, last = self.run.liveness, self.function, self.statements[-1]
        if last in self.stay or function.steps < 2 or isinstance(last, ast.FunctionDef):
            return None
        unread: set[str | None] = set()
        for statement in self.statements:
            unread -= reads(statement)
            unread.add(assigned_name(statement))
        needed = [
            n for n in function.local if n in unread or not liveness.may_drop(n, self.statements)
        ]
        definitions = {s for s in self.statements if isinstance(s, ast.FunctionDef)}
        private = [*function.constants, *(definition.name for definition in definitions)]
        if any(liveness.read_after(name, last) for name in private) or (self.returned and needed):
            return None
        if definitions != function.helpers.keys():
            return None
        if any(free_names(definition).intersection(needed) for definition in definitions):
            return None
        # Results with different arrays behind them could differ in shape, and fuse would broadcast.
        results = self.returned or [function.local[name] for name in needed]
        return needed if results and all(behind == function.arrays for behind in results) else None

    def _patch(self, needed: list[str]) -> Patch:
        run, text, function = self.run, self.run.text, self.function
        first, last = self.statements[0], self.statements[-1]
        indent = text.indent(first)
        edits = [*self.edits, *(edit for some in function.helpers.values() for edit in some)]
        edits += [Edit(text.start(s) - len(indent), text.line_end(s) + 1, "") for s in self.stay]
        if self.returned or needed == [assigned_name(last)]:
            head, tail = text.head(last), ""
            after_head = text.text[text.start(last) + len(head) : text.line_end(last)]
            end = text.line_end(last) - len(after_head.lstrip(" \t\\\n"))
            edits.append(Edit(text.start(last), end, "return "))
        else:
            head, tail = f"{', '.join(needed)} =", f"\n{indent}return {', '.join(needed)}"
        body = apply(text.text, edits, text.start(first) - len(indent), text.line_end(last)) + tail
        body = "\n".join(line.removeprefix(indent) for line in body.split("\n"))
        name = function_name(run, last, "fused")
        lines = [text.text[text.start(s) : text.line_end(s)] for s in self.stay]
        lines.append(f"{head} {function.use(name, first, len(head) + 1)}".lstrip())
        change = Edit(text.start(first), text.line_end(last), f"\n{indent}".join(lines))
        before = run.peak(self.statements)
        after = self._result_bytes(needed) + function.leaf_bytes()
        definition = text.define(first, function.definition(name, body))
        dropped = [n for n in function.local if n not in needed]
        removes = tuple(dropped) if run.liveness.is_top_level(last) else ()
        return Patch("fuse", run, self.statements, [change], before, after, definition, removes)

    def _result_bytes(self, needed: list[str]) -> int:
        if needed:
            return sum(self._sizes[name] for name in needed)
        made = cost(self.run.facts, value_of(self.statements[-1]))[1]
        return made or len(self.returned) * max(self._sizes.values(), default=0)


def _assigns_names(statement: ast.stmt) -> bool:
    """`a = ...` or `a, b = ...`."""
    if not isinstance(statement, ast.Assign):
        return False
    parts = ast.walk(statement.targets[0])
    return all(isinstance(part, ast.Name | ast.Tuple | ast.Store) for part in parts)


def _fusable_reduction(run: Run, node: ast.AST) -> ast.AST | None:
    """A reduction along one axis under `node`, with only one-operand steps after it."""
    facts = run.facts
    while can_fuse(facts, node):
        others = [o for o in facts.steps[node].operands if not isinstance(o, ast.Constant)]
        if len(others) != 1:
            return None
        node = others[0]
    if facts.callee(node) != "sum" or not (result := facts.tensor(node)):
        return None
    if result.size < _FEWEST_ROWS or result.dtype.kind != "f" or result.dtype.itemsize < 4:
        return None
    keywords, mapped = {k.arg for k in getattr(node, "keywords", ())}, facts.called[node][1][0]
    with suppress(NotUnderstoodError):
        if keywords <= {"axis"} and can_fuse(facts, mapped) and type(axis_of(facts, node)) is int:
            return node
    return None


def _expressions(run: Run, statement: ast.stmt) -> Patch | None:
    """Each elementwise region within one statement, fused around whatever else is there."""
    definitions: list[str] = []
    sizes = [0]
    text = run.text

    def within(node: ast.AST) -> list[Edit]:
        return [edit for child in ast.iter_child_nodes(node) for edit in replace(child)]

    def replace(node: ast.AST) -> list[Edit]:
        result = run.facts.made(node)
        if result is None:
            return within(node)
        reduction = _fusable_reduction(run, node) if result.library == "cupy" else None
        fusable = reduction or _computes(run, node)
        if not (fusable and _is_worth(run, statement, node, reduction)):
            sizes.append(result.nbytes)
            return within(node)
        function = Extraction(run, statement)
        function.reduction = reduction
        function.nested = within
        function.needs_import &= not definitions
        body = text.of(node, function.lift(node).edits)
        if "\n" in body:
            body = "\n".join(["(", *(f"    {line.strip()}" for line in body.split("\n")), ")"])
        name = function_name(run, statement, "fused")
        definitions.append(function.definition(name, f"return {body}"))
        sizes.append(result.nbytes + function.leaf_bytes())
        used = getattr(node, "col_offset", 0) - len(text.indent(statement))
        return [text.replace(node, function.use(name, statement, used))]

    if isinstance(statement, ast.FunctionDef) or not (edits := replace(value_of(statement))):
        return None
    definition = text.define(statement, "\n\n".join(definitions))
    return Patch("fuse", run, [statement], edits, run.peak([statement]), max(sizes), definition)


def _is_worth(run: Run, statement: ast.stmt, node: ast.AST, reduction: ast.AST | None) -> bool:
    """Whether a node lifts into a function of several steps."""
    trial = Extraction(run, statement)
    trial.reduction = reduction
    with suppress(NotUnderstoodError):
        trial.lift(node)
        return trial.steps >= 2 and not trial.helpers
    return False


def _into_target(run: Run, statement: ast.stmt) -> Patch:
    """The variant that makes no array at all, by writing into the statement's target."""
    facts, text, node = run.facts, run.text, target_of(statement)
    if node is None or not _computes(run, value := value_of(statement)):
        raise NotUnderstoodError
    rebinds = node not in facts.value
    target = run.before[statement].get(facts.read.get(node, "")) if rebinds else facts.value[node]
    fits = isinstance(target, Tensor) and target[:3] == facts.value[value][:3]
    if not (target and fits) or "\n" in text.of(statement):
        raise NotUnderstoodError
    function, spelt = Extraction(run, statement), text.of(node)
    edits, arrays = function.lift(value)
    others = [name for name in sorted(arrays) if function.arguments[name] != spelt]
    reads_target = len(others) < len(arrays)
    if function.helpers or not function.steps:
        raise NotUnderstoodError
    if rebinds and not (target.alone and reads_target and run.liveness.is_top_level(statement)):
        raise NotUnderstoodError
    shared = [name for name in others if not facts.made(function.leaves[name])]
    indexes = reads(node.slice) if isinstance(node, ast.Subscript) else set()
    for leaf in (function.leaves[name] for name in shared):
        same_block = 0 < target.serial == facts.value[leaf].serial
        if same_block or reads(leaf) & (mentions(node) - indexes - {"self"}):
            raise NotUnderstoodError  # a shifted view of the target would be a data race
    if not reads_target:
        function.arguments["target_" if "out" in function.arguments else "out"] = spelt
    out = next(name for name, argument in function.arguments.items() if argument == spelt)
    sign = text.head(statement).partition(spelt)[2].strip(" )")
    store = f"{out}[...] =" if sign == "=" else f"{out} {sign}"
    name = function_name(run, statement, "update")
    body = f"{store} {text.of(value, edits)}"
    definition = text.define(statement, function.definition(name, body))
    change = text.replace(statement, function.use(name, statement))
    before, after = run.peak([statement]), function.leaf_bytes()
    patch = Patch("fuse", run, [statement], [change], before, after, definition)
    if rebinds:
        return patch._replace(assumes=overwriting(spelt), overwrites=spelt)
    if shared:
        listed = ", ".join(f"`{function.arguments[name]}`" for name in shared[:3])
        rest = " or the other operands" if shared[3:] else ""
        return patch._replace(assumes=f"`{spelt}` never overlaps {listed}{rest}.")
    return patch
