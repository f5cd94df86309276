"""PyTorch beside CuPy, in a real kernel, against PyTorch's own counters."""

import importlib.util

import pytest
from support import HAS_GPU, M
from support.kernel import Kernel

pytestmark = [
    pytest.mark.cupy,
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
STAND_IN = "import support.standin_torch; support.standin_torch.install(); support.import_cupy();"
ROWS = 20_001 if HAS_GPU else 5001  # the stand-in computes on the CPU


@pytest.fixture(scope="module")
def k():
    with Kernel() as kernel:
        kernel.run(STAND_IN * (not HAS_GPU))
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
            f"data = torch.ones({ROWS}, 300, device='cuda')"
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


def test_a_remainder_too_small_to_split_off_counts_with_its_block(k):
    k.run("torch.cuda.empty_cache()")
    k.run("%%gpumem -o r\ntorch.empty(301 * M + 1, dtype=torch.uint8, device='cuda');")
    assert k.get("r.torch.peak_bytes, r.torch.count") == (302 * M, 1)


def test_a_large_tensor_leaves_outside_pool_flat(k):
    k.run("%%gpumem -o r\nbig = torch.empty(1024 * M, dtype=torch.uint8, device='cuda')")
    if HAS_GPU:  # the figure is NVML's
        assert k.get("r._span.after[2].outside - r._span.before[2].outside") == 0
    assert "big" in k.run("%gpumem diff").text
    k.run("del big; cp.empty(512 * M, 'u1'); reserved = torch.cuda.memory_reserved()")
    assert k.get("mx.release().returned_bytes") >= 1536 * M
    assert k.get("reserved - torch.cuda.memory_reserved()") >= 1024 * M


def test_names_and_shared_memory(k):
    k.run(TRAIN)
    k.run("theirs = torch.from_dlpack(a); ours = cp.from_dlpack(first)" * HAS_GPU)
    k.run("s = mx.snapshot().arrays")
    holders = k.get("s.holders.map(sorted).tolist()")
    assert (["a", "theirs"] if HAS_GPU else ["a"]) in holders  # DLPack needs a real card
    assert (["first", "ours"] if HAS_GPU else ["first"]) in holders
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


def test_a_failure_inside_a_model_has_no_false_shortfall(k):
    k.run("deep = nn.Sequential(*(nn.Tanh() for _ in range(40))); torch.cuda.empty_cache()")
    k.run("batch = torch.ones(8 * M, device='cuda', requires_grad=True)")
    limit = k.get("torch.cuda.memory_reserved() // M") + 200
    text = " ".join(k.attempt(f"%%gpumem --limit {limit}MiB\nout = deep(batch)").text.split())
    k.run("del deep, batch\n%gpumem free traceback")
    assert "The whole shortfall is unknown, since `deep(batch)` could not be sized" in text
    assert "iB short" not in text


@pytest.mark.standin
def test_a_post_mortem_knows_max_split_size(k):
    k.run(
        "state = sys.modules['support.standin_torch'].state; torch.cuda.empty_cache()\n"
        "new = lambda size: torch.empty(size * M, dtype=torch.uint8, device='cuda')\n"
        "new(3000); pin = new(500); state.max_split = 2048 * M"
    )
    text = k.attempt("new(1500)").text
    assert "Delete `pin`" in text
    k.run("del pin; state.max_split = -1; torch.cuda.empty_cache()")
    assert "stuck behind `pin`" in text
    assert "`max_split_size_mb:2048`, PyTorch does not cut it from its cached block of 2.44" in text


def test_fit(k):
    k.run("found = mx.fit(lambda n: torch.ones(n, 1024, device='cuda').tanh(), '256 MiB')")
    assert 0.95 * 32768 <= k.get("found.size") <= 32768


@pytest.mark.standin
def test_the_stand_in_counts_what_is_on_the_card_and_keeps_nothing(k):
    k.run(
        "from support import standin\n"
        "torch.cuda.empty_cache(); torch.manual_seed(0)\n"
        "now = torch.cuda.memory_allocated; start, card = now(), standin.used(0)\n"
        "x = torch.tensor([1.0, 2.0], device='cuda'); y = torch.ones(200).to('cuda').half()\n"
        "host = [x.cpu(), y.to('cpu', torch.float32), torch.ones(2).copy_(x)]\n"
        "grown = torch.empty(0, device='cuda').resize_(256)\n"
        "raw = torch.cuda.caching_allocator_alloc(700 * M)"
    )
    assert k.get("x.device.index, y.is_cuda, x.cuda() is x, x.tolist()") == (0, True, True, [1, 2])
    assert k.get("[tensor.is_cuda for tensor in host]") == [False] * 3
    assert k.get("now() - start, standin.used(0) - card") == (2048 + 700 * M, 700 * M)
    blocks = k.get("[b['address'] for s in torch.cuda.memory_snapshot() for b in s['blocks']]")
    assert k.get("{raw, x.data_ptr(), grown.untyped_storage().data_ptr()}") <= set(blocks)
    k.run("del x, y, grown; torch.cuda.caching_allocator_delete(raw); torch.cuda.empty_cache()")
    assert k.get("now() - start, standin.used(0) - card") == (0, 0)


def test_a_saved_tensor_is_held_by_the_tensor_whose_graph_reaches_it(k):
    k.run(
        "losses = None; w = torch.ones(M, device='cuda', requires_grad=True)\n"
        "class Own(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x.repeat(5)) or x + 1)\n"
        "bystanders = [w.sum() for _ in range(3)]\n"
        "loss = w.repeat(3).tanh().sum(); out = {'a': Own.apply(w).sum()}"
    )
    k.run("%%gpumem -o r\ns = mx.snapshot().arrays.set_index('bytes').holders; w + 1;")
    assert k.get("s[12 * M], s[20 * M]") == (
        ["loss (its autograd graph)"],
        ['out["a"] (its autograd graph)'],
    )
    assert "held_by_graph" not in k.get(KINDS)
    k.run("del loss, out, bystanders")


def test_naming_a_graph_runs_none_of_its_hooks(k):
    k.run(
        "calls, hooks = [], torch.autograd.graph.saved_tensors_hooks\n"
        "with hooks(lambda t: t.detach(), calls.append):\n"
        "    loss = torch.ones(7 * M, device='cuda', requires_grad=True).tanh().sum()"
    )
    assert "loss (its autograd graph)" in k.run("%gpumem who").text
    assert k.get("calls") == []
    k.run("del loss")


def test_what_cupy_takes_from_its_pool_counts_once(k):
    k.run(
        "def lend(size):\n"
        "    tensor = torch.empty(size, dtype=torch.uint8, device='cuda')\n"
        "    memory = cp.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, 0)\n"
        "    return cp.cuda.MemoryPointer(memory, 0)"
    )
    k.run("%%gpumem -o r\nwith cp.cuda.using_allocator(lend):\n    lent = cp.empty(30 * M, 'u1')")
    assert k.get("r.gpu.peak_bytes, r.torch.peak_bytes") == (30 * M, 30 * M)
    assert ["lent"] in k.get("mx.snapshot().arrays.holders.tolist()")
    k.run("del lent")


def test_who_knows_what_pytorch_uses_without_a_name(k):
    k.run("layer = nn.Linear(1024, 1024).cuda(); loss = layer(torch.ones(1024).cuda()).sum()")
    k.run("address = torch.cuda.caching_allocator_alloc(32 * M)")
    for cell in ("pass", "pass", "loss.backward()"):
        k.run(cell)
    rows = k.run("%gpumem who").text.splitlines()
    k.run("torch.cuda.caching_allocator_delete(address)")
    assert any("32 MiB" in row and "probably cuBLAS's workspace" in row for row in rows)
    own = [row for row in k.run("%gpumem who layer").text.splitlines() if "layer.weight" in row]
    assert len(own) == 2
    assert not any("idle" in row for row in own)
    k.run("del layer, loss")
