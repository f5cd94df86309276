"""Spells the same mathematics with smaller intermediates.

Before:
    y = alpha * A @ v

After:
    y = alpha * (A @ v)
"""

import ast
import string
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import emit
from ..emit import BlockedError, Change, code_of, operand, piece
from ..graph import Array, Node, Plain, Turn
from ..liveness import mentions
from ..ops.table import ELEMENTWISE, ROWS
from ..text import is_simple, walk
from . import site as asking
from .kernel import operands
from .site import Site


class Spelling(NamedTuple):
    code: str
    message: str
    guards: list[str]
    prepares: bool = False


def changes(site: Site) -> Iterator[Change]:
    for turn in site.making_turns():
        if not all(n.writes or asking.is_pure(n, turn.start) for n in site.nodes([turn])):
            continue
        for tree, node in list(turn.nodes.items()):
            for rule in (
                _RULES.get(node.op, ()) if node.is_direct and isinstance(tree, ast.expr) else ()
            ):
                try:
                    if found := rule(site, turn, tree, node):
                        yield _change(site, turn, tree, found)
                except BlockedError as error:
                    site.reasons.append(str(error))


def _change(site: Site, turn: Turn, tree: Any, found: Spelling) -> Change:
    text, statement = turn.text, turn.statement
    parent = next(node for node in walk(statement) if tree in ast.iter_child_nodes(node))
    is_product = isinstance(ast.parse(found.code, mode="eval").body, ast.BinOp)
    is_term = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Sub)
    is_loose = (
        is_term
        or isinstance(parent, ast.stmt | ast.keyword | ast.Tuple)
        or tree in getattr(parent, "args", ())
    )
    edit = text.rename(tree, f"({found.code})" if is_product and not is_loose else found.code)
    code = code_of(text, [statement], [edit])
    if tree is getattr(statement, "value", None) and max(map(len, code.split("\n"))) > site.room(
        turn
    ):
        head = text.between(text.start(statement), text.start(tree)).rstrip("( \n") + " "
        new = ast.parse(found.code, mode="eval").body
        if isinstance(new, ast.Call):
            arguments = [ast.unparse(argument) for argument in (*new.args, *new.keywords)]
            code = emit.call(head + ast.unparse(new.func), arguments, site.room(turn))
            code = emit.with_comments(code, emit.comments_in(text, statement))
    change = Change(
        "algebra", found.message, [turn], code, found.guards, prepares=found.prepares, reorders=True
    )
    if (
        isinstance(statement, ast.Assign)
        and turn.nodes[tree].op in ("meshgrid", "mgrid")
        and site.is_top_level(turn)
    ):
        _delete_the_views(site, turn, change)
    return change


def _factors(turn: Turn, tree: Any) -> list[ast.expr]:
    """The two operands of a product, however it is spelt."""
    if isinstance(tree, ast.BinOp):
        return [tree.left, tree.right]
    is_method = type(turn.values.get(getattr(tree.func, "value", None))) is Array  # type: ignore[arg-type]
    found = [tree.func.value, *tree.args] if is_method else tree.args
    if len(found) != 2 or tree.keywords:
        raise BlockedError
    return list(found)


def _op(turn: Turn, tree: ast.AST) -> str:
    node = turn.nodes.get(tree)
    return node.op if node and node.is_direct and not node.writes else ""


def _exactly(site: Site, turn: Turn, tree: ast.AST, *, by_kind: bool = True) -> list[str]:
    inputs = asking.inputs_of([turn], [tree])
    dtypes = asking.dtypes(site, turn, inputs, by_kind=by_kind)
    return [*asking.plain_types(site, turn, inputs), *asking.ranks(inputs), *dtypes]


def _scale_afterwards(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    text, sides = turn.text, _factors(turn, tree)
    for side, scaled in enumerate(sides):
        if _op(turn, scaled) not in ("multiply", "divide") or not isinstance(scaled, ast.BinOp):
            continue
        first, second = (turn.values[part] for part in (scaled.left, scaled.right))
        is_leading = type(first) is Plain or not first.ndim
        number, matrix = (scaled.left, scaled.right)[:: 1 if is_leading else -1]
        x, scale = turn.values[matrix], turn.values[number]
        is_divided = isinstance(scaled.op, ast.Div)
        if type(x) is not Array or getattr(scale, "ndim", 0) or (is_divided and is_leading):
            continue
        if (
            x.dtype != turn.values[scaled].dtype
            or x.dtype.kind not in "fc"
            or x.size < 2 * node.outputs[0].size
        ):
            continue
        product = piece(text, tree, [text.rename(scaled, operand(piece(text, matrix)))])
        product, factor = operand(product), piece(text, number)
        code = (
            f"{product} / {operand(factor)}"
            if is_divided
            else f"{factor if isinstance(getattr(number, 'op', None), ast.Mult | ast.USub) else operand(factor)} * {product}"
        )
        inputs, xp = asking.inputs_of([turn], [scaled]), site.alias(turn, x.library)
        guards = [f"{xp}.ndim({path}) == 0" for path in asking.inputs_of([turn], [number])]
        guards += [
            *asking.plain_types(site, turn, inputs),
            *asking.dtypes(site, turn, inputs, by_kind=True),
        ]
        return Spelling(code, f"Scale the product, not `{piece(text, matrix)}`.", guards)
    return None


def _reassociate(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    left, right = _factors(turn, tree)
    for inner, is_left in ((left, True), (right, False)):
        if _op(turn, inner) not in ("matmul", "dot"):
            continue
        trees = [*_factors(turn, inner), right] if is_left else [left, *_factors(turn, inner)]
        a, b, c = (turn.values[part] for part in trees)
        if (
            b.ndim != 2
            or max(a.ndim, c.ndim) > 2
            or len({a.dtype, b.dtype, c.dtype}) > 1
            or a.dtype.kind not in "fc"
        ):
            continue
        other = b.shape[0] * c.size // b.shape[1] if is_left else a.size // b.shape[0] * b.shape[1]
        if 2 * other <= turn.values[inner].size:
            x, y, z = (operand(piece(turn.text, part)) for part in trees)
            code = f"{x} @ ({y} @ {z})" if is_left else f"({x} @ {y}) @ {z}"
            return Spelling(
                code, "Multiply the matrices in the other order.", _exactly(site, turn, tree)
            )
    return None


def _diagonal(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    given = operands(turn, tree)[0]
    if (
        _op(turn, given) not in ("matmul", "dot")
        or tree.keywords
        or len(tree.args) > (given in tree.args)
    ):
        return None
    a, b = (turn.values[part] for part in _factors(turn, given))
    if a.ndim != 2 or a.shape != b.shape[::-1] or a.dtype.kind not in "fc":
        return None
    codes = ", ".join(piece(turn.text, part) for part in _factors(turn, given))
    code = f'{site.alias(turn, a.library)}.einsum("ij,ji->{"i" * (node.op != "trace")}", {codes})'
    return Spelling(code, "Compute only the diagonal of the product.", _exactly(site, turn, tree))


def _without_new_axes(turn: Turn, tree: Any, labels: list[Any]) -> tuple[str, list[Any]]:
    """The code and labels of an operand, less the axes that only `None` gave it."""
    text = turn.text
    items = getattr(getattr(tree, "slice", None), "elts", [getattr(tree, "slice", None)])
    values = [turn.values.get(item) for item in items]  # type: ignore[arg-type]
    is_new = [
        type(v) is Plain
        and v.value is None
        and not mentions(i) - {"np", "cp", "xp", "numpy", "cupy"}
        for i, v in zip(items, values, strict=True)
    ]
    if _op(turn, tree) != "view" or not all(
        new or type(v) is slice for new, v in zip(is_new, values, strict=True)
    ):
        return piece(text, tree), labels
    kept = [text.of(item) for item, new in zip(items, is_new, strict=True) if not new]
    while kept and kept[-1] == ":":
        kept.pop()
    code = operand(piece(text, tree.value)) + f"[{', '.join(kept)}]" * bool(kept)
    return code, [label for i, label in enumerate(labels) if i >= len(items) or not is_new[i]]


def _contract(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    """The sum of a broadcast product."""
    product: Any = operands(turn, tree)[0]
    if (
        _op(turn, product) != "multiply"
        or not isinstance(product, ast.BinOp)
        or node.outputs[0].dtype.kind not in "fc"
    ):
        return None
    step, settings = turn.nodes[product], [*tree.args, *(k.value for k in tree.keywords)]
    if (
        len(step.inputs) != 2
        or None in node.axes[1]
        or any(mentions(s) for s in settings if s is not product)
    ):
        return None
    if node.outputs[0].dtype != step.outputs[0].dtype:
        return None
    (a, left), (b, right) = (
        _without_new_axes(turn, part, list(axes))
        for part, axes in zip((product.left, product.right), step.axes, strict=False)
    )
    result, xp = list(node.axes[1]), site.alias(turn, node.outputs[0].library)
    summed = [label for label in left if label in right and label not in result]
    if None in left or None in right or not summed or {*left, *right} != {*summed, *result}:
        return None
    rest = [[label for label in labels if label not in summed] for labels in (left, right)]
    places = [tuple(labels.index(label) for label in summed) for labels in (left, right)]
    if result == rest[0] + rest[1]:
        is_plain = places == [tuple(range(len(rest[0]), len(left))), tuple(range(len(summed)))]
        axes = len(summed) if is_plain else tuple(p if p[1:] else p[0] for p in places)
        code = f"{xp}.tensordot({a}, {b}, axes={axes})"
        code = f"{operand(a)} @ {operand(b)}" if axes == 1 and len(right) <= 2 else code
    elif node.outputs[0].library == "numpy" or step.outputs[0].size > 4 * max(
        x.size for x in step.inputs
    ):
        x, y, z = (
            "".join(string.ascii_lowercase[8 + label] for label in labels)
            for labels in (left, right, result)
        )
        code = f'{xp}.einsum("{x},{y}->{z}", {a}, {b})'
    else:
        return None
    if (
        node.outputs[0].library == "numpy"
        and "einsum" in code
        and node.outputs[0].dtype.itemsize < 8
    ):
        return None  # it adds in a row, where `sum` adds pairwise
    guards = _exactly(site, turn, product, by_kind="einsum" not in code)
    return Spelling(code, "Contract the two arrays without making their product.", guards)


def _consumer(site: Site, turn: Turn, x: Array) -> Node | None:
    """The step of the statement that takes a value, if that only reads it element by element."""
    users = [node for node in site.nodes([turn]) if x in node.inputs]
    is_mapped = (
        len(users) == 1 and users[0].op in (*ELEMENTWISE, "copyto") and users[0].writes is not x
    )
    return (
        users[0]
        if is_mapped and users[0].turn is turn and not ROWS[users[0].op].may_alias
        else None
    )


def _outer(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    a, b = (operand(piece(turn.text, part)) for part in _factors(turn, tree))
    inputs = asking.inputs_of([turn], [tree])
    guards = [*asking.plain_types(site, turn, inputs), *asking.ranks(inputs)]
    return Spelling(f"{a}[:, None] * {b}", "Spell the outer product as a broadcast.", guards, True)


def _spread(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    """`tile` or `repeat` of an axis of length 1, where a view would do."""
    (x,), (out,), text = node.inputs, node.outputs, turn.text
    lengths = (1,) * (out.ndim - x.ndim) + x.shape
    if not _consumer(site, turn, out) or any(
        m not in (1, n) for m, n in zip(lengths, out.shape, strict=True)
    ):
        return None
    source = operands(turn, tree)[0]
    given = [*(arg for arg in tree.args if arg is not source), *(k.value for k in tree.keywords)]
    xp, code = site.alias(turn, x.library), piece(text, source)
    counts = [piece(text, part) for part in getattr(given[0], "elts", ())]
    if node.op == "repeat":
        if mentions(given[-1]) or len(given) != 2:
            return None
        counts = ["1"] * out.ndim
        counts[ast.literal_eval(given[1])] = piece(text, given[0])
    if len(counts) != out.ndim:
        return None
    shape = f"{xp}.broadcast_shapes({operand(code)}.shape, ({', '.join(counts)}{',' * (out.ndim == 1)}))"
    inputs = asking.inputs_of([turn], [source])
    guards = [*asking.plain_types(site, turn, inputs), *asking.ranks(inputs)]
    guards += [
        f"{code}.shape[{i}] == 1"
        for i, n in enumerate(counts[out.ndim - x.ndim :])
        if n != "1" and code in inputs
    ]
    return Spelling(
        f"{xp}.broadcast_to({code}, {shape})", f"Broadcast `{code}` in place of copying it.", guards
    )


def _only_read(site: Site, turn: Turn, node: Node) -> list[Turn]:
    """The later statements that mention what a grid is unpacked into, if they only compute with it."""
    statement: Any = turn.statement
    targets = getattr(statement, "targets", [None])[0]
    if (
        not isinstance(targets, ast.Tuple)
        or statement.value is not node.tree
        or not all(isinstance(t, ast.Name) for t in targets.elts)
    ):
        raise BlockedError
    names, buffers = mentions(targets), {x.buffer for x in node.outputs}
    users = [t for t in turn.block[turn.block.index(turn) + 1 :] if mentions(t.statement) & names]
    if not users or any(
        site.liveness(turn).is_needed(name, [statement, *(t.statement for t in users)])
        for name in names
    ):
        raise BlockedError(f"`{min(names)}` is needed afterwards" * bool(users))
    sources = {x.buffer for x in node.inputs}
    for step in site.profile.graph.nodes[turn.end : users[-1].end]:
        is_read = any(x.buffer in buffers for x in step.inputs)
        is_plain = step.op in ("load", "view", "kernel") or (
            step.op in ROWS and not ROWS[step.op].may_alias
        )
        if (
            step.op == "branch"
            or (is_read and not is_plain)
            or (step.writes and step.writes.buffer in buffers | sources)
        ):
            raise BlockedError
    if any(
        b.escapes <= users[-1].end or {h.name for h in b.holds if h.frame is turn.frame} - names
        for b in buffers
    ):
        raise BlockedError
    if any(
        isinstance(n, ast.Return) and isinstance(n.value, ast.Name | ast.Tuple | ast.Subscript)
        for t in users
        for n in walk(t.statement)
    ):
        raise BlockedError
    return users


def _delete_the_views(site: Site, turn: Turn, change: Change) -> None:
    """Nobody may write into a broadcast view later, taking it for the array that it replaces."""
    statement: Any = turn.statement
    last, text = _only_read(site, turn, _grid_node(turn))[-1].statement, turn.text
    if (isinstance(last, ast.Expr) and last is text.tree.body[-1]) or not (
        text.owns_its_lines(last) or not is_simple(last)
    ):
        raise BlockedError
    change.removes = mentions(statement.targets[0])
    line = (last.end_lineno or 0) + 1
    change.extra = [
        emit.Lines(line, line, f"{text.indent(last)}del {', '.join(sorted(change.removes))}")
    ]


def _grid_node(turn: Turn) -> Node:
    return turn.nodes[turn.statement.value]  # type: ignore[attr-defined]


def _meshgrid(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    if any(keyword.arg in ("copy", None) for keyword in tree.keywords):
        return None
    _only_read(site, turn, node)
    code = piece(turn.text, tree).removesuffix(")").rstrip(", ")
    return Spelling(f"{code}, copy=False)", "Make the grid out of views.", [])


def _mgrid(site: Site, turn: Turn, tree: Any, node: Node) -> Spelling | None:
    _only_read(site, turn, node)
    xp = site.alias(turn, node.outputs[0].library)
    code = piece(turn.text, tree, [turn.text.replace(tree.value, f"{xp}.ogrid")])
    return Spelling(f"{xp}.broadcast_arrays(*{code})", "Make the grid out of views.", [])


_Rule = Callable[[Site, Turn, Any, Node], Spelling | None]
_RULES: dict[str, tuple[_Rule, ...]] = {
    **dict.fromkeys(("matmul", "dot"), (_scale_afterwards, _reassociate)),
    **dict.fromkeys(("trace", "diag", "diagonal"), (_diagonal,)),
    **dict.fromkeys(("tile", "repeat"), (_spread,)),
    "sum": (_contract,),
    "outer": (_outer,),
    "meshgrid": (_meshgrid,),
    "mgrid": (_mgrid,),
}
