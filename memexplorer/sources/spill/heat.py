"""What a block would cost on the host. A block is expected to be used like the last from its line.

The clock counts the large arrays that are made or used. A pass reads or writes a block once.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from .vmm import GRAIN

MOVE = 2  # a move takes as long as so many passes over the bus
_OPERANDS = 3  # a block that was used so few ticks ago belongs to the operation that is under way
_MOST_USES, _MOST_SITES = 256, 4096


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
    born: int = 0
    last: int = 0
    habit: Habit | None = None
    uses: list[tuple[int, float]] = field(default_factory=list)
    passes: float = 1
    passes_on_host: float = 0  # since it last moved


class Heat:
    def __init__(self) -> None:
        self.now = 0
        self._births = (0, 0)  # of the two latest blocks
        self._habits: dict[object, Habit] = {}
        self._rooms: deque[list[int]] = deque(maxlen=512)  # when, and the room on the card then

    def begin(self, site: object) -> Use:
        self.now += 1
        self._births = (self._births[1], self.now)
        if len(self._habits) > _MOST_SITES:
            self._habits.clear()
        return Use(self.now, self.now, self._habits.setdefault(site, Habit()) if site else None)

    def note_room(self, room: float) -> None:
        self._rooms.append([self.now, int(room)])

    def touch(self, use: Use, passes: float) -> None:
        self.now += 1
        use.last, use.passes = self.now, use.passes + passes
        if len(use.uses) < _MOST_USES:
            use.uses.append((self.now - use.born, passes))

    def end(self, use: Use) -> None:
        if not (habit := use.habit):
            return
        habit.uses, habit.life = use.uses, self.now - use.born if len(use.uses) < _MOST_USES else 0
        if habit.on_host:  # it need not have been, as far as the card had room all its life
            rooms = [room for room in self._rooms if room[0] >= use.born]
            needless = min([habit.on_host, *(room for _, room in rooms)]) // GRAIN * GRAIN
            if needless > habit.on_host // 8:
                habit.on_host -= needless
                for room in rooms:  # the next such block cannot count on the same bytes
                    room[1] -= needless

    def moved_out(self, use: Use, on_host: int) -> None:
        """If the card saved it less than the move cost, its successor starts on the host."""
        use.passes_on_host = 0
        if use.habit and use.passes <= MOVE:
            use.habit.on_host = on_host

    def moved_in(self, use: Use) -> None:
        if use.habit:
            use.habit.on_host = 0

    def _forecast(self, use: Use) -> Habit | None:
        return use.habit if use.habit and self.now - use.born <= use.habit.life > 0 else None

    def passes_left(self, use: Use) -> float:
        """Where no earlier block tells, it is as many as have crossed the bus since it moved."""
        habit = self._forecast(use)
        return habit.passes_from(self.now - use.born) if habit else use.passes_on_host

    def of_new(self, use: Use) -> float:
        habit = self._forecast(use)
        return (1 + habit.passes_from(0)) / (habit.life + 1) if habit else math.inf

    def of(self, use: Use) -> float:
        """The passes over the bus that moving it out would cost, for each tick that it frees."""
        age, idle = self.now - use.born, self.now - use.last
        if habit := self._forecast(use):
            return (MOVE + habit.passes_from(age + 1)) / (habit.life - age + 1)
        return MOVE / (age + 1) + min(use.passes / (age + 1), 4 / (idle + 1))

    def is_operand(self, use: Use) -> bool:
        """Some uses are not seen, so the latest block counts too, unless its habit is known."""
        is_latest = use.born == self._births[0] and not self._forecast(use)
        return is_latest or use.last > max(self._births[0], self.now - _OPERANDS - 1)
