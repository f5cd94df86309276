"""Answers `x.shape`, `x.nbytes` and the like without `x`, from the arrays that it is made of."""

import ast

from ...code.conditions import Condition, Need
from ...code.emit import BlockedError
from ...graph import Array, Visit
from ...ops.indexing import PICKED
from ...ops.table import row_of
from .. import guards
from ..site import Site
from ..spelling import length_of, tuple_of


def answer(
    site: Site, first: Visit, visit: Visit, tree: ast.expr
) -> tuple[str, list[Condition]] | None:
    """Returns code that gives an expression's value ahead of `first`, and the guards for it."""
    match tree:
        case ast.Attribute(subject, "shape" | "size" | "nbytes" | "ndim" | "dtype" as question):
            pass
        case ast.Call(ast.Name("len" as question), [subject]):
            pass
        case _:
            return None
    if type(x := visit.values.get(subject)) is not Array:
        return None
    site.need_builtins(first, "len")
    axes = range(1 if question == "len" else x.ndim) if question not in ("ndim", "dtype") else ()
    choices = [_lengths(first, x, axis) for axis in axes]
    terms = [Need.SAME_LENGTH.of(other, own[0]) for own in choices for other in own[1:]]
    inputs = guards.inputs_of(first.block[first.block.index(first) : first.block.index(visit)])
    inputs = {path: y for path, y in inputs.items() if path in _sources(first, x)}
    terms += guards.ranks(inputs)
    if question in ("nbytes", "dtype"):
        terms += guards.dtypes(site, first, inputs)
    lengths = [own[0] for own in choices]
    codes = {
        "shape": tuple_of(lengths),
        "nbytes": " * ".join([*lengths, str(x.dtype.itemsize)]),
        "ndim": str(x.ndim),
        "dtype": f'{site.alias(first, x.library)}.dtype("{x.dtype}")',
    }
    return codes.get(question) or " * ".join(lengths), terms


def _variable(first: Visit, x: Array) -> str | None:
    """Returns the name by which an array was read, if it has that array before `first`."""
    name = getattr(x.node.tree, "id", "") if x.node and x.node.op == "load" else ""
    return name if name and x.node and first.before.get(name) is x.node.inputs[0] else None


def _sources(first: Visit, x: Array) -> set[str]:
    """Returns the earlier variables that an array is computed from."""
    found, pending, seen = set(), [x], {x}
    for y in pending:
        if name := _variable(first, y):
            found.add(name)
        elif y.node and y.node.time >= first.start:
            pending += [z for z in y.node.inputs if z not in seen]
            seen.update(y.node.inputs)
    return found


def _lengths(first: Visit, x: Array, axis: int) -> list[str]:
    """Returns code for each length of an earlier variable that this axis runs along with."""
    found, pending = [], [(x, axis)]
    for y, along in pending:
        if name := _variable(first, y):
            found.append(length_of(name, along))
            continue
        node = y.node
        if node is None or node.time < first.start or y not in node.outputs or not node.axes:
            raise BlockedError
        label = node.axes[len(node.inputs) + node.outputs.index(y)][along]
        if label == PICKED:  # a mask that picks everything in the model need not do so
            raise BlockedError
        pairs = zip(node.inputs, node.axes, strict=False)
        inputs = [(z, own.index(label)) for z, own in pairs if label is not None and label in own]
        if row_of(node.op).keeps_lengths and node.inputs[0].shape == y.shape:
            inputs = [(node.inputs[0], along)]
        if not inputs or any(z.shape[own] != y.shape[along] for z, own in inputs):
            raise BlockedError
        pending += [pair for pair in inputs if pair not in pending]
    return list(dict.fromkeys(found))
