"""Random histories with threads, streams, captures, interrupts, and switching on and off."""

import contextlib
import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HAS_GPU, IN_FULL, M
from support.spilling import eventually, filled, host_pages, is_intact, on_card, stamp

import memexplorer as mx
from memexplorer.sources.spill import switch

PARTS, EACH = (12, 25) if HAS_GPU or IN_FULL else (2, 5)
SIZES = (0.001, 0.3, 1, 1.5, 2, 3, 5, 8, 8, 8, 11, 20, 36)
LIMITS = (16, 24, 48, 80)


class History:
    """`arrays` has each array with the value that it must hold, and its stream."""

    def __init__(self, cp, seed, threads):
        self.cp, self.random, self.threads = cp, random.Random(seed), threads
        self.streams = [cp.cuda.Stream.null, *(cp.cuda.Stream(non_blocking=True) for _ in "ab")]
        self.arrays, self.graphs, self.jobs = [], [], []

    def make(self):
        size, value = self.random.choice(SIZES), self.random.randrange(256)
        refusal = () if switch.is_on() else (self.cp.cuda.memory.OutOfMemoryError,)
        with self.random.choice(self.streams) as stream, contextlib.suppress(*refusal):
            self.arrays.append([filled(self.cp, size, value), value, stream])

    def write(self):
        """On a GPU, kernels that are still running when the next step begins."""
        for entry in self.random.sample(self.arrays, min(len(self.arrays), 2)):
            array, value, stream = entry
            with stream:
                for _ in range(turns := self.random.choice([1, 8, 40])):
                    self.cp.add(array, 1, out=array)
                entry[1] = value + turns
                if not HAS_GPU:
                    stamp(array, entry[1])

    def drop(self):
        if self.arrays:
            self.check(self.arrays.pop(self.random.randrange(len(self.arrays))))

    def check(self, entry):
        array, value, stream = entry
        with stream:
            assert is_intact(array, value)

    def in_a_thread(self):
        other = History(self.cp, self.random.random(), None)

        def work():
            for step in other.random.choices([other.make, other.write, other.drop], k=8):
                step()
            return other.arrays, other.streams

        if switch.is_on():
            self.jobs.append(self.threads.submit(work))
        if self.random.random() < 0.5:
            self.join()

    def join(self):
        while self.jobs:
            self.arrays += self.jobs.pop().result()[0]

    def capture(self):
        if not switch.is_on():
            return
        self.join()
        value = self.random.randrange(256)
        with self.cp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            result, temporary = self.cp.empty(5 * M, "u1"), filled(self.cp, 5, value)
            result.data.copy_from_device_async(temporary.data, 5 * M)
            del temporary
            self.graphs.append((stream.end_capture(), [result, value, stream]))

    def replay(self):
        for graph, entry in self.graphs:
            graph.launch(entry[2])
            self.check(entry)

    def interrupt(self):
        timer = threading.Timer(self.random.random() / 300, os.kill, (os.getpid(), signal.SIGINT))
        if switch.is_on():
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                for _ in range(2000):
                    self.cp.empty(self.random.choice([6, 14, 30]) * M, "u1")
                    time.sleep(0.001)
            timer.join()

    def switch(self):
        self.join()
        self.replay()
        mx.set_spill(not switch.is_on())

    def limit(self):
        self.join()
        mx.set_limit(self.random.choice(LIMITS) * M)

    def run(self):
        weights = {self.make: 10, self.write: 6, self.drop: 5, self.in_a_thread: 2, self.limit: 1}
        weights |= {self.capture: 1, self.replay: 1, self.interrupt: 1, self.switch: 1}
        mx.set_spill(True)
        self.limit()
        for step in self.random.choices(list(weights), list(weights.values()), k=40):
            step()
        self.join()
        self.replay()
        for entry in self.arrays:
            self.check(entry)


@pytest.mark.cupy
@pytest.mark.filterwarnings("ignore:The limit of")
@pytest.mark.parametrize("part", range(PARTS))
def test_every_array_is_right_and_every_page_comes_back(cp, part):
    spilled = 0
    with ThreadPoolExecutor(2) as threads:
        for seed in range(part * EACH, (part + 1) * EACH):
            with mx.track() as report:
                History(cp, seed, threads).run()
                cp.cuda.Device().synchronize()
                mx.set_spill(False)
                gc.collect()
                mx.release()
            spilled += bool(report.gpu.spilled_bytes)
            assert report.gpu.net_bytes == 0, seed
            assert eventually(lambda: host_pages() == on_card() == 0), seed
    assert spilled > EACH / 2
