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

from ...core.libraries import is_library
from ...core.operands import WORD
from ...sources.variables import PACKAGES
from .text import last_name, walk

# These names and attributes give access to any variable.
_BUILTINS = {"locals", "globals", "vars", "eval", "exec", "get_ipython", "__import__"}
_ATTRIBUTES = {"f_globals", "f_locals", "__globals__", "user_ns", "dump_session", "dump_module"}
_ATTRIBUTES |= {"import_module", "getmodule", "ast_node_interactivity"}
# Libraries' functions of these names may run a string, which may be put together from pieces.
_EVALUATORS = {"eval", "evaluate", "query", "bmat", "run", "timeit", "repeat", "Timer", "sql"}
RUNNING = frozenset({"run", "macro", "rerun", "load", "who_ls"})  # magics that may read any name
_BLANK = re.compile(r"\{[^{}]*\}|%[\d.]*[sdrfg]")
_FILE = re.compile(r"[\w./\\*~-]*\.[A-Za-z]\w{0,4}")
# As pandas, formulas and SQL refer to a variable.
_QUOTED = re.compile(r"@(\w+)|(?i:\bselect\b.*\bfrom\b)(.*)|(.*\w\s*~.*)", re.DOTALL)
_IMPORTING_THE_NOTEBOOK = re.compile(r"(import|from) __main__|[\[(].__main__")
_PRYING = re.compile(f"f_globals|f_locals|user_ns|{_IMPORTING_THE_NOTEBOOK.pattern}")
_WALKING = re.compile(r"f_(globals|locals)(?s:.*)\.(items|values)\(\)")  # it goes through them all
_LONGEST = 10_000  # a longer string is taken for data
QUOTED = "any word of any string"  # stands among the names where a string from elsewhere may be run


def _named_by(text: str) -> set[str]:
    """Returns the variables that a string would read if run. A label or a path reads none."""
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
    """Yields the strings that are not just printed or a docstring. Their fields become `_`."""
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


def _is_a_modules(call: ast.Call) -> bool:
    """Whether a call is like `pd.eval`, which reads any variable named, even with no `@`."""
    return ast.unparse(call.func) in ("pd.eval", "pandas.eval", "ne.evaluate", "numexpr.evaluate")


def _quotes_a_variable(tree: ast.expr) -> bool:
    return any(
        "@" in n.value for n in walk(tree) if isinstance(n, ast.Constant) and type(n.value) is str
    )


def _is_joining(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Call) and getattr(tree.func, "attr", "") in ("format", "join")


def _builds_a_name(tree: ast.expr) -> bool:
    """Whether a string may have a word that is put together, as in `f"@limit{i}"`."""
    if isinstance(tree, ast.BinOp) or _is_joining(tree):
        return any(isinstance(getattr(node, "value", 0), str) for node in walk(tree))
    pieces = tree.values if isinstance(tree, ast.JoinedStr) else ()
    text = "".join(str(p.value) if isinstance(p, ast.Constant) else "\0" for p in pieces)
    return bool(re.search(r"[\w\0]\0|\0\w", text))


def own_modules(statement: ast.AST) -> Iterator[str]:
    """Yields the texts of the user's own files that a statement may import."""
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
    return bool(text) and not _PRYING.search(text)


def _imports_a_prying_module(statement: ast.AST) -> bool:
    """Whether a statement imports a file that may look into its caller's variables."""
    return any(map(_PRYING.search, own_modules(statement)))


def _imports(callee: ast.expr, module: object) -> bool:
    """Whether a call imports by name a module other than the notebook's own."""
    return ast.unparse(callee).endswith(("__import__", "import_module")) and module != "__main__"


@functools.lru_cache(4096)
def quoted(tree: ast.AST) -> frozenset[str]:
    """Returns every word in the strings of some code."""
    return frozenset(word for text in _strings(tree) for word in WORD.findall(text))


@functools.lru_cache(4096)
def reflected(tree: ast.AST) -> frozenset[str] | None:
    """Returns the names that some code may read without mentioning them, or None for any."""
    found: set[str] = set()
    explained: set[ast.AST] = set()
    evaluates = False
    for node in walk(tree):
        if harmless := _harmless_use(node):
            explained.add(harmless[0])
            found.update(WORD.findall(harmless[1]))
        elif node not in explained:
            if _may_read_anything(node, explained):
                return None
            found |= _read_by(node)
            evaluates |= _evaluation(node) is not None
    for text in _strings(tree):
        is_piece = evaluates and not _FILE.fullmatch(text)
        found.update(WORD.findall(text) if is_piece else _named_by(text))
    return frozenset(unicodedata.normalize("NFKC", name) for name in found)  # as Python does


def _harmless_use(node: ast.AST) -> tuple[ast.AST, str] | None:
    """Matches a use of reflection that reads only what it spells out, such as `globals()["x"]`.

    Returns the part of the node that could otherwise read anything, and the code that it reads.
    """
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
            return name, code
        case ast.Call(ast.Name("vars" | "dir") as name, [_]):
            return name, ""
        case ast.Call(importer, [ast.Constant(module)]) if _imports(importer, module):
            return importer, ""
        case ast.Compare(_, [ast.In() | ast.NotIn()], [ast.Attribute(attr="modules") as table]):
            return table, ""
    return None


def _evaluation(node: ast.AST) -> tuple[str, ast.expr] | None:
    """Matches a call that may run a string. Returns the function's name and its first argument."""
    match node:
        case ast.Call(callee, [first, *_]) | ast.Call(callee, [], [ast.keyword(value=first), *_]):
            if last_name(callee) in _EVALUATORS:
                return last_name(callee), first
    return None


def _may_read_anything(node: ast.AST, explained: set[ast.AST]) -> bool:
    match node:
        case ast.JoinedStr() | ast.BinOp():
            return _quotes_a_variable(node) and _builds_a_name(node)
        case ast.Call():
            return _call_may_read_anything(node, explained)
        case ast.Import() | ast.ImportFrom() if _imports_a_prying_module(node):
            return any(map(_WALKING.search, own_modules(node)))
        case (
            ast.alias("__main__" | "doctest" | "import_module" | "getmodule")
            | ast.ImportFrom("__main__" | "doctest")
            | ast.Attribute(ast.Name("sys"), "modules")
        ):
            return True
        case ast.alias(name, str()):  # under another name, we would miss its calls
            return name in _EVALUATORS
        case ast.Name(name):
            return name in _BUILTINS
        case ast.Attribute(attr=attribute):
            return attribute in _ATTRIBUTES
    return False


def _call_may_read_anything(call: ast.Call, explained: set[ast.AST]) -> bool:
    match call:
        case ast.Call(ast.Name("dir"), []):
            return call.func not in explained
        case ast.Call(ast.Name("__magic__"), words):
            spelt = list(map(ast.unparse, words))
            is_shared = not RUNNING.isdisjoint(spelt[:3]) and not _runs_apart(spelt)
            return is_shared or not _ATTRIBUTES.isdisjoint(spelt)
    if not (evaluation := _evaluation(call)):
        return False
    is_written_out = isinstance(evaluation[1], ast.Constant | ast.JoinedStr)
    return _builds_a_name(evaluation[1]) or (not is_written_out and _is_a_modules(call))


def _read_by(node: ast.AST) -> set[str]:
    """Returns the names that one node reads without mentioning them."""
    match node:
        case ast.Call(ast.Name("super"), []):
            return {"self", "cls"}
        case ast.Import() | ast.ImportFrom() if _imports_a_prying_module(node):
            naming = filter(_IMPORTING_THE_NOTEBOOK.search, own_modules(node))
            return {QUOTED, *WORD.findall(" ".join(naming))}
    match _evaluation(node):
        case ("eval" | "evaluate" | "query" | "bmat", ast.Constant(code)):
            return set(WORD.findall(str(code)))
        case (callee, first) if callee != "repeat" and not isinstance(first, ast.Constant):
            return {QUOTED}
    return set()
