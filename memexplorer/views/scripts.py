"""A notebook's cells as a script that plain Python runs."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from IPython.core.getipython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

from ..core.operands import Source
from ..core.stacks import split_lines

# These run their code as the notebook would.
_WRAPPERS = {"time", "gpumem", "capture"}
# These change nothing that later Python code reads, or only files, which are there by now.
_HARMLESS = re.compile(
    r"system|sx|sh|bash|script|writefile|pip|conda|mamba|uv|ls|pwd|cat|mkdir|timeit|gpumem"
    r"|(|re|un)load_ext|autoreload|matplotlib|config|precision|xmode|pdb|history|lsmagic"
    r"|who|whos|pinfo2?|psearch|html|markdown|latex|svg|javascript|js"
)
_SPILL = re.compile(r"spill(?:\s+((?i:on|off)))?")
_TIMER_OPTIONS = re.compile(r"^(\s*(-[nrp]\s*\d+|-[tcqo]|--no-raise-error)(?=\s))*")
_HISTORY = re.compile(r"In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h")
_PROVIDED = {"display": "IPython.display", "get_ipython": "IPython"}


def _refusal(source: Source, cause: str) -> ValueError:
    return ValueError(f"{source.file} cannot be part of a script: {cause}; save the plan as .ipynb")


def _commented(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in split_lines(text.strip()))


def _parsed(code: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError):
        return ast.parse(code)
    return None


def _magic(node: ast.AST | None) -> tuple[str, str, str | None] | None:
    """Returns a magic's name, line and body, if the node is the call that IPython made of one."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            texts = [str(a.value) for a in arguments if isinstance(a, ast.Constant)]
            match method, *texts:
                case "run_cell_magic", name, line, body:
                    return name, line, body
                case "run_line_magic", name, line:
                    return name, line, None
                case "system" | "getoutput", line:
                    return "system", line, None
    return None


def _is_expression(code: str) -> bool:
    tree = _parsed(code)
    return tree is not None and [type(s) for s in tree.body] == [ast.Expr]


def _in_place_of(statement: ast.Expr | ast.Assign) -> str | None:
    """Returns the code or comment that can replace a magic in a script, if there is any."""
    if (magic := _magic(statement.value)) is None:
        return None
    name, line, body = magic
    timed = _TIMER_OPTIONS.sub("", line).strip()
    if isinstance(statement, ast.Assign):
        is_plain = name == "time" and _is_expression(timed)
        return " = ".join([*map(ast.unparse, statement.targets), timed]) if is_plain else None
    if body is not None and name in _WRAPPERS:
        return _python(body)
    if body is None and (name == "time" or (name == "timeit" and _is_expression(timed))):
        return _python(timed)
    if name == "gpumem" and (spilling := _SPILL.fullmatch(line.strip())):
        is_on = (spilling[1] or "on").lower() == "on"
        return f"import memexplorer; memexplorer.set_spill({is_on})"
    if not _HARMLESS.fullmatch(name):
        return None
    if body is not None:
        return _commented(f"%%{name} {line}\n{body}")
    comment = _commented(f"!{line}" if name == "system" else f"%{name} {line}")
    return f"pass  {comment}" if statement.col_offset else comment


def _python(cell: str) -> str:
    """Returns a cell as IPython transforms it, with plain code for the magics that have any."""
    transformer = get_ipython() or TransformerManager()  # type: ignore[no-untyped-call]
    try:
        code = transformer.transform_cell(cell)
        tree = ast.parse(code)
    except (SyntaxError, ValueError):  # so none of it ran in the notebook either
        return _commented(cell)
    lines = list(split_lines(code))
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Expr | ast.Assign)]
    for statement in sorted(statements, key=lambda node: -node.lineno):
        if (new := _in_place_of(statement)) is not None:
            own = slice(statement.lineno - 1, statement.end_lineno)
            old = "\n".join(lines[own])
            if old.strip() == ast.get_source_segment(code, statement):  # it has its line alone
                lines[own] = [old[: statement.col_offset] + new]
    return "\n".join(line for line in lines if line != "# %%gpumem").strip()


def _check(source: Source, code: str, assigned: set[str]) -> None:
    """Raises ValueError if a cell's code would not run without IPython."""
    try:
        compile(code, source.file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise _refusal(source, f"Python says {error.msg}") from None
    for node in ast.walk(ast.parse(code)):
        if magic := _magic(node):
            shown = f"!{magic[1]}" if magic[0] == "system" else f"%{magic[0]}"
            raise _refusal(source, f"`{shown}` needs IPython, and the results may depend on it")
        if isinstance(node, ast.Name) and _HISTORY.fullmatch(node.id) and node.id not in assigned:
            raise _refusal(source, f"it reads `{node.id}`, which only IPython keeps")


def _futures(code: str) -> tuple[list[str], str]:
    """Returns the imports from `__future__`, which must come first, and the code without them."""
    lines = split_lines(code)
    body = ast.parse(code).body
    found = [s for s in body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
    for statement in found:
        old = ast.get_source_segment(code, statement) or ""
        code = code.replace(old, "" if old in lines else "pass", 1)
    return list(map(ast.unparse, found)), code.strip()


def _has_annotations(code: str) -> bool:
    nodes = ast.walk(ast.parse(code))
    return any(getattr(n, "annotation", None) or getattr(n, "returns", None) for n in nodes)


def _bound_names(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name


def script(cells: list[Source]) -> str:
    """Joins cells into a script. Raises ValueError, naming the cell, if one needs the notebook."""
    codes = [_python(cell.text) for cell in cells]
    nodes = [node for code in codes for node in ast.walk(_parsed(code) or ast.Pass())]
    assigned = set(_bound_names(nodes))
    top: list[str] = []
    for index, cell in enumerate(cells):
        _check(cell, codes[index], assigned)
        futures, codes[index] = _futures(codes[index])
        has_first_future = futures and not top
        if has_first_future and any(map(_has_annotations, codes[:index])):
            raise _refusal(cell, "its import from `__future__` would change earlier cells too")
        top += futures
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    top += [f"from {home} import {name}" for name, home in _PROVIDED.items() if name in used]
    parts = filter(None, ["\n".join(dict.fromkeys(top)), *codes])
    return "\n\n".join(f"# %%\n{part}" for part in parts) + "\n"
