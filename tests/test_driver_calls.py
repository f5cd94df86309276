"""What `--driver` makes of each call. The structures are NVIDIA's, and CUPTI is played by us."""

import ctypes
import mmap
import sys
import threading
from ctypes import POINTER, addressof, c_char_p, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

import pytest
from support import ROOT, M

from memexplorer.core.spans import Span
from memexplorer.core.stacks import Stacks
from memexplorer.sources import cupti

WATCHED = """
    Alloc_v2 AllocManaged AllocAsync_ptsz AllocFromPoolAsync AllocPitch_v2 AllocHost_v2 HostAlloc
    Free_v2 FreeAsync_ptsz FreeHost Create Release HostRegister HostRegister_v2 HostUnregister
    cpy cpy_ptds cpyAsync cpyAsync_ptsz cpyHtoD_v2 cpyDtoHAsync_v2_ptsz cpyHtoA_v2 cpyAtoH_v2_ptds
    cpy2D_v2 cpy2DUnaligned_v2_ptds cpy2DAsync_v2_ptsz cpy3D_v2 cpy3DAsync_v2 cpy3DPeerAsync_ptsz
"""
UNWATCHED = """
    Alloc AllocPitch AllocHost Free cpyHtoD cpyDtoHAsync cpy2D cpy2DAsync cpy3D cpyDtoD_v2 cpyPeer
    cpyPeerAsync_ptsz cpyBatchAsync cpyBatchAsync_v2_ptsz cpy3DBatchAsync cpy3DBatchAsync_v2
    cpyWithAttributesAsync cpy3DWithAttributesAsync RetainAllocationHandle PoolCreate AddressFree
"""
NAMES = [b"", *(f"cuMem{name}".encode() for name in (WATCHED + UNWATCHED).split())]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of mappings")


def structure(*values):
    """Laid out as C does it, with rubbish in the padding."""
    fields = [(f"field{i}", type(value)) for i, value in enumerate(values)]
    made = type("Block", (ctypes.Structure,), {"_fields_": fields})()
    ctypes.memset(addressof(made), 0xAB, ctypes.sizeof(made))
    made.__init__(*values)
    return made


def answer(value):
    return POINTER(c_size_t)(c_size_t(value))


class Cupti:
    def __init__(self, monkeypatch):
        self.enabled = set()
        library = SimpleNamespace(
            cuptiSubscribe=lambda _handle, callback, _: setattr(self, "callback", callback),
            cuptiUnsubscribe=lambda _: 0,
            cuptiGetCallbackName=self.name,
            cuptiEnableCallback=lambda *arguments: self.enabled.add(arguments[-1]),
        )
        monkeypatch.setattr(cupti, "_library", lambda: library)
        self.watch = cupti.DriverWatch(True)

    @staticmethod
    def name(_domain, number, name):
        if number >= len(NAMES):
            return 1
        name._obj.value = NAMES[number]
        return 0

    def call(self, name, *parameters, status=0):
        number = NAMES.index(f"cuMem{name}".encode())
        assert number in self.enabled
        block = structure(*(c_size_t(p) if type(p) is int else p for p in parameters))
        result = c_int(status)
        for site in (0, 1):
            pointers = (c_void_p(addressof(block)), c_void_p(addressof(result)))
            data = structure(c_int(site), c_char_p(NAMES[number]), *pointers)
            self.callback(None, 1, number, ctypes.cast(addressof(data), self.callback.argtypes[3]))

    def seen(self):
        record, span = SimpleNamespace(lock=threading.Lock(), stacks=Stacks()), Span("", 0, 0, 0)
        self.watch.finish(record, span)
        return [
            (call.what, call.count, call.bytes, call.unfreed) for call in span.observations.native
        ]


@pytest.fixture
def driver(monkeypatch):
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    yield Cupti(monkeypatch)
    assert not errors


@pytest.fixture
def cuda():
    return pytest.importorskip("cuda.bindings.driver")


@pytest.fixture
def memory():
    """Addresses by side. The card's are reserved, and closed to the CPU, as the driver has them."""
    with mmap.mmap(-1, M) as host, mmap.mmap(-1, M) as card:
        found = [addressof(ctypes.c_char.from_buffer(region)) for region in (host, card)]
        assert not ctypes.CDLL(None).mprotect(c_void_p(found[1]), c_size_t(M), 0)
        yield {"host": found[0] + 8, "card": found[1] + 512}


def test_only_calls_with_known_parameters_are_watched(driver):
    assert {NAMES[n].decode().removeprefix("cuMem") for n in driver.enabled} == {*WATCHED.split()}


@pytest.mark.parametrize(
    ("take", "more", "give", "what"),
    [
        ("Alloc_v2", [], "Free_v2", "device"),
        ("AllocManaged", [c_uint(1)], "Free_v2", "device"),
        ("AllocAsync_ptsz", [7], "FreeAsync_ptsz", "device"),
        ("AllocFromPoolAsync", [7, 7], "FreeAsync_ptsz", "device"),
        ("AllocHost_v2", [], "FreeHost", "pinned"),
        ("HostAlloc", [c_uint(1)], "FreeHost", "pinned"),
    ],
)
def test_allocations(driver, take, more, give, what):
    for address, size, status in ((512, 100, 0), (1024, 2**33, 0), (2048, 300, 2)):
        driver.call(take, answer(address), size, *more, status=status)
    driver.call(give, 512)
    assert driver.seen() == [(what, 2, 2**33 + 100, (2**33,))]


def test_a_pitched_allocation_counts_its_padding(driver):
    driver.call("AllocPitch_v2", answer(4096), answer(512), 300, 7, c_uint(4))
    assert driver.seen() == [("device", 1, 3584, (3584,))]


@pytest.mark.parametrize("name", ["HostRegister", "HostRegister_v2"])
def test_registered_memory_is_pinned(driver, name):
    for address in (4096, 8192):  # reading from either would crash
        driver.call(name, address, address // 2, c_uint(0))
    driver.call("HostUnregister", 4096)
    assert driver.seen() == [("pinned", 2, 6144, (4096,))]


@pytest.mark.parametrize(("where", "what"), [("DEVICE", "device"), ("HOST_NUMA", "pinned")])
def test_a_handle_is_not_an_address(driver, cuda, where, what):
    wish = cuda.CUmemAllocationProp()
    wish.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wish.location.type = getattr(cuda.CUmemLocationType, f"CU_MEM_LOCATION_TYPE_{where}")
    driver.call("Alloc_v2", answer(512), 100)
    for handle in (512, 1024):
        driver.call("Create", answer(handle), handle * M, wish.getPtr(), 0)
    driver.call("Release", 512)
    driver.call("Free_v2", 1024)
    assert driver.seen() == [("device", 1, 100, (100,)), (what, 2, 1536 * M, (1024 * M,))]


def test_copies_that_name_their_direction(driver):
    driver.call("cpyHtoD_v2", 1, 2, 100)
    driver.call("cpyDtoHAsync_v2_ptsz", 1, 2, 200, 3)
    driver.call("cpyHtoA_v2", 1, 2, 3, 300)
    driver.call("cpyAtoH_v2_ptds", 1, 2, 3, 400)
    sizes = [("upload", 100), ("download", 200), ("upload", 300), ("download", 400)]
    assert driver.seen() == [(what, 1, size, ()) for what, size in sizes]


@on_linux
@pytest.mark.parametrize("name", ["cpy", "cpy_ptds", "cpyAsync", "cpyAsync_ptsz"])
def test_the_direction_is_told_from_the_pointers(driver, memory, name):
    host, card = memory["host"], memory["card"]
    for target, source, size in (
        (card, host, 1),
        (host, card, 2),
        (card, card, 4),
        (host, host, 8),
    ):
        driver.call(name, target, source, size, *[7] * ("Async" in name))
    assert driver.seen() == [("upload", 1, 1, ()), ("download", 1, 2, ())]


@on_linux
def test_an_address_can_change_sides(driver, memory):
    driver.call("cpy", memory["card"], memory["host"], 100)
    driver.call("Free_v2", memory["card"])
    ctypes.CDLL(None).mprotect(c_void_p(memory["card"] - 512), c_size_t(M), mmap.PROT_READ)
    driver.call("cpy", memory["host"], memory["card"], 200)
    assert driver.seen() == [("upload", 1, 100, ())]


@on_linux
@pytest.mark.parametrize(
    ("name", "layout", "size"),
    [
        ("cpy2D_v2", "2D", 15),
        ("cpy2DUnaligned_v2_ptds", "2D", 15),
        ("cpy2DAsync_v2_ptsz", "2D", 15),
        ("cpy3D_v2", "3D", 105),
        ("cpy3DAsync_v2", "3D", 105),
        ("cpy3DPeerAsync_ptsz", "3D_PEER", 105),
    ],
)
def test_copies_of_rectangles_and_boxes(driver, cuda, memory, name, layout, size):
    uploads = [("HOST", "DEVICE"), ("HOST", "ARRAY"), ("host", "card"), ("host", "DEVICE")]
    others = [("DEVICE", "HOST"), ("card", "host"), ("DEVICE", "ARRAY"), ("HOST", "host")]
    for ends in uploads + others:
        copy = getattr(cuda, f"CUDA_MEMCPY{layout}")()
        ctypes.memset(copy.getPtr(), 0xAB, 128 if layout == "2D" else 200)
        copy.WidthInBytes, copy.Height = 3, 5
        if layout != "2D":
            copy.Depth = 7
        for side, end in zip(("src", "dst"), ends, strict=True):
            kind = "UNIFIED" if end in memory else end
            setattr(copy, f"{side}MemoryType", getattr(cuda.CUmemorytype, f"CU_MEMORYTYPE_{kind}"))
            setattr(copy, f"{side}Device", memory.get(end, 0))
        driver.call(name, copy.getPtr())
    assert driver.seen() == [("upload", 4, 4 * size, ()), ("download", 2, 2 * size, ())]


def test_the_packages_to_install_are_named(monkeypatch):
    monkeypatch.setattr(cupti, "_library", lambda: None)
    problem, docs = cupti.DriverWatch(True).problem, (ROOT / "docs/findings.md").read_text()
    for package, version in (("nvidia-cuda-cupti-cu12", 12), ("nvidia-cuda-cupti", 13)):
        assert f" {package} for CUDA {version}" in problem
        assert f"`{package}`" in docs


ON_A_CARD = """%%gpumem -o r --driver
ok(cu.cuMemcpy(there, here, M))
ok(cu.cuMemcpyAsync(here, there, 2 * M, 0))
ok(cu.cuMemcpy(there + 4 * M, there, 3 * M))
ok(cu.cuMemcpy(locked.ptr, there, M))
cp.cuda.runtime.memcpy2D(there, 1024, here, 1024, 1000, 5, cp.cuda.runtime.memcpyHostToDevice)
ok(cu.cuMemHostRegister(here, 4 * M, 0))
ok(cu.cuMemHostUnregister(here))
handles = [ok(cu.cuMemCreate(2 * M, wish, 0)) for _ in range(2)]
ok(cu.cuMemRelease(handles.pop()))"""


@pytest.mark.gpu
def test_on_a_real_card(cupy_kernel, cuda):
    k = cupy_kernel
    k.run(
        "from cuda.bindings import driver as cu\n"
        "def ok(result):\n    assert not result[0], result\n    return result[-1]\n"
        "a, h = cp.ones(8 * M, 'u1'), np.ones(8 * M, 'u1')\n"
        "locked = cp.cuda.alloc_pinned_memory(M)\n"
        "there, here, wish = a.data.ptr, h.ctypes.data, cu.CUmemAllocationProp()\n"
        "wish.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED\n"
        "wish.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE"
    )
    k.run(ON_A_CARD)
    k.run("ok(cu.cuMemRelease(handles.pop()));")
    line = "r._record.stacks[c.stack].owner.line"
    assert k.get(
        f"sorted(({line}, c.what, c.bytes, c.unfreed) for c in r._span.observations.native)"
    ) == [
        (2, "upload", M, ()),
        (3, "download", 2 * M, ()),
        (5, "download", M, ()),
        (6, "upload", 5000, ()),
        (7, "pinned", 4 * M, ()),
        (9, "device", 4 * M, (2 * M,)),
    ]
