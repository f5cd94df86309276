"""Works out what a call calls: a row of the table, a function of the user's, or Python's own."""

import ast
import dataclasses
from typing import Any

from ...core.operands import Library, Object, Variables
from ..code.assertion import is_overlap_test
from ..code.liveness import local_names, reads
from ..graph import (
    NEVER,
    OLDER,
    Access,
    Array,
    Closure,
    Method,
    NotUnderstoodError,
    Plain,
    Visit,
    function_of,
)
from ..ops import computing
from ..ops.effect import Call
from ..ops.table import ROWS
from . import escape, python
from .deeds import call_at
from .growth import growth, rows_in
from .loops import Loops
from .machine import FAILURES, buffers_in

_LOOKING = ("get", "index", "count", "copy", "keys", "values", "items")  # at a list or a dict
# The methods of streams and devices after which later work goes elsewhere.
_SWITCHING = ("use", "__enter__", "__exit__", "begin_capture", "end_capture", "setDevice")


def _is_stackable(items: Any, library: str) -> bool:
    kinds = {x.library if type(x) is Array else "" for x in items} if type(items) is list else ()
    return kinds == {library}


def _is_pinning(keyword: ast.keyword, callee: Any) -> bool:
    """Whether it only gives `get` new pinned memory, which changes no figure of ours."""
    match keyword:
        case ast.keyword("out", ast.Call(ast.Attribute(attr="empty_like_pinned"), [ast.Name()])):
            return type(callee) is Method and callee.function == "get"
    return False


def _may_write_later(visit: Visit, tree: ast.Call) -> bool:
    """Whether a variable, which has no array now, may say where a library's result goes."""
    call = call_at(visit, tree)
    given = (*tree.args, *(keyword.value for keyword in tree.keywords))
    variables = {part: visit.values.get(part) for part in given if reads(part)}
    unset = {
        part
        for part, x in variables.items()
        if type(x) is Plain and isinstance(x.value, bool | None)
    }
    if not unset or not call.path:
        return False
    named = dict.fromkeys(keyword.arg for keyword in tree.keywords if keyword.value in unset)
    count = max((i + 1 for i, part in enumerate(tree.args) if part in unset), default=0)
    return call._replace(args=call.args[:count], named=named).may_write_an_argument


class Calls(Loops):
    def call_function(self, function: Closure, args: list[Any], named: Variables) -> Any:
        raise NotImplementedError

    def _call(self, tree: ast.Call) -> Any:
        match tree.func:
            case ast.Attribute(ast.Call(ast.Attribute(attr="get_plan_cache")), "clear"):
                return self.clear_plans(tree)
        callee = self.value(tree.func)
        match callee, tree.args:
            case Library("builtins.sum"), [ast.GeneratorExp() as items, *first] if (
                not tree.keywords
            ):
                total = self.value(first[0]) if first else self.plain(0)
                for value in self.comprehension(items):
                    total = self.operate(tree, ast.Add, [total, value])
                for buffer in buffers_in(total) if first else ():
                    buffer.is_new &= type(self.visit.values[first[0]]) is Plain  # with no items
                return total
        args, named = self._spread(tree.args), dict[Any, Any]()
        for keyword in (keyword for keyword in tree.keywords if not _is_pinning(keyword, callee)):
            value = self.value(keyword.value)
            named |= value if keyword.arg is None and type(value) is dict else {keyword.arg: value}
        start, is_own = self.now, type(function_of(callee)) in (Closure, Object)
        try:
            if None in named or any(type(x) is Method and x.function == "*" for x in args):
                raise NotUnderstoodError
            if not is_own and _may_write_later(self.visit, tree):
                raise NotUnderstoodError
            result = self._invoke(tree, callee, args, named)
        except FAILURES:
            self.evidence.ask(self.visit, tree, callee, args, named)
            return self._unfollowed(tree, callee, args, named)
        if not self._is_direct(tree.func, callee) or (not is_own and self._is_spread(tree)):
            if type(callee) is not Library and buffers_in([args, named]):
                self.skipped(tree)
                self.node("change", tree).reaches = OLDER  # the next callee may do anything
            for node in self.graph.nodes[start:]:
                node.is_direct = False
        return result

    def _unfollowed(self, tree: ast.Call, callee: Any, args: list[Any], named: Variables) -> Any:
        access, path = escape.of_call(callee, [args, named]), escape.path_of(callee)
        value = self.opaque(tree, callee, args, named, access=access, path=path and f"{path}()")
        name, owner = getattr(tree.func, "attr", ""), getattr(tree.func, "value", None)
        if type(callee) is Method and type(callee.owner) in (list, dict) and name not in _LOOKING:
            self.lose_track_of(callee.owner)
        if name in _SWITCHING and (not path or path.startswith(("cupy", "numba", "torch"))):
            self.stream, self.is_capturing = tree, name == "begin_capture"
            self.switch_devices(self.visit.values.get(owner))
        return value

    def switch_devices(self, device: Any) -> None:
        """Follow `with` or `use` on a value, if it is one of CuPy's devices."""
        if escape.path_of(device).startswith("cupy.") and device.path.endswith(".Device()"):
            numbers = [x for x in device.sources if type(x) is Plain and type(x.value) is int]
            if numbers and numbers[0].is_known:
                self.device = numbers[0].value
            if device.sources:
                self.graph.devices.add(self.device if numbers and numbers[0].is_known else None)

    def _is_spread(self, tree: ast.Call) -> bool:
        """Whether it may get options next time of which nothing shows now."""
        starred = (self.visit.values.get(x.value) for x in tree.args if isinstance(x, ast.Starred))
        is_empty = any(type(given) in (tuple, list) and not given for given in starred)
        return is_empty or any(keyword.arg is None for keyword in tree.keywords)

    def _is_direct(self, tree: ast.expr, callee: Any) -> bool:
        """Whether the text alone says what is called. A variable may hold another later."""
        name = getattr(tree, "attr", None) or getattr(tree, "id", None)
        if type(callee) is Library:
            is_local = isinstance(tree, ast.Name) and name in local_names(self.frame.tree)
            is_part = (
                not isinstance(tree, ast.Attribute)
                or type(self.visit.values[tree.value]) is Library
            )
            return callee.path.endswith(f".{name}") and is_part and not is_local
        function = function_of(callee)
        if type(function) is Closure and isinstance(function.tree, ast.FunctionDef):
            arguments = getattr(getattr(self.frame.tree, "args", None), "args", ())
            is_given = isinstance(tree, ast.Name) and name in [arg.arg for arg in arguments]
            owner = self.visit.values.get(getattr(tree, "value", None))
            is_stored = type(callee) is Closure and getattr(owner, "kind", None) is not None
            return function.tree.name == name and not (is_given or is_stored)
        if type(function) is str:  # an array's method
            return isinstance(tree, ast.Attribute) and name == function
        is_own = self.frame is not self.top and name in local_names(self.frame.tree)
        return type(function) is not Closure or (name in self.frame.globals and not is_own)

    def _invoke(self, tree: ast.Call, callee: Any, args: list[Any], named: Variables) -> Any:
        if type(callee) is Closure and is_overlap_test(callee.tree):
            return python.overlap_on_a_gpu(*args)
        if type(callee) is Closure:
            return self.call_function(callee, args, named)
        if type(callee) is Object:
            owner = self.born(Object(kind=callee)) if callee.is_class else callee
            if not callee.is_class or args or named or "__init__" in callee.attributes:
                method = self.attribute(owner, "__init__" if callee.is_class else "__call__")
                result = self._invoke(tree, method, args, named)
            return owner if callee.is_class else result
        if type(callee) is Method:
            return self._method(tree, callee, args, named)
        if type(callee) is Plain and type(callee.value) is type and not named:
            return python.evaluate(self, callee.value, *(python.number(self, x) for x in args))
        if type(callee) is not Library:
            raise NotUnderstoodError
        if callee.path == "cupy.fuse" and args and type(args[0]) is Closure:
            return dataclasses.replace(args[0], is_fused=True)
        if callee.path.endswith(".errstate"):
            return callee
        if (not named or callee.path == "cupy.fuse") and (
            found := python.call(self, callee, args)
        ) is not None:
            return found
        library, name = python.split(callee)
        if library == "builtins" and name == "abs":
            library = args[0].library
        elif library not in ("numpy", "cupy"):
            raise NotUnderstoodError
        if args and _is_stackable(args[0], library):
            if name in ("array", "asarray") and len(args) == 1 and not named:
                name = "stack"
            elif library == "numpy" and name in ROWS and ROWS[name].rule is computing.reduce:
                args[0] = self.call_row(Call("stack", library), self.visit.statement, args[:1], {})
        if grown := growth(self.visit, tree):
            self._grow(*grown)
        result = self.call_row(Call(name, library, callee.path), tree, args, named)
        if name == "stack" and callee.path.endswith(".asarray"):
            result.buffer.is_new &= isinstance(
                tree.args[0], ast.List | ast.ListComp
            )  # not an array
        return result

    def _grow(self, whole: ast.expr, piece: ast.expr) -> None:
        """An array that a loop adds to has had the pieces of the turns that we skip."""
        loop, x, more = self.visit.parent, self.visit.values[whole], self.visit.values[piece]
        skipped = self.weight // loop.weight - 1 if loop else 0
        if loop and skipped > 0 and x.buffer.born >= loop.start:
            x.shape = (x.shape[0] + skipped * rows_in(x, more), *x.shape[1:])
            x.buffer.size += skipped * more.nbytes * bool(x.buffer.size)

    def _method(self, tree: ast.Call, method: Method, args: list[Any], named: Variables) -> Any:
        owner, name = method
        if isinstance(name, Closure):
            return self.call_function(name, [owner, *args], named)
        if type(owner) is list and name == "append":
            self.append(owner, tree, *args)
            return self.plain(None)
        if type(owner) is dict and name in ("keys", "values", "items"):
            if tree is getattr(self.visit.statement, "value", None):  # a view holds its dict
                self.escape(owner, Access.KEEPS)
                self.let_go(owner, end=NEVER)
            keys, values = list(map(Plain, owner)), list(owner.values())
            return {"keys": keys, "values": values}.get(name) or list(
                zip(keys, values, strict=True)
            )
        if type(owner) is not Array:
            raise NotUnderstoodError
        if name == "item":
            return python.number(self, owner)
        if name == "tolist":
            return python.numbers(self, owner)
        if name == "fill":
            return self.call_row(Call("copyto", owner.library), tree, [owner, *args], {})
        if name in ("conj", "conjugate"):
            name = ".conj"
        elif not ROWS[name].is_method:
            raise NotUnderstoodError
        path = f"{owner.library}.ndarray.{method.function}"
        return self.call_row(Call(name, owner.library, path), tree, [owner, *args], named)
