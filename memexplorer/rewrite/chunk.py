"""Runs a large map that feeds a reduction in slices."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..core.operands import Tensor
from . import calls
from .calls import NotUnderstoodError
from .extract import Extraction, axis_of, can_fuse, function_name
from .infer import Facts
from .plan import Patch, Run, cost
from .text import call, unique

# Smaller slices would be bound by kernel launches on a GPU; larger ones leave the CPU's cache.
_MOST_ITEMS = {"cupy": 1 << 26, "numpy": 1 << 18}
_IN_NAME = r"\w\x80-\U0010ffff"  # `\w` alone misses the combining accents that a name may have


def patches(run: Run, room: int) -> Iterator[Patch]:
    """`room` is the memory at hand, in bytes."""
    facts = run.facts
    for statement in run.statements:
        nodes = (node for node in ast.walk(statement) if facts.callee(node) in calls.REDUCTIONS)
        found = []
        for node in nodes:
            with suppress(NotUnderstoodError):
                found.append(_patch(run, statement, node, room))
        if found:
            yield max(found, key=lambda patch: patch.saving)


def _is_across(facts: Facts, node: ast.AST) -> bool:
    """Whether a reduction spans the first axis, so that the slices' results are reduced again."""
    reduction, (mapped, *_) = facts.called[node]
    whole = facts.tensor(mapped)
    if mapped not in facts.steps or not (whole and whole.shape) or whole.shape[0] < 8:
        raise NotUnderstoodError
    axis: Any = axis_of(facts, node)
    axes = axis if isinstance(axis, tuple) else [axis or 0]
    if all(a % len(whole.shape) for a in axes):
        return False
    inexact = whole.dtype.itemsize == 2 or (reduction == "mean" and whole.dtype.kind != "f")
    if reduction not in calls.SPLITTABLE or inexact:
        raise NotUnderstoodError
    return True


def _loop(
    function: Extraction, node: ast.AST, body: str, power: int, *, in_function: bool
) -> tuple[str, list[str]]:
    """The last parameter and the lines of a function that reduces `body` slice by slice."""
    facts, text = function.run.facts, function.text
    reduction, (mapped, *_) = facts.called[node]
    names = set(function.arguments)
    words = ("i", "rows", "limit", "xp", "parts")
    i, rows, limit, xp, parts = (unique(word, names) for word in words)
    sliced = [n for n, leaf in function.leaves.items() if (t := facts.tensor(leaf)) and t.shape]
    first, arrays = sliced[0], ", ".join(sliced)
    pattern = rf"(?<![{_IN_NAME}.])({'|'.join(sliced)})(?![{_IN_NAME}])"
    arguments = [re.sub(pattern, rf"\1[{i} : {i} + {rows}]", body)]
    if (axis := axis_of(facts, node)) is not None:
        arguments.append(f"axis={axis}")
    for keyword in getattr(node, "keywords", ()):
        if keyword.arg != "axis":
            if not isinstance(keyword.value, ast.Constant):
                raise NotUnderstoodError
            arguments.append(f"{keyword.arg}={text.of(keyword.value)}")
    what = reduction.rpartition(".")[2]
    lines = [f'"""The {what} in slices of about `{limit}` elements, to need less memory."""']
    if in_function and facts.value[mapped].library == "cupy":
        lines.append(f"{xp} = {function.alias}.get_array_module({first})")
    else:
        xp = function.alias
    if len(sliced) > 1:
        lines.append(f"{arrays} = {xp}.broadcast_arrays({arrays})")
    if not _is_across(facts, node):
        result = f"{xp}.concatenate({parts})"
    elif reduction == "mean":
        reduction, count = "sum", f"{first}.size // max({parts}[0].size, 1)"
        result = f"{xp}.sum({xp}.stack({parts}), axis=0) / ({count})"
    else:
        result = f"{xp}.{reduction}({xp}.stack({parts}), axis=0)"
    return f"{limit}=2**{power}", [
        *lines,
        f"{rows} = max(1, {limit} * len({first}) // max({first}.size, 1))",
        f"{parts} = [",
        f"    {xp}.{reduction}({', '.join(arguments)})",
        f"    for {i} in range(0, max(len({first}), 1), {rows})",
        "]",
        f"return {result}",
    ]


def _patch(run: Run, statement: ast.stmt, node: ast.AST, room: int) -> Patch:
    facts, text = run.facts, run.text
    across, mapped = _is_across(facts, node), facts.called[node][1][0]
    whole: Tensor = facts.value[mapped]

    def is_large(facts: Facts, part: ast.AST) -> bool:
        return part in facts.steps and facts.value[part].shape == whole.shape

    large = [part for part in ast.walk(mapped) if is_large(facts, part)]
    fused = whole.library == "cupy" and len(large) > 1 and all(can_fuse(facts, p) for p in large)
    function = Extraction(run, statement, is_large, whole.library, fused=fused)
    body = " ".join(map(str.strip, text.of(mapped, function.lift(mapped).edits).split("\n")))
    if "#" in body or "\\" in body or any(part in facts.helpers for part in ast.walk(mapped)):
        raise NotUnderstoodError
    if any(name in text.assigned or name in function.arguments for name in ("max", "len", "range")):
        raise NotUnderstoodError  # the loop needs these builtins

    need = max(cost(facts, mapped)[0] // max(whole.size, 1), whole.dtype.itemsize)  # per element
    items = min(whole.size // (8 if across else 32), _MOST_ITEMS[whole.library], room // (4 * need))
    power = max(items, 1024).bit_length() - 1
    slice_items = max(1 << power, whole.size // whole.shape[0])
    after = slice_items * (whole.dtype.itemsize if fused else need) + function.leaf_bytes()
    if result := facts.tensor(node):
        after += 2 * result.nbytes * (math.ceil(whole.size / 2**power) if across else 1)

    name, definitions = function_name(run, statement, "chunked"), []
    if fused:
        kernel = function_name(run, statement, "map")
        definitions.append(function.definition(kernel, f"return {body}"))
        body = f"{kernel}({', '.join(function.arguments)})"
    elif function.needs_import:
        definitions.append(f"import {function.alias}")
    in_function = not run.liveness.is_top_level(statement)
    limit, lines = _loop(function, node, body, power, in_function=in_function)
    head = call(f"def {name}", [*function.arguments, limit], "", ":")
    definition = text.define(statement, "\n\n".join([*definitions, "\n    ".join([head, *lines])]))
    change = text.replace(node, function.use(name, statement, getattr(node, "col_offset", 0)))
    return Patch("chunk", run, [statement], [change], run.peak([statement]), after, definition)
