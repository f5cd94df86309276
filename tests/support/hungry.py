"""Library calls that need far more than their results, each with a cure that was written by hand.

`n` is a number of items: 2**26 gives the sizes at which they are measured on a GPU.
"""

from typing import Any, NamedTuple

import memexplorer as mx

from .cells import Notebook

START = """import math, numpy as np, LIBRARY as xp
rng = np.random.default_rng(3)
def R(*shape): return xp.asarray(rng.random(shape))
def pieces(a, size): return [a[i : i + size] for i in range(0, len(a), size)]"""


class Call(NamedTuple):
    inputs: str
    code: str
    cured: str
    choice: bool = False  # the cure changes the numbers
    on_numpy: bool = True  # NumPy is hungry in the same way


CALLS = {
    "mask": Call(
        "x = R(n); keep = x < 0.1",
        "result = x[keep]",
        "k = n // 16\n"
        "result = xp.concatenate([a[b] for a, b in zip(pieces(x, k), pieces(keep, k))])",
        on_numpy=False,
    ),
    "distances": Call(
        "p = R(math.isqrt(n // 48), 64)",
        "result = xp.linalg.norm(p[:, None] - p[None], axis=-1)",
        "result = xp.empty((len(p), len(p)))\nfor i in range(0, len(p), 16):\n"
        "    result[i : i + 16] = xp.linalg.norm(p[i : i + 16, None] - p[None], axis=-1)",
    ),
    "membership": Call(
        "ids, wanted = xp.arange(n // 512), xp.arange(0, 30_000, 2)",
        "result = (ids[:, None] == wanted).any(axis=1)",
        "result = wanted[xp.minimum(xp.searchsorted(wanted, ids), len(wanted) - 1)] == ids",
    ),
    "sparse chain": Call(
        "import SPARSE as sparse\nm = math.isqrt(8 * n)\n"
        "where = tuple(xp.asarray(rng.integers(0, m, (2, 50 * m))))\n"
        "S, v = sparse.csr_matrix((R(50 * m), where), shape=(m, m)), R(m)",
        "result = S @ S @ v",
        "result = S @ (S @ v)",
    ),
    "uniform": Call(
        "xp.random.seed(1)",
        "result = xp.random.uniform(size=2 * n).astype('f4')",
        "result = xp.empty(2 * n, 'f4')",
        choice=True,
    ),
    "small integers": Call(
        "xp.random.seed(1)",
        "result = xp.random.randint(0, 100, 2 * n)",
        "result = xp.empty(2 * n, 'i1')",
        choice=True,
    ),
    "converted counts": Call(
        "rate = R(n) * 50; xp.random.seed(1)",
        "result = xp.random.poisson(rate).astype('f4')",
        "result = xp.empty(n, 'f4')",
        on_numpy=False,
    ),
    "batched eigenvalues": Call(
        "A = R(max(n // 20_000, 3000), 24, 24); A = A + A.swapaxes(1, 2)",
        "result = xp.linalg.eigh(A)[0]",
        "result = xp.concatenate([xp.linalg.eigh(part)[0] for part in pieces(A, 250)])",
    ),
    "half spectrum": Call(
        "x = R(512, n // 2048); half = n // 4096",
        "result = (abs(xp.fft.fft(x)[:, :half]) ** 2).mean(axis=0)",
        "result = sum((abs(xp.fft.rfft(a)[:, :half]) ** 2).sum(0) for a in pieces(x, 32)) / 512",
    ),
    "median of columns": Call(
        "X = R(n // 1024, 512)",
        "result = xp.nanmedian(X, axis=0)",
        "result = xp.concatenate([xp.nanmedian(a.T, axis=0) for a in pieces(X.T, 32)])",
        on_numpy=False,
    ),
    "percentile of columns": Call(
        "X = R(n // 512, 512)",
        "result = xp.percentile(X, 90, axis=0)",
        "result = xp.concatenate([xp.percentile(a.T, 90, axis=0) for a in pieces(X.T, 32)])",
    ),
    "largest of rows": Call(
        "X = R(n // 1024, 1024)",
        "result = xp.argsort(X, axis=1)[:, -5:]",
        "result = xp.concatenate([xp.argsort(a)[:, -5:].copy() for a in pieces(X, len(X) // 16)])",
    ),
    "largest of all": Call(
        "x = R(n)",
        "result = xp.sort(x)[-10:]",
        "ends = [xp.sort(a)[-10:].copy() for a in pieces(x, n // 16)]\n"
        "result = xp.sort(xp.concatenate(ends))[-10:]",
    ),
    "distinct values": Call(
        "labels = xp.asarray(rng.integers(0, 1000, n))",
        "result = xp.unique(labels)",
        "result = xp.unique(xp.concatenate([xp.unique(a) for a in pieces(labels, n // 16)]))",
    ),
    "svd": Call(
        "A = R(math.isqrt(2 * n), 50)",
        "result = abs(xp.linalg.svd(A)[0][:, :8])",
        "result = abs(xp.linalg.svd(A, full_matrices=False)[0][:, :8])",
    ),
    "qr": Call(
        "A = R(math.isqrt(2 * n), 50)",
        "result = abs(xp.linalg.qr(A, mode='complete')[0][:, :50])",
        "result = abs(xp.linalg.qr(A)[0])",
    ),
    "stack": Call(
        "v = R(n // 32)",
        "result = xp.vstack([v + k for k in range(32)])",
        "result = xp.empty((32, len(v)))\nfor k in range(32):\n    result[k] = v + k",
    ),
    "frames": Call(
        "u = R(n // 32)",
        "frames = []\nfor _ in range(32):\n    u = u * 0.9 + 1\n    frames.append(u)\n"
        "result = xp.stack(frames)",
        "result = xp.empty((32, len(u)))\nfor k in range(32):\n    result[k] = u = u * 0.9 + 1",
    ),
    "growing": Call(
        "v = R(n // 32)",
        "result = xp.empty(0)\nfor k in range(32):\n    result = xp.concatenate([result, v * k])",
        "result = xp.empty((32, len(v)))\nfor k in range(32):\n    result[k] = v * k",
    ),
    "rescale": Call(
        "image = (R(n // 4096, 4096) * 180).astype('u1')",
        "result = ((image - image.min()) / 180.0 * 255).astype('u1')",
        "result = xp.empty_like(image)",
    ),
    "einsum": Call(
        "m = round(n**0.25); A, B, v = R(m, m), R(m, m), R(m, m)",
        "result = xp.einsum('jk,ij,kl->il', v, A, B)",
        "result = A @ v @ B",
        on_numpy=False,
    ),
    "matmul with a dtype": Call(
        "many, one = R(n // 1024, 1, 32), R(32, 32).astype('f4')",
        "result = xp.matmul(many, one, dtype='f8')",
        "result = many @ one.astype('f8')",
        on_numpy=False,
    ),
    "reshaped draw": Call(
        "xp.random.seed(1)",
        "result = xp.random.uniform(size=2 * n).reshape(n // 128, 256).astype('f4')",
        "result = xp.empty(2 * n, 'f4')",
        choice=True,
    ),
    "converted zeros": Call(
        "", "result = xp.ones(2 * n).astype('u1')", "result = xp.ones(2 * n, 'u1')"
    ),
    "diagonal matrix": Call(
        "X = R(math.isqrt(n), 8); w = R(len(X))",
        "result = X.T @ xp.diag(w) @ X",
        "result = (X.T * w) @ X",
    ),
    "sum of a list": Call(
        "v = R(n // 32)",
        "result = xp.array([xp.cos(k * v) for k in range(32)])\nresult = result.sum(axis=0)",
        "result = sum(xp.cos(k * v) for k in range(32))",
    ),
    "filter of frames": Call(
        "import NDIMAGE as ndimage\nmovie = R(n // 2**16, 256, 256)",
        "result = ndimage.gaussian_filter(movie, (0, 2, 2)).max(axis=(1, 2))",
        "result = xp.concatenate(\n    [ndimage.gaussian_filter(a, (0, 2, 2)).max(axis=(1, 2))"
        " for a in pieces(movie, len(movie) // 16)]\n)",
    ),
}


def setup(call, library, n):
    scipy = "cupyx.scipy" if library == "cupy" else "scipy"
    code = f"{START}\nn = {n}\n{call.inputs}".replace("LIBRARY", library)
    return code.replace("SPARSE", f"{scipy}.sparse").replace("NDIMAGE", f"{scipy}.ndimage")


class Clicked(NamedTuple):
    before: int
    after: int
    by_hand: int
    plan: Any
    old: Any  # the results
    new: Any
    cells: tuple[str, str]  # as written, and as edited


def click(shell, call, library, n):
    """Takes the plan, with its first choice if the call needs one, and runs the edited cell."""

    def run(cell):
        mx.release("fft")
        notebook = Notebook(shell, [setup(call, library, n), cell], 1)
        usage = notebook.report.gpu if library == "cupy" else notebook.report.host
        return notebook, usage.peak_bytes, shell.names["result"]

    by_hand = run(call.cured)[1]
    notebook, before, old = run(call.code)
    plan = notebook.report.plan()
    if call.choice and plan.peak_after > 1.25 * by_hand:
        plan = plan.taking(*plan.choices[:1])
    edited = notebook.edited(plan.edits)[1].partition("\n")[2]
    _, after, new = run(edited)
    return Clicked(before, after, by_hand, plan, old, new, (call.code, edited))
