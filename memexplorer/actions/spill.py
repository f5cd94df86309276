"""Turns spilling on and off, and tells whether it would help."""

import contextlib
import importlib
import math
import sys
from collections.abc import Iterator

from ..core import spaces as sp
from ..core.observations import Failure
from ..sources.session import Session
from ..sources.spill import switch

NOT_SHAREABLE = "CUDA IPC and NCCL do not take the arrays that are made while spilling is on."


def turn(session: Session, on: bool) -> list[str]:
    """Turns spilling on or off, and returns what the user should be told."""
    if not on:
        switch.turn_off()
        return []
    if session.record.tracks_gpu and session.account.has_cupy:
        importlib.import_module("cupy")
    if not session.record.tracks_gpu:
        return ["There is no GPU, so there is nothing to spill from."]
    if not (cupy := session.account.cupy):
        return ["Only CuPy's memory can be spilled, and CuPy is not installed."]
    if not switch.plain_pool(cupy.cupy):
        return [
            f"Spilling stays off: it takes the place of a plain CuPy pool, and the allocator in "
            f"use, {cupy.describe_allocator()}, is not one."
        ]
    if not switch.has_virtual_memory(cupy.cupy):
        return ["Spilling stays off: this device has no virtual memory calls."]
    switch.turn_on(cupy.cupy, session)
    with session.books():
        held = {s for s, level in session.levels().items() if sp.is_guest(s) and level.live}
    warnings = []
    if names := " and ".join(sorted({sp.library_of(space).name for space in held})):
        warnings.append(f"Only CuPy's memory is spilled; that of {names} stays on the card.")
    if "cupy.cuda.nccl" in sys.modules:
        warnings.append(NOT_SHAREABLE)
    return warnings


@contextlib.contextmanager
def during(session: Session) -> Iterator[list[str]]:
    """Turns spilling on for a block of code. Where blocks overlap, the last to end turns it off."""
    passing = session.spilling_for
    if not passing and switch.is_on():  # the user has turned it on for good
        yield []
        return
    warnings = turn(session, True)
    passing.append(mine := object())
    try:
        yield warnings
    finally:
        if mine in passing:
            passing.remove(mine)
            if not passing:
                switch.turn_off()


def set_lasting(session: Session, on: bool) -> list[str]:
    session.spilling_for.clear()
    warnings = turn(session, on)
    switch.stock_up()
    return warnings


def would_help(session: Session, failure: Failure, short: int) -> bool:
    """Whether spilling would have let a failed request succeed, given the host's room."""
    cupy = session.account.cupy
    is_in_cupys_pool = sp.is_gpu(failure.space) and failure.size
    if not (cupy and is_in_cupys_pool):
        return False
    # Spilling counts as such a setting if it was on at the failure, even if it is off by now.
    if failure.is_due_to_a_setting or switch.is_on():
        return False
    room = min(failure.level.free or 0, (failure.level.limit or math.inf) - failure.pool_bytes)
    can_start = switch.plain_pool(cupy.cupy) and switch.has_virtual_memory(cupy.cupy)
    return bool(can_start) and max(failure.size - room, short) <= switch.host_room()
