import gc
import threading

import pytest
from support import HAS_GPU, standin, standin_card, standin_vmm
from support.spilling import eventually

from memexplorer.sources import session
from memexplorer.sources.spill import company, switch
from memexplorer.sources.spill.stock import THREAD


@pytest.fixture
def cp(cp, monkeypatch):
    """CuPy on a card, with an allocator of its own. Afterwards every page must be back."""
    if not HAS_GPU:
        standin_card.install(monkeypatch.setattr)
        standin.in_use.clear()
        standin.on_device.clear()  # an earlier test's own pool may have kept some of the card
    # pytest's workers have a thread that waits for the next test.
    monkeypatch.setattr(company, "_WAITING_MODULES", (*company._WAITING_MODULES, "execnet."))
    monkeypatch.setattr(switch, "_spill", None)
    yield cp
    standin_vmm.before.clear()
    session.stop()
    gc.collect()
    if spill := switch.current():
        spill.tidy()
        is_clean = eventually(lambda: not any(t.name == THREAD for t in threading.enumerate()), 5)
        assert is_clean and not (spill.allowance.held or standin_vmm.pages)
    faults, standin_vmm.faults[:] = standin_vmm.faults[:], []
    assert not faults
