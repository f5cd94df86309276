"""What a block would cost on the host. A block is expected to be used like the last from its line.

The clock counts the large arrays that are made or used. A pass reads or writes a block once.
"""

import bisect
import math
from dataclasses import dataclass, field

from .vmm import GRAIN

MOVE = 1.25  # a move's copy and mappings take as long as so many passes over the bus
_STALL = 32 << 20  # a move's waiting and calls take as long as so many bytes on the bus
_STALLS_IN_A_LOOP = 4  # in a loop a move also stops Python, which would run beside the kernels
_OPERANDS = 3  # a block that was used so few ticks ago belongs to the operation that is under way
_MOST_USES, _MOST_SITES, _MOST_PATIENCE = 256, 4096, 8


@dataclass
class Habit:
    """How the last block from one place in the code was used."""

    uses: list[tuple[int, float]] = field(default_factory=list)  # its age, and the passes
    life: int = 0
    on_host: int = 0  # the bytes with which the next one is to start there

    def passes_from(self, age: int) -> float:
        return sum(passes for when, passes in self.uses if when >= age)


@dataclass
class Use:
    """How one block has been used so far. Times are ticks of the clock."""

    born: int = 0
    last: int = 0
    habit: Habit | None = None
    uses: list[tuple[int, float]] = field(default_factory=list)
    passes: float = 1
    passes_on_host: float = 0  # since it last moved
    returns: int = 0  # how often it has been brought back
    stall: float = 0  # in passes

    @property
    def move(self) -> float:
        """What a move of the block costs, in passes."""
        return MOVE + self.stall


class Heat:
    """Estimates each block's heat: what it would cost to keep the block on the host."""

    def __init__(self) -> None:
        self.now = 0
        self._births = (0, 0)  # of the two latest blocks
        self._habits: dict[object, Habit] = {}
        # Moments at which the card had less room than ever since, each with that room.
        self._lows: list[tuple[int, int]] = []

    def begin(self, site: object, size: int = GRAIN) -> Use:
        self.now += 1
        self._births = (self._births[1], self.now)
        if len(self._habits) > _MOST_SITES:
            self._habits.clear()
        habit = self._habits.setdefault(site, Habit()) if site else None
        return Use(self.now, self.now, habit, stall=_STALL / size)

    def note_room(self, room: float) -> None:
        self._note_low(self.now, int(room))

    def _note_low(self, tick: int, room: int) -> None:
        while self._lows and self._lows[-1][1] >= room:
            self._lows.pop()
        self._lows.append((tick, room))

    def touch(self, use: Use, passes: float) -> None:
        self.now += 1
        use.last, use.passes = self.now, use.passes + passes
        if len(use.uses) < _MOST_USES:
            use.uses.append((self.now - use.born, passes))

    def end(self, use: Use) -> None:
        if not (habit := use.habit):
            return
        habit.uses, habit.life = use.uses, self.now - use.born if len(use.uses) < _MOST_USES else 0
        if habit.on_host:  # lower it by the room that the card had all through the block's life
            first = bisect.bisect(self._lows, (use.born,))
            lows = self._lows[first:]
            needless = min(habit.on_host, lows[0][1] if lows else 0) // GRAIN * GRAIN
            if needless > habit.on_host // 8:
                habit.on_host -= needless
                del self._lows[first:]
                for tick, room in lows:  # the next such block cannot count on the same bytes
                    self._note_low(tick, room - needless)

    def moved_out(self, use: Use, on_host: int) -> None:
        """Notes a move to the host. If the block was little used, the next such starts there."""
        use.passes_on_host = 0
        if use.habit and use.passes <= MOVE + _STALLS_IN_A_LOOP * use.stall:
            use.habit.on_host = on_host

    def moved_in(self, use: Use) -> None:
        use.returns += 1
        if use.habit:
            use.habit.on_host = 0

    def _forecast(self, use: Use) -> Habit | None:
        return use.habit if use.habit and self.now - use.born <= use.habit.life > 0 else None

    def is_worth_bringing_back(self, use: Use) -> bool:
        """Whether having a block on the card saves more than one move in and one move out cost."""
        if habit := self._forecast(use):
            return habit.passes_from(self.now - use.born) > 2 * use.move
        # It may be used as much again. One that keeps being pushed out waits longer each time.
        return use.passes_on_host > 2 * use.move * min(2**use.returns, _MOST_PATIENCE)

    def of_new(self, use: Use) -> float:
        habit = self._forecast(use)
        return (1 + habit.passes_from(0)) / (habit.life + 1) if habit else math.inf

    def of(self, use: Use) -> float:
        """Returns a block's heat: the passes that moving it out costs, per tick of room won."""
        age, idle = self.now - use.born, self.now - use.last
        if habit := self._forecast(use):
            return (use.move + habit.passes_from(age + 1)) / (habit.life - age + 1)
        return use.move / (age + 1) + min(use.passes / (age + 1), 4 / (idle + 1))

    def is_operand(self, use: Use) -> bool:
        """Whether a block may be an operand of the operation that is under way.

        Some uses are not seen, so the latest block counts too, unless its habit is known.
        """
        is_latest = use.born == self._births[0] and not self._forecast(use)
        return is_latest or use.last > max(self._births[0], self.now - _OPERANDS - 1)
