"""Every row of the table against the real library: results, aliasing, axes, `out=` and fusion."""

import inspect
import itertools
import pkgutil
import warnings

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.special
from support import HAS_GPU
from support.cells import Notebook

from memexplorer.rewrite.graph import Access, Array, NotUnderstoodError, Unknown
from memexplorer.rewrite.interpret.deeds import LibraryCall
from memexplorer.rewrite.ops import maps
from memexplorer.rewrite.ops.pure import FRESH, loaded
from memexplorer.rewrite.ops.table import ROWS, by_name, row_of
from memexplorer.rewrite.plan.recent import scope_of

SETUP = """import numpy as np, {library} as xp
from {scipy} import fft, linalg, ndimage, signal, special
rng = np.random.default_rng(0)
def make(*shape, dtype='{dtype}'): return xp.asarray((rng.random(shape) * 2 + 1).astype(dtype))
a, b, row, m, v = make(6, 8, 10), make(6, 8, 10), make(1, 10), make(10, 4), make(10)
square = make(6, 4, 4, dtype='f8'); square = square @ square.transpose(0, 2, 1) + xp.eye(4)
plain = (xp.eye(4) * 3).astype('{dtype}')
i, ones, turned = xp.zeros((6, 8, 3), int), xp.ones((3, 3, 3)), make(10, 8).T
generator, target, big = xp.random.default_rng(0), make(3, 10), xp.empty(2**20)
series, edges, taps = make(6, 40), xp.linspace(1, 3, 5), xp.asarray([1, 0.2])
sections = xp.asarray([[0.2, 0.4, 0.2, 1, -0.4, 0.2]])
"""
# The arguments to try for each row, by its rule; or by its name, where that has an entry.
ARGUMENTS = {
    "elementwise": ["a"],
    "clip": ["a, 1, 2", "a, row, None", "a, max=2"],
    "special": ["a, row", "a, 2", "0.5, a"],
    "nan_to_num": ["a", "a, nan=1, posinf=2"],
    "take": ["a, i[0, 0], 1", "a, i[0, 0], axis=-1"],
    "smoothed": ["a, 5, 2", "a, 3, 1, deriv=1, axis=1"],
    "ndimage.gaussian_filter1d": ["a, 1", "a, 1, axis=0, order=1"],
    "same_type": ["a"],
    "convert": ["a", "a, 'f4'", "turned"],
    "part": ["a"],
    "reduce": ["a", "a, 1", "a, axis=-1, keepdims=True"],
    "norm": ["a", "a, axis=1", "a, axis=0, keepdims=True"],
    "quantile": ["a, 0.5, axis=1", "a, 0.5, axis=0, method='lower'"],
    "sort": ["a", "a, axis=0"],
    "partition": ["a, 2", "a, 2, axis=1"],
    "scan": ["a, 1", "v"],
    "softmax": ["a, axis=1"],
    "diff": ["a", "a, 2, axis=0", "a, axis=1, prepend=0", "a, prepend=0.5, append=1"],
    "gradient": ["a, axis=1", "v, 0.5", "a", "a, axis=(1, 2)"],
    "trapezoid": ["a", "a, v", "a, dx=0.5, axis=0"],
    "cross": ["a[..., :3], row[:, :3]"],
    "average": ["a", "a, 1", "a, 2, v", "a, axis=0, weights=b, keepdims=True"],
    "histogram": ["a, edges", "a, 4, (1, 3)", "a, range=(1, 3), weights=b", "a"],
    "allclose": ["a, b", "a, row, atol=9"],
    "select": ["[a > 2, b > 2], [a, row]", "[a > 2], [b], 0.5"],
    "polyval": ["v, a"],
    "accumulate": ["a", "a, axis=2"],
    "hilbert": ["a", "a, axis=0"],
    "detrend": ["a", "a, 0, type='constant'"],
    "unwrap": ["a", "a, axis=0"],
    "windows": ["a, 3, axis=1", "v, 4", "a, (2, 3), (1, 2)"],
    **dict.fromkeys(["lfilter", "filtfilt"], ("taps[::-1], taps, series",)),
    **dict.fromkeys(["sosfilt", "sosfiltfilt"], ("sections, series", "sections, series.T, 0")),
    "flipud": ["a"],
    "fliplr": ["a"],
    "roll": ["a, 2, 1", "a, 1"],
    "shift": ["a", "a, axes=1"],
    "fft": ["a", "a, 6, axis=1"],
    "fftn": ["a", "a, axes=(0, 1)", "a, (12, 6), (0, 2)"],
    "filtered": ["a, 3"],
    "take_along": ["a, i, 2"],
    "triangle": ["a", "m, 1"],
    "matrices": ["square", "plain"],
    "factors": ["square", "plain"],
    "svd": ["a", "a, False", "m, compute_uv=False"],
    "qr": ["m", "m, 'complete'", "m, mode='r'"],
    "covariance": ["m", "m, v, rowvar=False"],
    "unique": ["a"],
    "positions": ["a", "v"],
    "permutation": ["9", "m"],
    "indices": ["(3, 4)", "m.shape, 'f4'"],
    "dstack": ["[a, b]", "(m, m)", "[a, b[..., 0]]"],
    "split": ["a, 2", "a, [1, 4]"],
    "array_split": ["a, 4", "a, 3, axis=2"],
    "rot90": ["a", "m, 2", "a, -1", "m, 0"],
    "at_least": ["v", "a"],
    "inner": ["a, v", "v, v", "a, turned"],
    "vdot": ["a, b", "turned, turned"],
    "kron": ["m, row", "v, v"],
    "array_equal": ["a, b"],
    "diag_indices": ["4"],
    "diag_indices_from": ["plain"],
    "append": ["v, v", "a, b, axis=1"],
    "matmul": ["a, m", "a, v", "v, m", "a, m, dtype='c16'"],
    "dot": ["a, m", "a, v", "v, m"],
    "outer": ["v, v"],
    "tensordot": ["a, m, 1", "a, b, axes=((0, 2), (0, 2))"],
    "einsum": [
        "'ijk,kl->lij', a, m",
        "'ijk,ijk->j', a, b",
        "'ij,jk', turned, m",
        "'...j,...j->...', a, row",
        "'i...k,kl->...li', a, m",
    ],
    "diagonal": ["m", "a", "turned"],
    "diag": ["m", "v"],
    "filled": ["(3, 4)", "a.shape, 'f4'"],
    "full": ["(3, 4), 1.5", "5, 2"],
    "like": ["a", "a, dtype='i4'"],
    "full_like": ["a, 2"],
    "arange": ["7", "1, 2, 0.25"],
    "linspace": ["0, 1, 7"],
    "eye": ["4"],
    "frequencies": ["9"],
    "window": ["9"],
    "pairwise": ["v, m"],
    "fill_diagonal": ["target, 2"],
    "random": ["(3, 4)"],
    "choice": ["9, 4", "v, (2, 3)", "v, 4, False", "4, 9, p=xp.full(4, 0.25)"],
    "triangle_indices": ["5", "5, 1", "4, -2, 7", "6, 2, 3"],
    "transpose": ["a", "a, (1, 0, 2)"],
    "swapaxes": ["a, 0, 2"],
    "expand_dims": ["a, 1"],
    "squeeze": ["row", "row, 0"],
    "flip": ["a", "a, 1"],
    "reshape": ["a", "turned"],
    "broadcast_to": ["row, a.shape"],
    "broadcast_arrays": ["a, row"],
    "meshgrid": ["v, m[0]", "v, m[0], indexing='ij'", "v", "v, v, m[0]"],
    "tile": ["a, (1, 2, 1)", "v, (3, 1)"],
    "repeat": ["a, 2, axis=1"],
    "join": ["[a, b]", "[v, v]"],
    "pad": ["a, ((0, 0), (1, 2), (0, 0))"],
    "where": ["a > 2, a, row", "a > 2, 0.5, b"],
    "isclose": ["a, row", "a, b, 0.1, atol=0.2"],
    **dict.fromkeys(["copy", "asnumpy"], ("a", "turned")),
    "isin": ["a, v"],
    "searchsorted": ["xp.sort(v), a"],
    "digitize": ["a, xp.sort(v)", "a, xp.sort(v), right=True"],
    "interp": ["a, xp.sort(v), v", "a, xp.sort(v), v, left=0, right=9"],
    "linalg.solve": ["square, square", "plain, plain"],
    "ndimage.gaussian_filter": ["a, 1", "a, (0, 1, 1)"],
    **dict.fromkeys(["ndimage.laplace", "ndimage.sobel", "ndimage.prewitt"], ("a",)),
    **dict.fromkeys(["ndimage.convolve", "ndimage.correlate"], ("a, ones",)),
    **dict.fromkeys(["ndimage.convolve1d", "ndimage.correlate1d"], ("a, v[:3], axis=1",)),
    **dict.fromkeys(["random.rand", "random.randn"], ("3, 4",)),
    **dict.fromkeys(["normal", "uniform", "randint", "integers"], ("0, 5, (3, 4)",)),
    "standard_exponential": ["(3, 4)"],
    **dict.fromkeys(
        ["exponential", "chisquare", "standard_gamma", "poisson", "geometric"],
        ("0.5, (3, 4)", "1 / a"),
    ),
    **dict.fromkeys(
        ["gamma", "lognormal", "laplace", "binomial"], ("2, 0.5, size=(3, 4)", "2, 1 / a")
    ),
    # CuPy's generator reads these as doubles whatever their dtype, which ends the CUDA context.
    "beta": ["2, 0.5, size=(3, 4)", "2, square"],
}
CALLS = {
    "astype": ["a.astype('f4')", "a.astype(a.dtype, copy=False)"],
    "flatten": ["a.flatten()"],
    "reshape": ["a.reshape(len(a), -1)", "xp.reshape(a, (4, 120))", "turned.reshape(-1)"],
    ".conj": ["a.conj()"],
    "get": ["a.get()"],
    "copyto": ["xp.copyto(target, row)"],
    "mgrid": ["xp.mgrid[:3, 1:5]", "xp.mgrid[0:1:4j, 0:1:5j]"],
    "c_": ["xp.c_[v, m]", "xp.c_[v, v]"],
    "r_": ["xp.r_[a, b]", "xp.r_[0.5, v, 1]"],
    "ogrid": ["xp.ogrid[:3, 1:5]"],
}
INDEXES = [
    "a[1:-1, 2]", "a[..., None, ::2]", "a[::-1]", "a[a[:, 0, 0] > 0]", "a[i[:, 0, 0]]",
    "a[:, i[0]]", "a[range(6), i[:, 0, 0]]", "a[:, [0, 2]]", "a[[1, 0, 1], :, [2, 3, 4]]",
    "xp.where(a)", "xp.float32(a)",
]  # fmt: skip
PARTS = 6 if HAS_GPU else 1  # there, each row compiles a kernel or two
# One library lacks these, or the table leaves them to the record there.
ONLY = {"get": "cupy", "asnumpy": "cupy"}
ONLY |= dict.fromkeys(["nanquantile", "nanpercentile"], "numpy")
ONLY |= dict.fromkeys(["maximum.accumulate", "minimum.accumulate"], "numpy")
ONLY |= {"random.Generator.permutation": "numpy"}
ONLY |= {f"random.Generator.{n}": "numpy" for n in ("choice", "normal", "lognormal", "laplace")}


def calls(name):
    rule, last = ROWS[name].rule, name.rpartition(".")[2]
    if name in CALLS:
        return CALLS[name]
    if rule is maps.ufunc:
        is_binary = getattr(getattr(np, name, None), "nin", 1) == 2
        given = ["a, row", "a, 2", "0.5, a"] if is_binary else ["a"]
    else:
        given = (
            ARGUMENTS.get(name)
            or ARGUMENTS.get(last * (last != "outer"))
            or ARGUMENTS[rule.__name__]
        )
    function = name.replace("random.Generator", "generator")
    function = (
        function if name.startswith(("ndimage", "special", "signal", "random.G")) else f"xp.{name}"
    )
    functions = [function, name] if name.startswith(("fft.", "linalg.")) else [function]  # SciPy's
    return [f"{each}({arguments})" for each in functions for arguments in given]


def host(x):
    return np.asarray(x.get() if hasattr(x, "get") else x)


def results_of(value):
    return list(value) if isinstance(value, tuple | list) else [] if value is None else [value]


def check_result(model, real, names, xp):
    assert (model.shape, model.dtype) == (
        np.shape(real),
        np.result_type(getattr(real, "dtype", real)),
    )
    held = [x for x in names.values() if isinstance(x, xp.ndarray)]
    if model.ndim and isinstance(real, xp.ndarray):
        assert (model.buffer.born < 0) == any(xp.may_share_memory(real, x) for x in held)


def halved(x, axes, label, side):
    if label not in axes:
        return x
    middle = x.shape[axes.index(label)] // 2
    return x[(slice(None),) * axes.index(label) + (slice(middle, None) if side else slice(middle),)]


def check_axes(node, code, names, whole):
    """Half of each input along a label gives that half of each result, or part of a reduction."""
    spelt = [x.node and getattr(x.node.tree, "id", None) for x in node.inputs]
    if None in spelt or len(set(spelt)) < len(spelt) or node.writes or "picked" in str(node.axes):
        return
    given, made = dict(zip(spelt, node.axes, strict=False)), node.axes[len(spelt) :]
    given |= {"a": made[0]} if "a.shape" in code else {}
    labels = {
        label
        for name, axes in given.items()
        for label, length in zip(axes, names[name].shape, strict=True)
        if label is not None and length > 1 and (label in made[0] or node.combine)
    }
    for label in labels - {own for number, own in node.extents if number.length is None}:
        halves = (
            {name: halved(names[name], axes, label, side) for name, axes in given.items()}
            for side in (0, 1)
        )
        parts = (map(host, results_of(eval(code, names | half))) for half in halves)
        for axes, real, *both in zip(made, whole, *parts, strict=True):
            if label in axes:
                joined = np.concatenate(both, axes.index(label))
            elif node.combine == "histogram":
                joined = sum(both) if real is whole[0] else both[0]
            elif node.combine in ("std", "var"):  # it takes the halves' means too
                continue
            else:
                joined = getattr(np.linalg if "norm" in code else np, node.combine)(both, axis=0)
            if "empty" not in code and "ndarray" not in code:
                wanted = host(real)
                room = 1e-2 if wanted.dtype == "f2" else 1e-3
                joined = np.asarray(joined).astype(wanted.dtype)  # small integers wrap around
                np.testing.assert_allclose(joined * 1.0, wanted * 1.0, rtol=room, atol=room)


def check_flags(name, code, names, real, xp):
    row = ROWS[name]
    if row.takes_out:
        out = xp.empty_like(real)
        assert eval(f"{code[:-1]}, out=out)", names | {"out": out}) is out
        np.testing.assert_array_equal(host(out), host(real))
    is_simple = (
        row.fuses and real.dtype.kind in "fb" and "keepdims" not in code and "None" not in code
    )
    is_simple &= not (name in ("astype", "any", "all") and names["a"].dtype.kind == "c")
    is_simple &= names["a"].itemsize >= 4
    if xp is not np and is_simple and "norm" not in name and "copy=" not in code:
        exec(f"def kernel(a, b, row): return {code}", scope := dict(names))
        made = xp.fuse(scope["kernel"])(names["a"], names["b"], names["row"])
        assert made.dtype == real.dtype
        np.testing.assert_allclose(host(made) * 1.0, host(real) * 1.0, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4", "c8", "i1", "u2", "f2", "?"])
@pytest.mark.parametrize("part", range(PARTS))
def test_each_row_says_what_the_library_does(shell, xp, dtype, part):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing")
    if xp is not np and dtype in ("u2", "f2", "?"):
        pytest.skip("each dtype compiles hundreds of kernels")
    rows = [name for name in ROWS if ONLY.get(name, xp.__name__) == xp.__name__][part::PARTS]
    scipy_name = scipy.__name__ if xp is np else "cupyx.scipy"
    setup = SETUP.format(library=xp.__name__, scipy=scipy_name, dtype=dtype)
    exec(setup, names := {})
    cases, real = [], []
    warnings.simplefilter("ignore")
    for name, code in [
        *((n, c) for n in rows for c in calls(n)),
        *(("", c) for c in INDEXES[part::PARTS]),
    ]:
        try:
            real.append(results_of(eval(code, names)))
            cases.append((name, code))
        except Exception:  # the library does not take it, at least for this dtype
            continue
    cell = "\n".join(f"r = {code}" for _, code in cases)
    report = Notebook(shell, [setup, f"{cell}\nbig = big + 1"], 1).report
    turns = scope_of(report._record, report._span).profile().graph.visits
    failures, understood = [], set()
    for (name, code), whole, turn in zip(cases, real, turns, strict=False):
        node = turn.nodes[turn.statement.value]
        if node.op == "opaque":
            continue
        understood.add(name)
        try:
            models = [x for x in results_of(turn.after["r"]) if type(x) is Array]
            for model, x in zip(models, whole, strict=True):
                if not row_of(node.op).picks_by_value or name == "select":  # or the record tells
                    check_result(model, x, names, xp)
            check_axes(node, code, names, whole)
            if name and whole:
                check_flags(name, code, names, whole[0], xp)
        except Exception as error:
            failures.append(f"{code}: {error!r:.200}")
    assert not failures, "\n".join(failures)
    missing = set(rows) - understood
    assert missing == {
        n
        for n in missing
        if dtype != "f8" or "bitwise" in n or "shift" in n or n in ("invert", "gcd", "lcm")
    }
    assert len(understood) > len(rows) * 0.5


def test_only_rows_that_say_so_give_views():
    rows = [name for name, row in ROWS.items() if not row.may_alias and ONLY.get(name) != "cupy"]
    exec(SETUP.format(library="numpy", scipy="scipy", dtype="i4"), names := {})
    held = [x for x in names.values() if isinstance(x, np.ndarray)]
    codes = [code for name in rows for code in calls(name) if "copy=" not in code]
    codes.remove("xp.histogram(a, edges)")  # its rule says itself that the edges come back
    warnings.simplefilter("ignore")
    codes = [code for code in codes if not code.startswith(("fft.", "linalg."))]
    for code in (code for code in codes if "shift(0.5" not in code and "0.5, a" not in code):
        for result, x in itertools.product(results_of(eval(code, names)), held):
            assert not np.may_share_memory(result, x), code
    assert len(codes) > 200


# Besides a matrix alone, these are the arguments to try for the calls that are listed as fresh.
FRESH_ARGUMENTS = [
    *("m, m", "v, v", "v, v[:1]", "v, v, v", "v, v, 1", "m, 0", "m, 1", "m, 10", "[m]", "m, []"),
    *("v", "i[0, 0]", "i[0, :, 0], [v[:8]]", "v > 0, v", "m, i[0, 0]", "plain", "plain, plain"),
    *("m, plain[:2, :2]", "m, plain[:2]", "m, m[:1, :1], mode='valid'", "m, 0, order=0"),
]
GIVEN = {"given": lambda *args, **named: (args, named)}


def as_known(x):
    return Unknown() if hasattr(x, "shape") else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("home", ["numpy", "scipy"])
def test_a_fresh_call_leaves_its_operands_alone_and_gives_no_view_of_them(home):
    exec(SETUP.format(library="numpy", scipy="scipy", dtype="f8"), names := dict(GIVEN))
    held = [(names[name], names[name].copy()) for name in ("m", "v", "i", "plain")]
    functions = {name: loaded(f"{home}.{name}") for name in sorted(FRESH)}
    worked = {name for name in FRESH if not functions[name]}
    for name, arguments in itertools.product(FRESH - worked, ["m", *FRESH_ARGUMENTS]):
        args, named = eval(f"given({arguments})", names)
        call = LibraryCall(f"{home}.{name}", None, list(map(as_known, args)), named)
        if call.may_write_an_argument:
            continue
        try:
            results = results_of(functions[name](*args, **named))
        except Exception:  # these arguments do not suit it
            continue
        worked.add(name)
        for x, before in held:
            assert np.array_equal(x, before), (name, arguments)
            assert not any(np.may_share_memory(x, y) for y in results), (name, arguments)
    assert worked == FRESH
    assert sum(map(bool, functions.values())) > 20


def parameters_of(name, library):
    """The positional parameters of each function that a row stands for, as the library has them."""
    homes = {"numpy": ["numpy", "scipy"], "cupy": ["cupy", "cupyx.scipy"]}[library]
    for path in (f"{home}.{name}" for home in (*homes, f"{library}.ndarray")):
        try:
            given = inspect.signature(pkgutil.resolve_name(path)).parameters.values()
        except (AttributeError, ImportError, TypeError, ValueError):
            continue
        given = [p for p in given if p.kind < p.VAR_POSITIONAL]
        if path != "scipy.linalg.qr":  # the row is for NumPy's alone
            yield path, [p for p in given if "Generator" not in name or p.name != "self"]


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_a_row_takes_no_optional_argument_for_another(library):
    pytest.importorskip(library)
    wrong, count = [], 0
    for name in ROWS:
        for path, real in parameters_of(name, library):
            for place, parameter in enumerate(real):
                try:
                    *_, ours = by_name(name, range(place + 1), {})
                except NotUnderstoodError:
                    break
                count += 1
                is_same = parameter.name.lower() in (ours, ours.removeprefix("a_"))
                if parameter.default is not parameter.empty and not is_same:
                    wrong.append((path, parameter.name, ours))
    assert not wrong, "\n".join(map(str, wrong))
    assert count > 300


@pytest.mark.parametrize(
    "call",
    [
        "ndimage.laplace(a, b)",
        "ndimage.sobel(a, 0, b)",
        "ndimage.uniform_filter(a, 3, b)",
        "ndimage.uniform_filter1d(a, 3, 0, b)",
        "ndimage.gaussian_filter(a, 1, output=b)",
        "ndimage.convolve(a, ones, b)",
        "special.erf(a, b)",
        "special.xlogy(a, a, b)",
        "generator.random(a.shape, 'f8', b)",
        "generator.standard_normal(a.shape, out=b)",
        "xp.round(a, 1, b)",
        "xp.clip(a, 1, 2, b)",
        "xp.cumsum(a, 0, None, b)",
        "xp.add(a, 1, b)",
        "xp.dot(a, xp.eye(10), b)",
        "xp.nan_to_num(b, False)",
        "a.sum(0, None, b[0])",
    ],
)
@pytest.mark.host
def test_a_call_that_fills_an_argument_is_known_to_write_it(shell, call):
    setup = SETUP.format(library="numpy", scipy="scipy", dtype="f8")
    report = Notebook(shell, [setup, f"r = {call}\nbig = big + 1"], 1).report
    turn = scope_of(report._record, report._span).profile().graph.visits[0]
    node, filled = turn.nodes[turn.statement.value], turn.before["b"].buffer
    if node.op == "opaque":
        assert Access.WRITES in node.access
        assert filled in [x.buffer for x in node.inputs]
    else:
        assert node.writes.buffer is filled
