"""Runs a large map that feeds a reduction in slices."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from ..core.operands import Tensor
from . import calls
from .calls import NotUnderstoodError
from .extract import Extraction, axis_of, can_fuse, function_name
from .infer import Facts
from .plan import Patch, Run, cost
from .text import call, unique

# Smaller slices would be bound by kernel launches on a GPU; larger ones leave the CPU's cache.
_MOST_ITEMS = {"cupy": 1 << 26, "numpy": 1 << 18}


def patches(run: Run, room: int) -> Iterator[Patch]:
    """`room` is the memory at hand, in bytes."""
    for statement in run.statements:
        nodes = [] if isinstance(statement, ast.FunctionDef) else list(ast.walk(statement))
        found = []
        for node in nodes:
            name, args = run.facts.called.get(node, ("", []))
            if name in calls.REDUCTIONS and args[0] in run.facts.steps:
                with suppress(NotUnderstoodError):
                    found.append(_patch(run, statement, node, room))
        if found:
            yield max(found, key=lambda patch: patch.saving)


def _patch(run: Run, statement: ast.stmt, node: ast.AST, room: int) -> Patch:
    facts, text = run.facts, run.text
    reduction, (mapped, *_) = facts.called[node]
    whole: Tensor = facts.value[mapped]
    axis = axis_of(facts, node)
    axes = range(len(whole.shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    across = bool(whole.shape) and any(a % len(whole.shape) == 0 for a in axes)  # type: ignore[operator]
    keywords = {k.arg: k.value for k in getattr(node, "keywords", ())}
    if (
        not whole.shape
        or whole.shape[0] < 8
        or not all(isinstance(v, ast.Constant) for k, v in keywords.items() if k != "axis")
    ):
        raise NotUnderstoodError
    if across and (
        reduction not in calls.SPLITTABLE
        or whole.dtype.itemsize == 2
        or (reduction == "mean" and whole.dtype.kind != "f")
    ):
        raise NotUnderstoodError

    def is_large(facts: Facts, part: ast.AST) -> bool:
        return part in facts.steps and facts.value[part].shape == whole.shape

    large = [part for part in ast.walk(mapped) if is_large(facts, part)]
    fused = (
        whole.library == "cupy" and len(large) > 1 and all(can_fuse(facts, part) for part in large)
    )
    function = Extraction(run, statement, is_large, fused=fused)
    edits, _ = function.visit(mapped, facts)
    whole_edit = len(edits) == 1 and edits[0][:2] == (text.start(mapped), text.end(mapped))
    body = " ".join(
        line.strip()
        for line in (edits[0].text if whole_edit else text.of(mapped, edits)).split("\n")
    )
    if (
        function.helpers
        or "#" in body
        or "\\" in body
        or any(part in facts.helpers for part in ast.walk(mapped))
    ):
        raise NotUnderstoodError
    name, parts = function_name(run, statement, "chunked", text.taken), []
    names = set(function.arguments)
    sliced = [n for n, leaf in function.leaves.items() if (t := facts.tensor(leaf)) and t.shape]
    i, rows, limit, xp = (unique(word, names) for word in ("i", "rows", "limit", "xp"))
    if fused:
        kernel = function_name(run, statement, "map", text.taken)
        parts.append(function.definition(kernel, f"return {body}"))
        body = f"{kernel}({', '.join(function.arguments)})"
    elif function.needs_import:
        parts.append(f"import {function.alias}")
    body = re.sub(
        rf"(?<![\w.])({'|'.join(map(re.escape, sliced))})(?!\w)", rf"\1[{i} : {i} + {rows}]", body
    )
    first, setup = sliced[0], []
    if whole.library == "cupy" and not run.liveness.is_top_level(statement):
        setup.append(f"{xp} = {function.alias}.get_array_module({first})")
    else:
        xp = str(function.alias)
    options = "".join(f", {k}={text.of(v)}" for k, v in keywords.items() if k != "axis")
    options = f", axis={axis}" * (axis is not None) + options
    partial = "sum" if across and reduction == "mean" else reduction
    results = unique("parts", names)
    combined = (
        f"{xp}.{partial}({xp}.stack({results}), axis=0)"
        if across
        else f"{xp}.concatenate({results})"
    )
    if partial != reduction:
        combined += f" / ({first}.size // max({results}[0].size, 1))"
    result_bytes = facts.value[node].nbytes if facts.tensor(node) else 0
    need = max(cost(facts, mapped)[0] // max(whole.size, 1), whole.dtype.itemsize)
    items = min(whole.size // (8 if across else 32), _MOST_ITEMS[whole.library], room // (4 * need))
    power = max(items, 1024).bit_length() - 1
    lines = [
        f'"""The {reduction.rpartition(".")[2]} in slices of about `{limit}` elements, to '
        'need less memory."""',
        *setup,
        *[f"{', '.join(sliced)} = {xp}.broadcast_arrays({', '.join(sliced)})"] * (len(sliced) > 1),
        f"{rows} = max(1, {limit} * len({first}) // max({first}.size, 1))",
        f"{results} = [",
        f"    {xp}.{partial}({body}{options})",
        f"    for {i} in range(0, max(len({first}), 1), {rows})",
        "]",
        f"return {combined}",
    ]
    if {"max", "len", "range"} & (text.assigned | function.arguments.keys()):
        raise NotUnderstoodError
    head = call(f"def {name}", [*function.arguments, f"{limit}=2**{power}"], "", ":")
    parts.append("\n    ".join([head, *lines]))
    use = call(
        name,
        list(function.arguments.values()),
        text.indent(statement),
        used=getattr(node, "col_offset", 0),
    )
    slice_bytes = max(1 << power, whole.size // whole.shape[0]) * (
        whole.dtype.itemsize if fused else need
    )
    pieces = -(-whole.size >> power) if across else 1
    after = (
        slice_bytes
        + 2 * result_bytes * pieces
        + sum(cost(facts, leaf)[1] for leaf in function.leaves.values())
    )
    definition = text.define(statement, "\n\n".join(parts))
    return Patch(
        "chunk",
        run,
        [statement],
        [text.replace(node, use)],
        run.peak([statement]),
        after,
        definition,
    )
