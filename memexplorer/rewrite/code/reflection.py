"""The variables that code may read without mentioning them: through a string, or by looking."""

import ast
import functools
import linecache
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from ...core.libraries import is_library
from ...core.operands import WORD
from ...sources.variables import PACKAGES
from .text import walk

_BUILTINS = {"locals", "globals", "vars", "dir", "eval", "exec", "get_ipython", "__import__"}
_ATTRIBUTES = {"f_globals", "f_locals", "__globals__", "user_ns", "dump_session", "dump_module"}
_ATTRIBUTES |= {"import_module", "getmodule", "ast_node_interactivity"}
# Libraries' functions of these names may run a string, which may be put together from pieces.
_EVALUATORS = {"eval", "evaluate", "query", "bmat", "run", "timeit", "repeat", "Timer", "sql"}
RUNNING = frozenset({"run", "macro", "rerun", "load", "who_ls"})  # magics that may read any name
_BLANK = re.compile(r"\{[^{}]*\}|%[\d.]*[sdrfg]")
_FILE = re.compile(r"[\w./\\*~-]*\.[A-Za-z]\w{0,4}")
# As pandas, formulas and SQL refer to a variable.
_QUOTED = re.compile(r"@(\w+)|(?i:\bselect\b.*\bfrom\b)(.*)|(.*\w\s*~.*)", re.DOTALL)
_PRYING = re.compile(r"f_globals|f_locals|user_ns|(import|from) __main__|[\[(].__main__")
_WALKING = re.compile(r"f_(globals|locals)(?s:.*)\.(items|values)\(\)")  # it goes through them all
_JOINING = ("format", "join")
_LONGEST = 10_000
QUOTED = "any word of any string"  # stands among the names where a string from elsewhere may be run


def _named_by(text: str) -> set[str]:
    """The variables that a string would read if it were run. A label or a path reads none."""
    if text.isidentifier() or _FILE.fullmatch(text) or len(text) > _LONGEST:
        return set()
    found = {word for groups in _QUOTED.findall(text) for word in WORD.findall(" ".join(groups))}
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(_BLANK.sub("_", text.strip()))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return found
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    found |= {node.name for node in nodes if isinstance(node, ast.alias)}
    return found | {n.id for n in names if n in updated or not isinstance(n.ctx, ast.Store)}


def _strings(tree: ast.AST) -> Iterator[str]:
    """All but those that are only printed or stand alone. A field in one becomes `_`."""
    idle: set[ast.AST] = set()
    for node in walk(tree):
        match node:
            case ast.Call(ast.Name("print"), shown):
                idle.update(shown)
            case ast.Expr(value) | ast.Assert(msg=ast.expr() as value):
                idle.add(value)
            case ast.JoinedStr(values):
                idle.update(values)
                if node not in idle:
                    yield "".join(
                        str(v.value) if isinstance(v, ast.Constant) else "_" for v in values
                    )
            case ast.Constant(str(text)) if node not in idle:
                yield text


def _is_a_modules(call: Any) -> bool:
    """`pd.eval` reads any variable that its text names, where a table's `eval` needs an `@`."""
    return ast.unparse(call.func) in ("pd.eval", "pandas.eval", "ne.evaluate", "numexpr.evaluate")


def _quotes_a_variable(tree: ast.expr) -> bool:
    return any(
        "@" in n.value for n in walk(tree) if isinstance(n, ast.Constant) and type(n.value) is str
    )


def _builds_a_name(tree: ast.expr) -> bool:
    """Whether a string may have a word that is put together, as in `f"@limit{i}"`."""
    if isinstance(tree, ast.BinOp) or getattr(getattr(tree, "func", 0), "attr", "") in _JOINING:
        return any(isinstance(getattr(node, "value", 0), str) for node in walk(tree))
    pieces = tree.values if isinstance(tree, ast.JoinedStr) else ()
    text = "".join(str(p.value) if isinstance(p, ast.Constant) else "\0" for p in pieces)
    return bool(re.search(r"[\w\0]\0|\0\w", text))


def own_modules(statement: ast.AST) -> Iterator[str]:
    """The texts of the user's own files that a statement may import."""
    home = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
    paths = [
        home + alias.name for alias in getattr(statement, "names", ()) if hasattr(alias, "name")
    ]
    pending, seen = [*paths, home[:-1]], set[str]()
    for path in pending:
        members = getattr(sys.modules.get(path), "__dict__", {})
        file = members.get("__file__")
        is_new = path not in seen and path.partition(".")[0] not in PACKAGES
        if is_new and file and not is_library(file):
            yield "".join(linecache.getlines(file))
            pending += map(_home_of, list(members.values()))
        seen.add(path)


def _home_of(value: object) -> str:
    if type(value) is ModuleType:
        return value.__name__
    return value.__module__ if type(value) in (FunctionType, type) else ""


def _runs_apart(words: list[str]) -> bool:
    """Whether a magic is `%run file.py`, for a file that does not look into the notebook."""
    if words[:1] != ["run"] or "py" not in words:
        return False
    text = "".join(linecache.getlines("/".join(words[1 : words.index("py")]) + ".py"))
    return bool(text) and not _pries(text)


def _pries(module: str) -> bool:
    """Whether a module may look into its caller's variables."""
    return bool(_PRYING.search(module))


def _imports(callee: ast.expr, module: object) -> bool:
    """Whether it imports by name a module other than the notebook's own."""
    return ast.unparse(callee).endswith(("__import__", "import_module")) and module != "__main__"


@functools.lru_cache(4096)
def quoted(tree: ast.AST) -> frozenset[str]:
    return frozenset(word for text in _strings(tree) for word in WORD.findall(text))


@functools.lru_cache(4096)
def reflected(tree: ast.AST) -> frozenset[str] | None:
    """The names that may be read there in such ways, or None for any."""
    found: set[str] = set()
    explained: set[ast.AST] = set()
    evaluates = False
    for node in walk(tree):
        match node:
            case (
                ast.Call(ast.Name("eval" | "exec") as name, [ast.Constant(str(code)), *_])
                | ast.Subscript(
                    ast.Call(ast.Name("globals" | "locals") as name), ast.Constant(str(code))
                )
                | ast.Call(
                    ast.Attribute(ast.Call(ast.Name("globals" | "locals") as name), "get"),
                    [ast.Constant(str(code)), *_],
                )
                | ast.Compare(
                    ast.Constant(str(code)),
                    [ast.In() | ast.NotIn()],
                    [ast.Call(ast.Name("globals" | "locals" | "vars" | "dir") as name, [])],
                )
            ):
                found.update(WORD.findall(code))
                explained.add(name)
            case ast.Call(ast.Name("vars" | "dir") as name, [_]):
                explained.add(name)
            case ast.Call(importer, [ast.Constant(module)]) if _imports(importer, module):
                explained.add(importer)
            case ast.Compare(_, [ast.In() | ast.NotIn()], [ast.Attribute(attr="modules") as table]):
                explained.add(table)
            case _ if node in explained:
                pass
            case ast.JoinedStr() | ast.BinOp() if _quotes_a_variable(node) and _builds_a_name(node):
                return None
            case ast.Call(ast.Name("super"), []):
                found.update(("self", "cls"))
            case ast.Call(ast.Name("dir"), []) if node.func not in explained:
                return None
            case ast.Call(ast.Name("__magic__"), words):
                spelt = list(map(ast.unparse, words))
                is_shared = RUNNING.intersection(spelt[:3]) and not _runs_apart(spelt)
                if is_shared or _ATTRIBUTES.intersection(spelt):
                    return None
            case ast.Import() | ast.ImportFrom() if any(map(_pries, own_modules(node))):
                if any(map(_WALKING.search, own_modules(node))):
                    return None
                found.add(QUOTED)
            case ast.alias(name, str()) if name in _EVALUATORS:  # under another name
                return None
            case ast.Call(ast.Name(callee) | ast.Attribute(attr=callee), [first, *_]) | ast.Call(
                ast.Name(callee) | ast.Attribute(attr=callee), [], [ast.keyword(value=first), *_]
            ):
                evaluates |= callee in _EVALUATORS
                is_written_out = isinstance(first, ast.Constant | ast.JoinedStr)
                if callee in _EVALUATORS and _builds_a_name(first):
                    return None
                if not is_written_out and _is_a_modules(node):
                    return None
                if callee in _EVALUATORS - {"repeat"} and not isinstance(first, ast.Constant):
                    found.add(QUOTED)
                elif callee in ("eval", "evaluate", "query", "bmat"):
                    found.update(WORD.findall(str(getattr(first, "value", ""))))
            case ast.Name(name) if name in _BUILTINS - {"dir"}:
                return None
            case ast.Attribute(attr=attribute) if attribute in _ATTRIBUTES:
                return None
            case (
                ast.alias("__main__" | "doctest" | "import_module" | "getmodule")
                | ast.ImportFrom("__main__" | "doctest")
                | ast.Attribute(ast.Name("sys"), "modules")
            ):
                return None
    for text in _strings(tree):
        is_piece = evaluates and not _FILE.fullmatch(text)
        found.update(WORD.findall(text) if is_piece else _named_by(text))
    return frozenset(unicodedata.normalize("NFKC", name) for name in found)  # as Python does
