"""What the rules of lists share: the lists that a loop builds, and the array to fill instead."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from ....core.operands import Library
from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, code_of, comments_in, indented, operand, piece, with_comments
from ...code.liveness import mentions, reads, writes
from ...code.text import Edit, Text, assigned_name, is_path, walk
from ...graph import Access, Array, Node, Plain, Visit
from ...interpret.escape import may_be_changed, may_free
from ...ops.table import ELEMENTWISE
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import deleting
from ..steps import is_conditional, is_displayed, names_in, value_of, with_inner

FILL = "Allocate the result once, and fill it."


def is_plain_comprehension(tree: Any) -> TypeGuard[ast.ListComp]:
    """Whether an expression is a list comprehension with one `for` and no `if`."""
    return isinstance(tree, ast.ListComp) and not (tree.generators[1:] or tree.generators[0].ifs)


def has_exit(loop: ast.stmt) -> bool:
    """Whether a turn of a loop may end early."""
    return any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in walk(loop))


def target_of(site: Site, visit: Visit, call: ast.expr, namer: Any) -> tuple[str, list[str]]:
    """Returns the variable to fill in place of a call, and any lines that then use it."""
    statement, name = visit.statement, assigned_name(visit.statement)
    is_own = name and value_of(statement) is call and name not in reads(call)
    if name and is_own and site.may_scribble(visit, name):
        return name, []
    start = visit.times[call][0]
    is_first = all(n.op == "load" for n in site.graph.nodes[visit.start : start])
    if not is_first or is_conditional(statement, call) or is_displayed(visit.text, statement):
        raise BlockedError
    name = namer("joined whole")
    use = code_of(visit.text, [statement], [visit.text.replace(call, name)])
    return name, [use] if isinstance(statement, ast.Return) else [use, f"del {name}"]


def finished(
    visit: Visit, lines: list[str], rest: list[str], terms: list[Condition], message: str = FILL
) -> Change:
    """Returns the change that replaces a statement by `lines`, and the `rest` from `target_of`."""
    comments = [] if rest else comments_in(visit.text, visit.statement)
    code = with_comments("\n".join(filter(None, [*lines, *rest])), comments)
    return Change("lists", message, [visit], code, terms, prepares=bool(rest))


def in_place_of(text: Text, statement: ast.stmt, code: str) -> Edit:
    """Returns the edit that replaces a statement by several lines, and keeps its comment."""
    if not text.owns_its_lines(statement):
        raise BlockedError
    first, *rest = indented(code, text.indent(statement)).lstrip().split("\n")
    comment = text.comment(statement)
    edit = text.replace(statement, "\n".join([first + comment, *rest]))
    return edit._replace(end=edit.end + len(comment))


def times(count: str, length: str) -> str:
    """Returns code for a product, without a factor of 1."""
    return count if length == "1" else f"{operand(count)} * {length}"


def joining(visit: Visit, call: Any) -> tuple[ast.expr, str] | None:
    """Returns the list that a call joins along the first axis, and `stack` or `concatenate`."""
    node = visit.nodes[call]
    if node.op not in ("stack", "vstack", "hstack", "concatenate") or not node.is_direct:
        return None
    if not isinstance(call, ast.Call):  # a reduction has stacked the list by itself
        return None
    options = [ast.unparse(option) for option in (*call.args[1:], *call.keywords)]
    (out,), x = node.outputs, node.inputs[0]
    if not x.ndim or options not in ([], ["0"], ["axis=0"]) or (node.op == "hstack" and x.ndim > 1):
        return None
    return call.args[0], "stack" if out.ndim > x.ndim else "concatenate"


def counted(
    site: Site, visit: Visit, items: ast.expr, variable: str, namer: Callable[[str], str]
) -> tuple[str, str, str]:
    """Returns code for the number of a loop's items, its head, and the variable that counts."""
    value, code = visit.values.get(items), piece(visit.text, items)
    site.need_builtins(visit, "len", "range", "enumerate")
    is_range = type(value) is Plain and type(value.value) is range
    calls = [ast.unparse(node.func) for node in walk(items) if isinstance(node, ast.Call)]
    if is_range and set(calls) <= {"range", "len"}:
        match items:
            case ast.Call(ast.Name("range"), [count]):
                total = piece(visit.text, count)
                if variable.isidentifier() and variable != "_":
                    return total, f"for {variable} in {code}:", variable
            case _:
                total = f"len({code})"
    elif is_path(items) and type(value) in (list, tuple, Array):
        inside = (n for s in getattr(visit.statement, "body", ()) for n in walk(s))
        if type(value) is list and any(ast.unparse(n) == code for n in inside if is_path(n)):
            raise BlockedError(f"the loop may change the length of `{code}`")
        total = f"len({code})"
    else:
        raise BlockedError
    index = namer("index number")
    return total, f"for {index}, {operand(variable or '_')} in enumerate({code}):", index


def is_uniform(site: Site, visit: Visit, trees: list[ast.expr], item: Array) -> bool:
    """Whether the items are sure to be like the arrays that they are computed from."""
    nodes = [visit.nodes[n] for tree in trees for n in walk(tree) if n in visit.nodes]
    arrays = guards.arrays_of(visit, trees).values()
    is_mapped = all(n.op in ("load", *ELEMENTWISE) and n.is_direct and not n.writes for n in nodes)
    loads = [node.outputs[0] for node in nodes if node.op == "load"]
    is_alike = {(x.shape, x.dtype) for x in (*arrays, *loads)} == {(item.shape, item.dtype)}
    is_each = all(type(visit.values[tree]) is Array for tree in trees)
    is_plain = is_mapped and is_alike and is_each and bool(arrays) and item.dtype.kind in "fc"
    is_plain &= all(x.born >= visit.number for n in nodes for x in n.settings)  # such as a dtype
    return is_plain and guards.are_leaves_named(visit, trees)


def first_array(visit: Visit, trees: list[ast.expr]) -> str:
    """Returns the code of the first array that some expressions read from a variable."""
    return next(iter(guards.arrays_of(visit, trees)))


def uniform_guards(site: Site, visit: Visit, trees: list[ast.expr]) -> list[Condition]:
    """Returns the guards under which `is_uniform` holds on a later run too."""
    inputs = guards.inputs_of([visit], trees)
    first, *others = guards.arrays_in(inputs)
    terms = [*guards.plain_types(site, visit, inputs), *guards.dtypes(site, visit, inputs)]
    numbers = [
        p for p, x in inputs.items() if type(x) is Plain and isinstance(x.value, int | float)
    ]
    xp = site.alias(visit, inputs[first].library)
    if numbers:
        terms.append(Need.NOT_WIDENED.of(first, ", ".join(numbers), xp=xp))
    terms += [*guards.scalars(site, visit, inputs), *guards.in_c_order(inputs)]
    return [*terms, *guards.ranks(inputs)[:1], *(Need.SAME_SHAPE.of(p, first) for p in others)]


class Layout:
    """The array that takes the place of a list of like items."""

    def __init__(
        self, site: Site, visit: Visit, name: str, items: Any, way: str, count: str
    ) -> None:
        if len({(x.shape, x.dtype) if type(x) is Array else None for x in items}) != 1:
            raise BlockedError("the items differ in shape")
        self.name, self.item, self._is_stacked = name, items[0], way == "stack"
        self._xp, self._count = site.alias(visit, self.item.library), count
        self._asserts = site.asserts

    def allocation(self, like: str) -> str:
        shape = f"{self._count}, *{like}.shape"
        if not self._is_stacked:
            shape = f"{times(self._count, f'len({like})')}, *{like}.shape[1:]"
        return f"{self.name} = {self._xp}.empty(({shape}), {like}.dtype)"

    def store(self, index: str, code: str, like: str) -> str:
        if self._is_stacked:
            return f"{self.name}[{index}] = {code}"
        after, rows = str(int(index) + 1) if index.isdigit() else f"{index} + 1", f"len({like})"
        return f"{self.name}[{times(index, rows)} : {times(after, rows)}] = {code}"

    def checked_store(self, index: str, code: str, item: str) -> str:
        """Returns lines that store an item, and assert that it is like the first."""
        shapes = [Need.SHAPE.of(item, f"{self.name}.shape[1:]")]
        if not self._is_stacked:
            shapes = [
                Need.SAME_LENGTH.of(f"{item}.shape[1:]", f"{self.name}.shape[1:]"),
                Need.LENGTH.of(times(self._count, f"len({item})"), f"len({self.name})"),
            ]
        lines = [f"{item} = {code}", f"if {index} == 0:", indented(self.allocation(item))]
        alike = {item: self.item}
        shapes += [
            *guards.ranks(alike),
            *guards.in_c_order(alike),
            Need.SAME_DTYPE.of(item, self.name),
        ]
        test = self._asserts.write([guards.plain(self._xp, item), *shapes])
        return "\n".join([*lines, test, self.store(index, item, item), deleting(item)])


def length_in(site: Site, loop: Visit, length: int) -> str:
    """Returns code for a length: by preference a variable that the loop reads and leaves alone."""
    if length <= 4:  # a variable would equal it by chance
        return str(length)
    visits = {node.visit for node in site.nodes([loop])}
    read = {getattr(tree, "id", "") for visit in visits for tree in visit.values}
    for name in sorted(read & loop.before.keys() - writes(loop.statement)):
        if type(x := loop.before[name]) is Array and x.shape[:1] == (length,):
            return f"len({name})"
        if type(x) is Plain and type(x.value) is int and x.value == length:
            return name
    return str(length)


@dataclass
class Appending:
    """A list that starts empty above a loop, which only appends arrays to it, in one place."""

    name: str
    start: Visit
    loop: Visit
    adding: Visit  # the first run of the statement that appends
    item: ast.expr
    later: list[Visit]  # the statements after the loop that mention it

    @property
    def visits(self) -> list[Visit]:
        block = self.loop.block
        return block[block.index(self.start) : block.index([self.loop, *self.later][-1]) + 1]

    @property
    def changing(self) -> set[str]:
        """The names that are assigned between the list's start and the loop's end."""
        visits = self.visits[: self.visits.index(self.loop) + 1]
        return set().union(*(writes(visit.statement) for visit in visits))

    @property
    def is_regular(self) -> bool:
        """Whether each turn of the loop appends once."""
        return self.adding.parent is self.loop and not has_exit(self.loop.statement)


def appendings(site: Site, loop: Visit) -> Iterator[Appending]:
    """Yields each list that a loop builds up, if an array or a total could take its place."""
    place = loop.block.index(loop)
    for statement, visit in {t.statement: t for t in [*with_inner(loop)][::-1]}.items():
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item], [])):
                earlier = [t for t in loop.block[:place] if name in mentions(t.statement)]
            case _:
                continue
        is_alone = len(names_in(loop.statement, name)) == 1
        if not (is_alone and earlier and ast.unparse(earlier[-1].statement) == f"{name} = []"):
            continue
        items = [t.values.get(item) for t in with_inner(loop) if t.statement is statement]
        if visit.is_guarded or site.liveness(visit).is_captured(name, statement):
            continue
        later = [t for t in loop.block[place + 1 :] if name in mentions(t.statement)]
        if all(type(x) is Array and x.ndim and _is_settled(site, x) for x in items):
            yield Appending(name, earlier[-1], loop, visit, item, later)


def _is_settled(site: Site, x: Array) -> bool:
    """Whether nothing may write an array once it is in the list, where that would show."""
    is_lent = may_be_changed(x.buffer) and not may_free(x.buffer)
    if x.node is None or is_lent or x.buffer.unseen > x.node.time:
        return False
    later = site.graph.nodes[x.node.time + 1 :]
    written = {n.writes.buffer for n in later if n.writes}
    passed = {y.buffer for n in later if _may_write(n) for y in n.inputs}
    return (written | passed).isdisjoint([x.buffer, *x.buffer.may_be])


def _may_write(node: Node) -> bool:
    callee = node.visit.values.get(getattr(node.tree, "func", None))
    return Access.WRITES in node.access and callee != Library("builtins.sum")
