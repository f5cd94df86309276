"""PyTorch beside CuPy, in a real kernel, against PyTorch's own counters."""

import importlib.util

import pytest
from support import M
from support.kernel import Kernel

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.xdist_group("pytorch"),  # its tests share a kernel
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]
TRAIN = """%%gpumem -o r
a = cp.ones(16 * M, 'u1')
for _ in range(4):
    optimizer.zero_grad()
    loss = model(data).square().mean()
    loss.backward()
    optimizer.step()"""
KINDS = "[f.kind for f in r.findings]"


@pytest.fixture(scope="module")
def k():
    with Kernel() as kernel:
        kernel.run("%load_ext memexplorer\nimport memexplorer as mx, cupy as cp, sys; M = 2**20")
        kernel.run("%%gpumem\ncp.ones(1);")
        assert kernel.get("'torch' not in sys.modules")
        kernel.run("%%gpumem -o r\nimport torch\nfirst = torch.ones(M, device='cuda')")
        assert kernel.get("r.torch.peak_bytes, r.torch.count") == (4 * M, 1)
        kernel.run(
            "from collections import OrderedDict\nnn = torch.nn\n"
            "layers = OrderedDict(fc=nn.Linear(300, 2001), act=nn.Tanh(), "
            "out=nn.Linear(2001, 10))\n"
            "model = nn.Sequential(layers).cuda(); del layers\n"
            "optimizer = torch.optim.Adam(model.parameters())\n"
            "data = torch.ones(20_001, 300, device='cuda')"
        )
        yield kernel


@pytest.mark.parametrize("own_history", [False, True])
def test_the_peak_is_pytorchs_own(k, own_history):
    k.run("torch.cuda.memory._record_memory_history(stacks='python')" * own_history)
    k.run("torch.cuda.reset_peak_memory_stats(); start = torch.cuda.memory_allocated()")
    shown = k.run(TRAIN)
    assert k.get("r.torch.peak_bytes") == k.get("torch.cuda.max_memory_allocated() - start")
    assert k.get("r.torch.net_bytes") == k.get("torch.cuda.memory_allocated() - start")
    assert 5 in k.get("r.lines.query('space == \"torch:0\" and peak_bytes > 0').line.tolist()")
    assert k.get("r.gpu.peak_bytes - r.torch.peak_bytes") == 16 * M * (not own_history)
    assert k.get("torch._C._cuda_isHistoryEnabled()") == own_history
    assert "activations" in k.get(KINDS)
    assert "PyTorch on GPU 0" in shown.text
    k.run("torch.cuda.memory._record_memory_history(None)")


def test_a_large_tensor_leaves_outside_pool_flat(k):
    k.run("%%gpumem -o r\nbig = torch.empty(1024 * M, dtype=torch.uint8, device='cuda')")
    assert k.get("r._span.after[2].outside - r._span.before[2].outside") == 0
    assert "big" in k.run("%gpumem diff").text
    k.run("del big; cp.empty(512 * M, 'u1'); reserved = torch.cuda.memory_reserved()")
    assert k.get("mx.release().returned_bytes") >= 1536 * M
    assert k.get("reserved - torch.cuda.memory_reserved()") >= 1024 * M


def test_names_and_shared_memory(k):
    k.run(TRAIN)
    k.run("theirs = torch.from_dlpack(a); ours = cp.from_dlpack(first); s = mx.snapshot().arrays")
    holders = k.get("s.holders.map(sorted).tolist()")
    assert ["a", "theirs"] in holders
    assert ["first", "ours"] in holders
    paths = [path for some in holders for path in some]
    assert {
        "model.fc.weight",
        "model.fc.weight.grad",
        'optimizer.state[<Parameter>]["exp_avg"]',
    } <= set(paths)
    assert k.get(
        "int(s.query('space == \"torch:0\"').bytes.sum()) == torch.cuda.memory_allocated()"
    )


def test_kept_graphs(k):
    k.run("%%gpumem -o r\nlosses = []\nfor _ in range(4):\n    losses.append(model(data).mean())")
    assert "held_by_graph" in k.get(KINDS)
    k.run("%%gpumem -o r\nlosses = [loss.detach() for loss in losses]")
    assert "held_by_graph" not in k.get(KINDS)


def test_a_limit_and_its_post_mortem(k):
    failed = k.attempt(
        "%%gpumem --limit 2GiB\ntorch.empty(3072 * M, dtype=torch.uint8, device='cuda')"
    )
    assert "on line 2 asked for 3 GiB: by itself more than the limit, 2 GiB" in failed.text
    assert k.get("torch.cuda.get_per_process_memory_fraction()") == 1
    assert "more than the card" in k.attempt("torch.empty(2**40, device='cuda')").text


def test_fit(k):
    k.run("found = mx.fit(lambda n: torch.ones(n, 1024, device='cuda').tanh(), '256 MiB')")
    assert 0.95 * 32768 <= k.get("found.size") <= 32768
