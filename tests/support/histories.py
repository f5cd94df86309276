"""Writes random notebooks, and works out by arithmetic what each cell does to memory."""

import random
from collections import Counter
from dataclasses import dataclass, field

SMALL = 1 << 14
SETUP = """import contextlib, threading, memexplorer as mx
bag = []
def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
"""


@dataclass(eq=False)
class Block:
    space: str
    size: int
    place: tuple  # the file and line that made it
    holders: int = 0

    @property
    def is_summed(self):
        return self.space == "host" and self.size < SMALL


@dataclass
class Expected:
    """One cell or `track` block. Each move is a block, +1 or -1, and the place of the move."""

    start: Counter
    moves: list = field(default_factory=list)

    def levels(self, *spaces):
        found = [sum(self.start[space] for space in spaces)]
        for block, sign, _ in self.moves:
            if block.space in spaces:
                found.append(found[-1] + sign * block.size)
        return found

    def usage(self, *spaces):
        """Start, peak, kept, allocated and count."""
        levels = self.levels(*spaces)
        made = [block.size for block, sign, _ in self.moves if sign > 0 and block.space in spaces]
        return levels[0], max(levels) - levels[0], levels[-1] - levels[0], sum(made), len(made)

    def lines(self, space):
        """By place: held at the peak, net, allocated and count. Summed blocks have no place."""
        moves, levels = [move for move in self.moves if move[0].space == space], self.levels(space)
        top, found, own = levels.index(max(levels)), {}, set()
        for number, (block, sign, place) in enumerate(moves, 1):
            made, here = (("", 0),) * 2 if block.is_summed else (block.place, place)
            if sign > 0:
                own.add(block)
            row = found.setdefault(here, [0, 0, 0, 0])
            row[1] += sign * block.size
            row[2] += block.size * (sign > 0)
            row[3] += sign > 0
            if number <= top and (block in own or block.is_summed):
                found[made][0] += sign * block.size
        rows = {place: (max(row[0], 0), *row[1:]) for place, row in found.items()}
        return {place: row for place, row in rows.items() if any(row)}


class History:
    """`spaces` are those that arrays may be made in: the host, or one or two devices."""

    def __init__(self, seed, spaces):
        self.rng, self.spaces = random.Random(seed), spaces
        self.names, self.bag, self.live = {}, [], Counter()
        self.finished, self._open = [], []
        self._lines, self._file = [], ""

    def older_arrays(self):
        """Code to run before the recording starts."""
        self._lines = []
        for name in self.rng.sample("abc", self.rng.choice([0, 0, 2])):
            size = self.rng.randrange(SMALL, 1 << 20)
            self._bind(name, self._make(size, self.spaces[0], ("", 0)))
            self._lines.append(f"{name} = xp.empty({size}, 'u1')")
        return "\n".join(self._lines)

    def cell(self, number):
        self._file = f"In[{number}]"
        self._lines = [self.rng.choice(["%%gpumem --quiet", "%%gpumem", "", "", ""]) or "pass"]
        self._span(0)
        self._lines.append("raise KeyError" if self.rng.random() < 0.1 else "pass")
        return "\n".join(self._lines)

    def holders(self):
        """The paths to each live block."""
        found = {}
        for path, block in [
            *self.names.items(),
            *((f"bag[{i}]", b) for i, b in enumerate(self.bag)),
        ]:
            found.setdefault(block, []).append(path)
        return found

    def _span(self, depth):
        self._open.append(Expected(self.live.copy()))
        for _ in range(self.rng.randrange(1, 12 >> depth)):
            if depth < 2 and self.rng.random() < 0.08:
                self._lines.append("    " * depth + "with mx.track():")
                self._span(depth + 1)
            else:
                self._lines.append("    " * depth + self._step())
        self.finished.append(self._open.pop())

    @property
    def _place(self):
        return self._file, len(self._lines) + 1

    def _move(self, block, sign):
        self.live[block.space] += sign * block.size
        for span in self._open:
            span.moves.append((block, sign, self._place))

    def _make(self, size, space, place=None):
        block = Block(
            space, size if space == "host" else -(-size // 512) * 512, place or self._place
        )
        self._move(block, 1)
        return block

    def _drop(self, block):
        block.holders -= 1
        if block.holders <= 0:
            self._move(block, -1)

    def _bind(self, name, block):
        block.holders += 1
        old, self.names[name] = self.names.get(name), block
        if old:
            self._drop(old)

    def _step(self):
        rng, name, space = self.rng, self.rng.choice("abcdef"), self.rng.choice(self.spaces)
        size = rng.randrange(1, rng.choice([SMALL, 1 << 17, 1 << 17, 1 << 22]))
        empty = f"xp.empty({size}, 'u1')"
        on = "with xp.cuda.Device(1): " * (space == "cuda:1")
        step = rng.choice(
            [
                "bind",
                "bind",
                "bind",
                "del",
                "del",
                "del",
                "passing",
                "view",
                "keep",
                "unkeep",
                "thread",
                "unthread",
                "loop",
                "fail",
                "look",
            ]
        )
        if step == "del" and self.names:
            self._drop(self.names.pop(name := rng.choice(sorted(self.names))))
            return f"del {name}"
        if step == "view" and self.names:
            self._bind(name, self.names[other := rng.choice(sorted(self.names))])
            return f"{name} = {other}{rng.choice(['', '[:1]', '[::-1]'])}"
        if step in ("unkeep", "unthread") and self.bag:
            self._drop(self.bag.pop(index := rng.randrange(len(self.bag))))
            code = f"bag.__delitem__({index})"
            return code if step == "unkeep" else f"in_thread(lambda: {code})"
        if step in ("keep", "thread"):
            self.bag.append(self._make(size, space if step == "keep" else self.spaces[0]))
            self.bag[-1].holders = 1
            code = f"bag.append({empty})"
            return on + code if step == "keep" else f"in_thread(lambda: {code})"
        if step == "passing":
            self._drop(self._make(size, space))
            return on + empty
        if step == "loop":
            # The longest fills the recorder's batch, which another thread then folds.
            times, size = 17_000 if rng.random() < 0.03 else rng.choice([2, 5, 60]), size % 70_000
            for turn in range(times):
                self._bind(name, self._make(size + 1 + turn % 3 * 700, self.spaces[0]))
            return f"for i in range({times}): {name} = xp.empty({size + 1} + i % 3 * 700, 'u1')"
        if step == "fail":
            return f"with contextlib.suppress(MemoryError): {name} = xp.empty(1 << 55, 'u1')"
        if step == "look":
            return "mx.recording().reports"  # this ends a batch of events
        self._bind(name, self._make(size, space))
        return f"{on}{name} = {empty}"
