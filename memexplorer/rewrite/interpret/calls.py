"""Works out what a call calls: a row of the table, a function of the user's, or Python's own."""

import ast
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.operands import Library, Object, Sparse, Variables, Wrapper
from ..code.assertion import is_overlap_test
from ..code.liveness import local_names, reads
from ..code.text import FUNCTIONS, last_name
from ..graph import (
    NEVER,
    Access,
    Activation,
    Array,
    Closure,
    Method,
    NotUnderstoodError,
    Plain,
    Visit,
    function_of,
    parts,
)
from ..ops import computing, timing
from ..ops.backends import BACKENDS, CUPY, NUMPY
from ..ops.effect import Call
from ..ops.indexing import is_mask
from ..ops.table import ROWS, row_of
from . import escape, python
from .deeds import call_at
from .evidence import origin
from .expressions import is_unspread
from .growth import growth, rows_in
from .loops import Loops
from .machine import FAILURES, Body, buffers_in

# The methods that leave a list or a dict as it was.
_LOOKING = ("get", "index", "count", "copy", "keys", "values", "items")
# The methods of streams and devices after which later work goes elsewhere.
_SWITCHING = ("use", "__enter__", "__exit__", "begin_capture", "end_capture", "setDevice")
# These go through their arguments at once; the others do so when their result is gone through.
_USING_UP = ("builtins.list", "builtins.tuple", "builtins.sum")
_PASSING_ON = re.compile(r"builtins\.(enumerate|zip|map)|tqdm\b.*")


def _is_stackable(items: Any, library: str) -> bool:
    """Whether it is a list of one library's arrays, which that library takes as one array."""
    if type(items) not in (tuple, list) or not items:
        return False
    return all(type(x) is Array and x.library == library for x in items)


def _is_a_host_array(x: Any = None) -> bool:
    return type(x) is Array and x.library == NUMPY.name and x.ndim > 0


def _is_pinning(keyword: ast.keyword, callee: Any) -> bool:
    """Whether a keyword only gives `get` new pinned memory, which we do not count."""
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
    """Evaluates calls. One that fails to evaluate becomes an opaque node."""

    def call_function(
        self, function: Closure, args: list[Any], named: Variables, consumer: Body | None = None
    ) -> Any:
        raise NotImplementedError

    def call_unknown(self, tree: ast.Call, given: list[Any], access: Access, path: str) -> Any:
        raise NotImplementedError

    def _call(self, tree: ast.Call) -> Any:
        match tree.func:
            case ast.Attribute(ast.Call(ast.Attribute(attr="get_plan_cache")), "clear"):
                return self.clear_plans(tree)
        callee = self.value(tree.func)
        match callee, tree.args, tree.keywords:
            case Library("builtins.sum"), [ast.GeneratorExp() as items, *first], []:
                start = self.value(first[0]) if first else None
                return self.total(tree, lambda body: self.comprehension(items, body), start)
        path = escape.path_of(callee)
        if path in _USING_UP or (tree in self.heads and _PASSING_ON.fullmatch(path)):
            self.heads.update(tree.args)
        args, named = self._spread(tree.args), self._keywords(tree, callee)
        is_own = type(function_of(callee)) in (Closure, Object, Wrapper)
        state = self.now, self.weight
        try:
            if None in named or any(map(is_unspread, args)):
                return self._call_in_part(tree, callee, args, named)
            if not is_own and _may_write_later(self.visit, tree):
                raise NotUnderstoodError
            result = self.invoke(tree, callee, args, named)
        except FAILURES:
            self.weight = state[1]
            self.evidence.ask(self.visit, tree, callee, args, named)
            return self._unfollowed(tree, callee, args, named)
        if not self._is_direct(tree.func, callee) or (not is_own and self._is_spread(tree)):
            if is_own or (type(callee) is not Library and buffers_in([args, named])):
                self.called_indirectly(tree)
            for node in self.graph.nodes[state[0] :]:
                node.is_direct &= node.visit is not self.visit
        return result

    def _call_in_part(self, tree: ast.Call, callee: Any, args: list[Any], named: Any) -> Any:
        """Follows a call with a `*` or a `**` that we do not know, which may give any parameter."""
        if type(function := function_of(callee)) is not Closure or function.is_fused:
            raise NotUnderstoodError
        spec, known = function.tree.args, [x for x in args if not is_unspread(x)]
        hidden = [args[len(known) :], named.get(None, ())]
        given = {name: x for name, x in named.items() if name}
        names = [arg.arg for arg in (*spec.args, *spec.kwonlyargs)]
        names = [n for n in names[len(known) + (type(callee) is Method) :] if n not in given]
        is_open = (
            spec.vararg or spec.kwarg or spec.posonlyargs or not all(map(is_unspread, hidden[0]))
        )
        if is_open or any(type(function.defaults.get(n, Plain(0))) is not Plain for n in names):
            raise NotUnderstoodError
        self.opaque(self.visit.statement, hidden, access=escape.HOLDS)
        key = origin(self.frame, tree)
        given |= {name: self.unknown((key, "argument", name), hidden) for name in names}
        self.escape([given[name] for name in names], escape.HOLDS)
        result = self.invoke(tree, callee, known, given)
        self.called_indirectly(tree)
        return result

    def clear_plans(self, tree: ast.AST) -> Plain:
        """Follows a call that empties the cache of FFT plans."""
        if not self.is_aside:
            self._plans.clear()
            for node in (node for node in self.graph.nodes if node.makes_plan):
                node.plan_end = min(node.plan_end, self.now)
        self.node("change", tree)
        return self.plain(None)

    def total(self, tree: ast.Call, feed: Callable[[Body], None], start: Any) -> Any:
        """Follows Python's `sum` of a generator, which holds one item at a time."""
        total = start or self.plain(0)

        def add(value: Any) -> None:
            nonlocal total
            total = self.operate(tree, ast.Add, [total, value])

        feed(add)
        if start and type(start) is not Plain:
            for buffer in buffers_in(total):
                buffer.is_new = False  # with no items, the total is `start` itself
        return total

    def _keywords(self, tree: ast.Call, callee: Any) -> dict[Any, Any]:
        """Evaluates a call's keywords. A `**options` that we do not know has the key None."""
        named: dict[Any, Any] = {}
        for keyword in tree.keywords:
            if not _is_pinning(keyword, callee):
                value = self.value(keyword.value)
                is_table = keyword.arg is None and type(value) is dict
                named |= value if is_table else {keyword.arg: value}
        return named

    def _unfollowed(self, tree: ast.Call, callee: Any, args: list[Any], named: Variables) -> Any:
        access, path = escape.of_call(callee, [args, named]), escape.path_of(callee)
        value = self.call_unknown(
            tree, [callee, *args, *named.values()], access, path and f"{path}()"
        )
        name, owner = getattr(tree.func, "attr", ""), getattr(tree.func, "value", None)
        if row_of(name).may_alias:
            escape.as_a_view(
                value, args[0] if type(callee) is Library and args else self.visit.values.get(owner)
            )
        if type(callee) is Method and type(callee.owner) in (list, dict) and name not in _LOOKING:
            self.lose_track_of(callee.owner)
        for items in args if Access.ADDRESSES in access else ():  # as `heappush` or `shuffle` does
            if type(items) is list:
                self.lose_track_of(items)
        if name in _SWITCHING and (not path or path.startswith(("cupy", "numba", "torch"))):
            self.stream, self.is_capturing = tree, name == "begin_capture"
            self.switch_devices(self.visit.values.get(owner))
        return value

    def switch_devices(self, device: Any) -> None:
        """Follows `with` or `use` on a value, if it is one of CuPy's devices."""
        path = escape.path_of(device)
        if not (path.startswith("cupy.") and path.endswith(".Device()") and device.sources):
            return
        numbers = [x for x in device.sources if type(x) is Plain and type(x.value) is int]
        if numbers and numbers[0].is_known:
            self.device = numbers[0].value
            self.graph.devices.add(self.device)
        else:
            self.graph.devices.add(None)

    def _is_spread(self, tree: ast.Call) -> bool:
        """Whether `*` or `**` may give a call options next time that it does not get now."""
        starred = (self.visit.values.get(x.value) for x in tree.args if isinstance(x, ast.Starred))
        is_empty = any(type(given) in (tuple, list) and not given for given in starred)
        return is_empty or any(keyword.arg is None for keyword in tree.keywords)

    def _is_direct(self, tree: ast.expr, callee: Any) -> bool:
        """Whether the text alone says what is called. A variable may hold another later."""
        name, scope, function = last_name(tree), self.frame.tree, function_of(callee)
        is_name, is_attribute = isinstance(tree, ast.Name), isinstance(tree, ast.Attribute)
        owner = self.visit.values.get(getattr(tree, "value", None))
        if type(callee) is Library:
            is_local = is_name and name in local_names(scope)
            is_stored = is_attribute and type(owner) is not Library
            return callee.path.endswith(f".{name}") and not (is_local or is_stored)
        if type(function) is str:  # an array's method
            return is_attribute and name == function
        if type(function) is not Closure:
            return type(function) is not Wrapper or name == "__init__"
        if isinstance(function.tree, ast.Lambda):
            is_local = self.frame is not self.top and name in local_names(scope)
            return name in self.frame.globals and not is_local
        arguments = scope.args.args if isinstance(scope, (*FUNCTIONS, ast.Lambda)) else []
        is_given = is_name and any(arg.arg == name for arg in arguments)
        is_stored = type(callee) is Closure and type(owner) is Object and bool(owner.kind)
        return function.tree.name == name and not (is_given or is_stored)

    def invoke(self, tree: Any, callee: Any, args: list[Any], named: Variables) -> Any:
        if type(callee) is Closure and is_overlap_test(callee.tree):
            return python.overlap_on_a_gpu(*args)
        if type(callee) is Closure:
            return self.call_function(callee, args, named)
        if type(callee) is Method:
            return self._method(tree, callee, args, named)
        if type(callee) is Library:
            return self._library_call(tree, callee, args, named)
        if type(callee) is Plain and type(callee.value) is type and not named:
            if issubclass(callee.value, np.number) and _is_a_host_array(*args):
                return self._converted(tree, args[0], callee)
            return python.evaluate(self, callee.value, *(python.number(self, x) for x in args))
        raise NotUnderstoodError

    def _converted(self, tree: ast.Call, x: Array, dtype: Plain) -> Any:
        """Follows `np.float32(x)`, which is another spelling of `asarray`."""
        made = self.call_row(Call("asarray", x.library), tree, [x, dtype], {})
        made.node.is_direct = False
        return made

    def _library_call(
        self, tree: ast.Call, callee: Library, args: list[Any], named: Variables
    ) -> Any:
        is_fuse = callee.path == "cupy.fuse"
        if is_fuse and args and type(args[0]) is Closure:
            return dataclasses.replace(args[0], is_fused=True)
        if callee.path.endswith(".errstate"):
            return callee
        if (is_fuse or not named) and (found := python.call(self, callee, args)) is not None:
            return found
        library, name = python.split(callee)
        if callee.path == "builtins.abs":
            library = args[0].library
        elif library not in BACKENDS:
            raise NotUnderstoodError
        return self._array_call(tree, Call(name, library, callee.path), args, named)

    def _array_call(self, tree: ast.Call, call: Call, args: list[Any], named: Variables) -> Any:
        if args and _is_stackable(args[0], call.library):
            is_reduction = call.name in ROWS and ROWS[call.name].rule is computing.reduce
            if call.name in ("array", "asarray") and len(args) == 1 and not named:
                call = call._replace(name="stack")
            elif is_reduction and call.library == NUMPY.name:
                stack = Call("stack", call.library)
                args[0] = self.call_row(stack, self.visit.statement, args[:1], {})
        if (
            call.name == "extract"
            and not named
            and is_mask(args[0])
            and args[0].shape == args[1].shape
        ):
            made = self.add(
                Call("select", call.library), tree, self.indexed(tree, args[1], args[0])
            )
            made.node.is_direct = False
            return made
        if grown := growth(self.visit, tree):
            self._grow(*grown)
        result = self.call_row(call, tree, args, named)
        if call.name == "stack" and call.path.endswith(".asarray"):
            # A variable may hold an array next time, which `asarray` would not copy.
            result.buffer.is_new &= isinstance(tree.args[0], ast.List | ast.ListComp)
        return result

    def _grow(self, whole: ast.expr, piece: ast.expr) -> None:
        """Lengthens an array that a loop adds to, by the pieces of the turns that we skip."""
        loop, x, more = self.visit.parent, self.visit.values[whole], self.visit.values[piece]
        skipped = self.weight // loop.weight - 1 if loop else 0
        if loop and skipped > 0 and x.buffer.born >= loop.start:
            x.shape = (x.shape[0] + skipped * rows_in(x, more), *x.shape[1:])
            if x.buffer.size:
                x.buffer.size += skipped * more.nbytes

    def _method(self, tree: ast.Call, method: Method, args: list[Any], named: Variables) -> Any:
        owner, name = method
        if isinstance(name, Closure):
            return self.invoke(tree, name, [owner, *args], named)
        if type(owner) is Array:
            return self._array_method(tree, owner, name, args, named)
        if type(owner) is Sparse and not named:
            return self.operate(tree, ast.MatMult, [owner, *args])
        if type(owner) is list and name == "append":
            self.append(owner, tree, *args)
            return self.plain(None)
        if type(owner) is dict and name in ("keys", "values", "items"):
            keys, values = list(map(Plain, owner)), list(owner.values())
            items = list(zip(keys, values, strict=True))
            view = {"keys": keys, "values": values, "items": items}[name]
            if tree is getattr(self.visit.statement, "value", None):  # it holds and shows its dict
                self.escape(owner, Access.KEEPS)
                self.let_go(owner, end=NEVER)
                self.lose_track_of(view)
            return view
        raise NotUnderstoodError

    def _array_method(
        self, tree: ast.Call, x: Array, name: str, args: list[Any], named: Variables
    ) -> Any:
        if name == "item":
            return python.number(self, x)
        if name == "tolist":
            return python.numbers(self, x)
        if name == "fill":
            return self.call_row(Call("copyto", x.library), tree, [x, *args], {})
        path = f"{x.library}.ndarray.{name}"
        if name in ("conj", "conjugate"):
            name = ".conj"  # unlike the function, the method gives a real array back as it is
        elif not ROWS[name].is_method:
            raise NotUnderstoodError
        return self.call_row(Call(name, x.library, path), tree, [x, *args], named)

    def _launch(self, frame: Activation, arrays: list[Array], result: Any) -> None:
        """Adds the node for a fused call, which allocates only its results."""
        node = self.node("kernel", frame.tree, arrays)
        self.let_go(arrays)
        results = [x for x in parts(result) if type(x) is Array]
        for x in results:
            x.buffer = self.buffer(CUPY.name, x.nbytes, node, is_new=True)
        node.inputs = []
        if self.is_aside:
            return
        speed = CUPY.speed
        moved = {x.buffer: x.nbytes for x in (*arrays, *results)}  # each of them once
        inside = self.graph.nodes[frame.start : node.time]
        reduced = sum(n.inputs[0].size for n in inside if n.combine) / timing.FUSED_REDUCTION
        node.launch = 1.5 * speed.launch
        node.work = 1.5 * sum(moved.values()) / speed.bytes + reduced

    def _arguments(self, function: Closure, args: list[Any], named: Variables) -> Variables:
        """Returns the variables that a call of the user's function starts with."""
        spec = function.tree.args
        names = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        every = [*names, *(arg.arg for arg in spec.kwonlyargs)]
        variables = {
            name: dataclasses.replace(value, born=self.visit_number)
            if type(value) is Plain
            else value
            for name, value in function.defaults.items()
        }
        variables |= dict(zip(names, args, strict=False))
        variables |= {name: value for name, value in named.items() if name in every}
        extra = {name: value for name, value in named.items() if name not in every}
        if variables.keys() != set(every) or (args[len(names) :] and not spec.vararg):
            raise NotUnderstoodError
        if spec.vararg:
            variables[spec.vararg.arg] = tuple(args[len(names) :])
        if spec.kwarg:
            variables[spec.kwarg.arg] = extra
        elif extra:
            raise NotUnderstoodError
        return variables
