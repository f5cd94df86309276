"""What a statement reads, assigns and changes in place, and whether a rerun would repeat it.

It goes by the text alone, so it gives the same answer in every kernel. Unlike `interpret.mutation`
it guesses where it does not know: it only decides when to compare, and how to read a difference.
"""

import ast
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...code.liveness import local_names, reads
from ...code.text import FUNCTIONS, blocks_of, last_name
from ...passes.steps import passed_to

_CHANGING = {  # methods that change their object, a generator's among them
    *("append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "add"),
    *("sort", "reverse", "fill", "resize", "partition", "set", "spawn", "permutation", "permuted"),
    *("random", "rand", "randn", "randint", "integers", "normal", "standard_normal", "uniform"),
    *("choice", "poisson", "binomial", "exponential", "gamma", "beta", "multivariate_normal"),
}
_WRITING = {"shuffle", "copyto", "put", "putmask", "place", "fill_diagonal", "at", "scatter_add"}
_LOOKING = ("print", "display", "__magic__", "matplotlib", "seaborn", "plotly", "IPython")
_VIEWING = {"reshape", "ravel", "view", "transpose", "squeeze", "asarray", "enumerate", "zip"}
_USUAL = {"np": "numpy", "xp": "numpy", "cp": "cupy"}  # where no import says what they are
_SEEDS = {"random_state", "rng", "generator", "seed"}
_REPEATABLE = {  # libraries whose calls give the same again, but for their draws and clocks
    *("numpy", "cupy", "cupyx", "scipy", "pandas", "xarray", "numba", "torch", "jax", "random"),
    *("math", "cmath", "itertools", "functools", "collections", "operator", "copy", "time"),
}
_SAVING = ("save", "tofile", "dump", "write", "to_csv", "to_parquet", "to_netcdf")
_LOADING = ("load", "fromfile", "read", "open", "memmap", "genfromtxt")
_FILES = "the files"  # all files count as one variable, of this name
_SEEDING = {
    *("seed", "manual_seed", "default_rng", "Generator", "RandomState", "Random", "SeedSequence"),
    *("PCG64", "MT19937", "Philox", "SFC64"),
}
_TORCH_DRAWS = ("torch.rand", "torch.normal", "torch.manual_seed", "torch.nn.", "torch.multinomial")
_CLOCKS = ("time.", "timeit.", "datetime.datetime.now", "cupy.cuda.get_elapsed_time")
_METERS = ("_bytes", "memGetInfo", "mem_info", "memory_info", "_allocated", "_reserved", "_memory")
_ENTROPY = ("os.urandom", "os.getpid", "secrets.", "uuid.", "cupyx.profiler.benchmark")


class Varies(enum.IntEnum):
    """Why a value may differ from run to run."""

    NOT = 0
    TIMING = 1  # it is a reading of the clock or of the memory in use, and no result
    CLOCK = 2  # it comes from a function that gives out such a reading
    UNSEEDED = 3


@dataclass
class StatementEffects:
    """What a statement does. A global generator counts as a variable, such as `numpy.random`."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    deletes: set[str] = field(default_factory=set)
    views: set[str] = field(default_factory=set)  # what it binds may share memory with these
    varies: Varies = Varies.NOT
    prints: set[Varies] = field(default_factory=set)  # one for each kind of thing that it prints
    is_seeding: bool = False
    changes_arguments: bool = False  # it is a function's body, which writes into a parameter
    is_opaque: bool = False  # it calls a library that may draw random numbers, for all we know
    is_unset: bool = False  # it binds an array whose values are whatever the memory held

    def add_call(self, body: "StatementEffects", arguments: set[str]) -> None:
        """Adds the effects of calling a function of the user's, whose body has these."""
        self.reads |= body.reads
        self.binds |= body.binds
        self.changes |= body.changes
        if body.changes_arguments:
            self.changes |= arguments
        self.varies = max(self.varies, body.varies)
        self.prints |= body.prints
        self.is_opaque |= body.is_opaque


def simple_parts(body: list[ast.stmt]) -> Iterator[tuple[ast.AST, set[str]]]:
    """Yields each statement inside loops and branches, with the names that decide if it runs."""
    pending = [(statement, frozenset[str]()) for statement in reversed(body)]
    while pending:
        node, deciding = pending.pop()
        inner = [statement for block in blocks_of(node) for statement in block]
        if not inner or isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node, set(deciding)
            continue
        if isinstance(node, ast.For):
            inner.insert(0, ast.Assign([node.target], node.iter, lineno=node.lineno))
        for test in filter(None, (getattr(node, n, None) for n in ("test", "iter", "subject"))):
            deciding |= reads(test)
        pending += [(statement, deciding) for statement in reversed(inner)]


def _roots(node: ast.AST) -> set[str]:
    """Returns the variables whose memory an expression may stand for."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Subscript(value) | ast.Attribute(value) | ast.Starred(value):
            return _roots(value)
        case ast.Tuple(items) | ast.List(items) | ast.Dict(_, items):
            return set().union(*map(_roots, items))
        case ast.Call(callee, arguments) if last_name(callee) in _VIEWING:
            return set().union(*map(_roots, [callee, *arguments[:2]]))
    return set()


def _arguments(call: ast.Call) -> set[str]:
    return set().union(*map(_roots, passed_to(call)))


def _written_by_keywords(call: ast.Call, receiver: set[str]) -> set[str]:
    outs = (_roots(k.value) for k in call.keywords if k.arg in ("out", "output"))
    is_in_place = any(keyword.arg == "inplace" for keyword in call.keywords)
    return set().union(*outs, receiver if is_in_place else ())


def _only_reads(path: str, name: str) -> bool:
    return (path or name).startswith(_LOOKING) or name.startswith(("save", "assert"))


class EffectReader:
    """Reads statements in the order in which they ran, and learns their imports and functions."""

    def __init__(self) -> None:
        self.imports = dict(_USUAL)
        self._functions: dict[str, ast.AST] = {}  # methods go by a dot and their name
        self._calls: dict[ast.AST, StatementEffects] = {}

    def read(self, node: ast.AST, *, is_shown: bool = False) -> StatementEffects:
        """Returns a statement's effects. `is_shown` says that its value is displayed."""
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            self._functions[node.name] = node
            if isinstance(node, ast.ClassDef):
                self._functions |= {f".{m.name}": m for m in node.body if isinstance(m, FUNCTIONS)}
            self._calls.clear()
            return StatementEffects(binds={node.name})
        found = self._effects(node, is_shown=is_shown)
        for name in found.binds - _USUAL.keys():
            self.imports.pop(name, None)
            self._functions.pop(name, None)
        match node:
            case ast.Assign([ast.Name(name)], ast.Lambda() as function):
                self._functions[name] = function
            case ast.Assign([ast.Name(name)], ast.IfExp(body=value) | value) if self._path(value):
                self.imports[name] = self._path(value)
        self._note_imports(node)
        return found

    def _note_imports(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                path = alias.name if alias.asname else alias.name.partition(".")[0]
                self.imports[alias.asname or path] = module + path

    def _path(self, node: ast.AST) -> str:
        """Returns the full name of something imported, such as `numpy.random.rand`, or ""."""
        if isinstance(node, ast.Attribute):
            return (path := self._path(node.value)) and f"{path}.{node.attr}"
        return self.imports.get(getattr(node, "id", ""), "")

    def _effects(self, node: ast.AST, *, is_shown: bool = False) -> StatementEffects:
        found = StatementEffects(set(reads(node)) - self.imports.keys())
        value = getattr(node, "value", None)
        loops = (part for part in ast.walk(node) if isinstance(part, ast.comprehension))
        private = {name for loop in loops for name in ast.walk(loop.target)}
        for part in ast.walk(node):
            is_written = not isinstance(getattr(part, "ctx", ast.Load()), ast.Load)
            if isinstance(part, ast.Name) and is_written and part not in private:
                (found.deletes if isinstance(part.ctx, ast.Del) else found.binds).add(part.id)
            elif isinstance(part, ast.Subscript | ast.Attribute) and is_written:
                found.changes |= _roots(part)
            elif isinstance(part, ast.Attribute) and part.attr.endswith(_METERS):
                found.varies = max(found.varies, Varies.TIMING)
            elif isinstance(part, ast.Call):
                is_dropped = isinstance(node, ast.Expr) and part is value and not is_shown
                self._note_call(part, found, is_dropped=is_dropped)
        if isinstance(node, ast.AugAssign):
            found.changes, found.binds = found.changes | found.binds, set()
        elif value and found.binds:
            found.views = _roots(value) - self.imports.keys()
            found.is_unset = last_name(getattr(value, "func", value)) in ("empty", "empty_like")
        found.changes -= self.imports.keys()
        return found

    def _note_call(self, call: ast.Call, found: StatementEffects, *, is_dropped: bool) -> None:
        """Adds a call's effects to `found`. `is_dropped` says that nothing uses its result."""
        path, name = self._path(call.func), last_name(call.func)
        is_method = isinstance(call.func, ast.Attribute) and not path
        receiver = _roots(call.func) if is_method else set()
        function = None if path else self._functions.get(f".{name}" if is_method else name)
        found.changes |= _written_by_keywords(call, receiver)
        if function:
            found.add_call(self._of_a_call(function), _arguments(call) | receiver)
        elif name == "print":
            found.prints.add(Varies.NOT)
        elif name in _WRITING and call.args:
            found.changes |= _roots(call.args[0]) | receiver
        elif is_method:
            if name in _CHANGING or is_dropped:
                found.changes |= receiver
        elif is_dropped and not _only_reads(path, name):
            found.changes |= _arguments(call)
        _note_chance(call, path, found)

    def _of_a_call(self, function: ast.AST) -> StatementEffects:
        """Returns the effects that a function's body has outside the function."""
        if function in self._calls:
            return self._calls[function]
        whole = self._calls[function] = StatementEffects()  # a recursive call finds it half made
        if isinstance(function, ast.ClassDef):
            methods = (m for m in function.body if getattr(m, "name", "") == "__init__")
            function = next(methods, function)
        own = local_names(function)
        body: Any = getattr(function, "body", [])
        given = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        timed = set[str]()
        for node, deciding in simple_parts(body if type(body) is list else [ast.Return(body)]):
            self._note_imports(node)
            found = self._effects(node)
            if found.views & given:
                given |= found.binds
            whole.reads |= (found.reads | deciding) - own - whole.binds
            whole.binds |= found.binds - own
            whole.changes |= found.changes - own
            whole.changes_arguments |= bool(found.changes & given)
            whole.is_opaque |= found.is_opaque and bool(found.binds or type(node) is ast.Return)
            if found.varies is Varies.TIMING or (found.reads | deciding) & timed:
                timed |= found.binds | found.changes
                found.prints = {Varies.TIMING} if found.prints else set()
                is_kept = isinstance(node, ast.Return) or found.is_seeding or found.changes - own
                found.varies = Varies.CLOCK if is_kept else Varies.NOT
            whole.prints |= found.prints
            whole.varies = max(whole.varies, found.varies)
        return whole


def _generator_of(call: ast.Call, path: str) -> str:
    """Returns the name of the global generator that a call draws from or seeds, or ""."""
    library = path.partition(".")[0]
    if library == "jax" or any(keyword.arg in _SEEDS for keyword in call.keywords):
        return ""
    if "random" in path.split(".")[:2] or path.startswith(_TORCH_DRAWS):
        return f"{library}.random"
    return "numpy.random" if last_name(call.func) in ("rvs", "sample") else ""


def _note_chance(call: ast.Call, path: str, found: StatementEffects) -> None:
    """Adds to `found` what a call takes from a random generator, a clock or a file."""
    name, generator = last_name(call.func), _generator_of(call, path)
    if path and path.partition(".")[0] not in _REPEATABLE:
        found.is_opaque |= not any(keyword.arg in _SEEDS for keyword in call.keywords)
    if name.startswith(_SAVING) and name != "savefig":
        found.changes.add(_FILES)
    elif name.startswith(_LOADING):
        found.reads.add(_FILES)
    if path.startswith(_CLOCKS) and name != "sleep":
        found.varies = max(found.varies, Varies.TIMING)
    elif path.startswith(_ENTROPY):
        found.varies = Varies.UNSEEDED
    elif generator and name in _SEEDING:
        if all(getattr(value, "value", value) is None for value in passed_to(call)):
            found.varies = Varies.UNSEEDED
        if name.endswith("seed"):
            found.binds.add(generator)
        found.is_seeding = True
    elif generator:
        found.reads.add(generator)
        found.changes.add(generator)
