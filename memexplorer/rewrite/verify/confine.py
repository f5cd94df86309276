"""Compiles the user's code so that, on any branch, it reaches only what is pure, and ends.

The code starts with private data, a few builtins and the libraries' modules. Every attribute and
import is then fetched through `pure.py`, so nothing else ever comes into its hands to be called.
"""

import ast
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

from ...sources.arrays import array_base
from ..ops import pure
from ..ops.computing import reduce
from ..ops.pure import ImpureError, small
from ..ops.table import ELEMENTWISE, ROWS
from . import sums
from .bounds import Bounds, StoppedError, factor, modest, narrow, short

_LOOPS = (ast.For, ast.comprehension)
_SEQUENCES = (ast.List, ast.Tuple, ast.ListComp, ast.JoinedStr)
_QUICK = {"dtype", *ELEMENTWISE, *(op for op, row in ROWS.items() if row.rule is reduce)}
_UNSET = 3  # what `empty` holds, in place of whatever the memory last had


class Unrun:
    """Stands for a function that may not be run, and for its result. Using its value raises."""

    __array_ufunc__ = None

    def __init__(self, note: Callable[[Iterable[Any]], None], why: str) -> None:
        self._note, self.why = note, why

    def __call__(self, *args: Any, **named: Any) -> "Unrun":
        self._note((*args, *named.values()))
        return self

    def __enter__(self) -> "Unrun":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ImpureError(self.why)

    __bool__ = __array__ = __eq__ = __iter__ = _refuse
    __hash__ = object.__hash__


class Confinement:
    """The builtins of one trial, with the hooks that its compiled code calls."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.passed: list[Any] = []  # the arrays that were given to calls which were not run
        self.fills = True  # or `empty` is left as it is, so as to take no time
        self.watched: set[str] = set()  # the library's functions whose results get a digest
        self.digests: list[sums.Digest] = []
        hooks = {
            "matmul": functools.partial(self._noted, "matmul"),
            "member": self._member,
            "owner": _changeable,
            "small": small,
            "short": short,
            "factor": factor,
            "modest": modest,
            "narrow": narrow,
            "quick": _quick,
            "next": next,
            "stops": (KeyboardInterrupt, MemoryError, StoppedError),
        }
        for name in ("few", "forever", "every", "blocks", "shortened", "called"):
            hooks[name] = getattr(bounds, name)
        self._builtins = pure.BUILTINS | {_hook(name): hook for name, hook in hooks.items()}
        self._builtins |= {name: self.library(f"builtins.{name}") for name in ("print", "open")}
        self._builtins |= {"__import__": self._import, "getattr": self._getattr}

    def globals(self) -> dict[str, Any]:
        return {"__builtins__": self._builtins, "__name__": pure.OWN}

    def note(self, given: Iterable[Any]) -> None:
        """Keeps the arrays given to a call that is not run. Small ones are copied at once."""
        for x in (x for x in given if hasattr(x, "dtype") and not isinstance(x, type)):
            is_copied = array_base(type(x)) and x.size < 1 << 20
            self.passed.append(x.copy(order="K") if is_copied else x)

    def library(self, path: str) -> Any:
        """Returns a library's object by its full name, or an `Unrun` if it may not be used."""
        if path == "builtins.getattr":
            return self._getattr
        try:
            return self._wrapped(path.rpartition(".")[2], pure.library_object(path))
        except (ImpureError, ImportError, AttributeError) as error:
            return Unrun(self.note, str(error))

    def _member(self, owner: Any, name: str) -> Any:
        if type(owner) is Unrun:
            return owner
        if owner is None:  # a variable that could not be described is None
            return Unrun(self.note, f"`.{name}` is read from something unknown")
        try:
            return self._wrapped(name, pure.member(owner, name))
        except ImpureError as error:
            return Unrun(self.note, str(error))

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        try:
            return self._member(owner, name)
        except AttributeError:
            if not default:
                raise
            return default[0]

    def _wrapped(self, name: str, found: Any) -> Any:
        is_empty = name in ("empty", "empty_like")
        if not (is_empty or name in self.watched) or not callable(found) or pure.is_own(found):
            return found
        if is_empty:
            return functools.partial(self._empty, found)
        return lambda *args, **named: self._noted(name, found(*args, **named))

    def _noted(self, name: str, result: Any) -> Any:
        if name in self.watched:
            self.digests += sums.digests(result)
        return result

    def _empty(self, make: Any, /, *args: Any, **named: Any) -> Any:
        """A loop that is cut short leaves parts unset, which must be equal in both versions."""
        array = make(*args, **named)
        if self.fills:
            array.fill(_UNSET)
        return array

    def _import(self, name: str, _: object, __: object, names: Any, level: int) -> Any:
        home = "." * level + name
        if names:
            return SimpleNamespace(**{n: self.library(f"{home}.{n}") for n in names if n != "*"})
        module = self.library(home)
        return module if type(module) is Unrun else self.library(home.partition(".")[0])


def _changeable(owner: Any) -> Any:
    if not (pure.is_own(owner) or array_base(type(owner))):
        raise ImpureError("it sets an attribute of something that is not the trial's own")
    return owner


def _quick(callee: Any) -> Any:
    """Returns a callee not seen to run; raises unless its time is in proportion to its operands."""
    owner = getattr(callee, "__self__", None)
    is_plain = type(callee) is Unrun or type(owner) in (list, dict, str)
    is_own = pure.is_own(getattr(callee, "func", callee)) or pure.is_own(owner)
    name = getattr(callee, "__name__", "").removeprefix("cupy_")
    if not (is_plain or is_own or owner is math or name in _QUICK):
        raise ImpureError("it comes to a call that has not been seen to run, and may take long")
    return callee


class Guard(ast.NodeTransformer):
    """Guards the calls that might take long, since a library's call cannot be interrupted.

    `unseen` has the text of calls that were not seen to run. `limits` has, for some callees, the
    largest number that they may be given.
    """

    def __init__(self, unseen: set[str], limits: dict[str, float]) -> None:
        self._unseen, self._limits = unseen, limits

    def visit_Call(self, node: ast.Call) -> ast.Call:
        is_builtin = getattr(node.func, "id", "") in pure.BUILTINS
        is_unseen = not is_builtin and bool(self._unseen) and ast.unparse(node) in self._unseen
        limit = self._limits.get(ast.unparse(node.func)) if self._limits else None
        self.generic_visit(node)
        if limit:
            _pass_through("modest", node, ast.Constant(limit))
        if is_unseen:
            node.func = _call("quick", node.func)
        return node


def _hook(name: str) -> str:
    """Returns a hook's name, which the user's code can neither spell nor hide."""
    return f"the trial's {name}"


def _call(hook: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(_hook(hook), ast.Load()), list(args), [])


def _pass_through(hook: str, call: ast.Call, *others: ast.expr) -> None:
    """Passes each of a call's arguments through a hook."""
    call.args = [x if isinstance(x, ast.Starred) else _call(hook, x, *others) for x in call.args]
    for keyword in call.keywords:
        keyword.value = _call(hook, keyword.value, *others)


def _is_in_blocks(items: ast.expr) -> bool:
    """Whether a loop is over `range(0, end, step)` with a computed end, as a tile loop is."""
    match items:
        case ast.Call(ast.Name("range"), [ast.Constant(0), end, _]):
            return any(isinstance(n, ast.Call | ast.Attribute | ast.BoolOp) for n in ast.walk(end))
    return False


def _expressions(tree: ast.AST) -> Counter[str]:
    return Counter(ast.dump(node) for node in ast.walk(tree) if isinstance(node, ast.expr))


class LoopOrigins:
    """Tells the user's loops from those that a change adds, by comparing its two versions."""

    def __init__(self, old: ast.AST, new: ast.AST, *, is_tiled: bool) -> None:
        loops = [node for node in ast.walk(old) if isinstance(node, _LOOPS)]
        self._targets = {ast.dump(loop.target) for loop in loops}
        self._sources = {ast.dump(loop.iter) for loop in loops}
        # To allocate a result or to take a mean, new code may use a loop's count or sequence.
        # Both versions then get a short one wherever they spell it, and so stay equivalent.
        self.counts: set[str] = set()
        if loops and not is_tiled:
            added = _expressions(new) - _expressions(old)
            for items in (loop.iter for loop in loops):
                match items:
                    case ast.Call(ast.Name("range"), [count]) if ast.dump(items) not in added:
                        self.counts.add(ast.dump(count))
                    case _:
                        self.counts.add(ast.dump(items))
            self.counts &= added.keys()

    def is_added(self, loop: ast.For | ast.comprehension) -> bool:
        is_known = ast.dump(loop.target) in self._targets and not _is_in_blocks(loop.iter)
        return not is_known and self._sources.isdisjoint(_expressions(loop.iter))


class _Confine(ast.NodeTransformer):
    """Sends attributes, loops, calls and costly operators through the trial's hooks."""

    def __init__(self, loops: LoopOrigins | None) -> None:
        self._loops, self._whiles = loops, 0
        self._heads: set[ast.AST] = set()  # the expressions that a loop goes through

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):  # it has names with dots, which cannot be calls
            return node
        counts = self._loops.counts if self._loops and isinstance(node, ast.expr) else ()
        is_count = bool(counts) and ast.dump(node) in counts
        made = super().visit(node)
        return _call("shortened", made) if is_count else made

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            return _call("member", owner, ast.Constant(node.attr))
        return ast.Attribute(_call("owner", owner), node.attr, node.ctx)

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        hook = "blocks" if _is_in_blocks(node.iter) else "few"
        if self._loops and self._loops.is_added(node):
            hook = "every"
        match node.iter:
            case ast.Call(ast.Name("enumerate" | "zip" | "reversed")):
                self._heads.add(node.iter)
        self.generic_visit(node)
        node.iter = _call(hook, node.iter)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        return self.visit_For(node)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        self._whiles += 1
        name = _hook(f"turns {self._whiles}")
        self.generic_visit(node)
        goes_on = _call("next", ast.Name(name, ast.Load()), ast.Constant(False))
        node.test = ast.BoolOp(ast.And(), [node.test, goes_on])
        return [ast.Assign([ast.Name(name, ast.Store())], _call("forever")), node]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        node.returns = None
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(_call("called")))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.generic_visit(node)
        node.body = ast.BoolOp(ast.Or(), [_call("called"), node.body])
        return node

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = None
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Constant(None)
        return self.generic_visit(node)

    def visit_Assert(self, _: ast.Assert) -> ast.stmt:
        """Drops an assertion, which may well be about the real size."""
        return ast.Pass()

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        self.generic_visit(node)
        stops = ast.Name(_hook("stops"), ast.Load())
        node.handlers.insert(0, ast.ExceptHandler(stops, None, [ast.Raise()]))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """Refuses long ranges as arguments: `sum(range(n))` has no turns that we could count."""
        is_lazy = node in self._heads or getattr(node.func, "id", "") == "len"
        self.generic_visit(node)
        if not is_lazy:
            _pass_through("short", node)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _call("short", node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult) and isinstance(node.target, ast.Name):
            node.value = _call("factor", node.value, ast.Name(node.target.id, ast.Load()))
        if not isinstance(node.op, ast.Pow | ast.LShift):
            return [node]
        node.value = _call("small", node.value)
        if not isinstance(node.target, ast.Name):
            return [node]
        return [ast.Expr(_call("narrow", ast.Name(node.target.id, ast.Load()))), node]

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        sides = [isinstance(side, _SEQUENCES) for side in (node.left, node.right)]
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult) and any(sides):
            node.left, node.right = _call("small", node.left), _call("small", node.right)
        elif isinstance(node.op, ast.Mult) and isinstance(node.left, ast.Name):
            node.right = _call("factor", node.right, node.left)
        elif isinstance(node.op, ast.Mult) and isinstance(node.right, ast.Name):
            node.left = _call("factor", node.left, node.right)
        elif isinstance(node.op, ast.Pow | ast.LShift):
            node.left, node.right = _call("narrow", node.left), _call("small", node.right)
        return _call("matmul", node) if isinstance(node.op, ast.MatMult) else node


def compiled(statements: list[Any], loops: LoopOrigins | None = None) -> CodeType:
    """Confines statements in place, and compiles them. Without `loops`, all are the user's."""
    module = _Confine(loops).visit(ast.Module(statements, []))
    return compile(ast.fix_missing_locations(module), pure.OWN, "exec")
