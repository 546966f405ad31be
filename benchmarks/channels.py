"""Compare a buffered Channel with queue.Queue: python benchmarks/channels.py [--messages N] [--rounds N]"""

import argparse
import queue
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fnets.concurrency import Channel

Put = Callable[[Any], None]
Get = Callable[[], Any]


def in_one_thread(put: Put, get: Get, message: Any, count: int) -> None:
    for _ in range(count):
        put(message)
        get()


def between_threads(pairs: int) -> Callable[[Put, Get, Any, int], None]:
    def repeat(count: int, call: Callable[..., Any], *args: Any) -> None:
        for _ in range(count):
            call(*args)

    def run(put: Put, get: Get, message: Any, count: int) -> None:
        roles = [(count // pairs, put, message), (count // pairs, get)] * pairs
        threads = [threading.Thread(target=repeat, args=role) for role in roles]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return run


ARRAY = np.zeros(128, np.float32)
BATCH = {"words": ARRAY, "label": ARRAY}
CASES = [
    ("one thread, capacity 64", in_one_thread, 64, ARRAY, {}),
    ("1 to 1, capacity 2", between_threads(1), 2, ARRAY, {}),
    ("1 to 1, capacity 64", between_threads(1), 64, ARRAY, {}),
    ("1 to 1, capacity 1024", between_threads(1), 1024, ARRAY, {}),
    ("4 to 4, capacity 64", between_threads(4), 64, ARRAY, {}),
    ("1 to 1, capacity 64, dict of 2", between_threads(1), 64, BATCH, {}),
    ("1 to 1, capacity 64, checked", between_threads(1), 64, ARRAY, {"dtype": np.float32, "shape": (128,)}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{'median for each message':32}{'Queue':>10}{'Channel':>10}{'ratio':>7}")
    for name, run, capacity, message, checks in CASES:
        theirs: list[float] = []
        ours: list[float] = []
        for _ in range(options.rounds):  # In alternation, so that a busy machine slows both alike.
            plain: queue.Queue[Any] = queue.Queue(capacity)
            channel = Channel(capacity, **checks)
            for times, put, get in ((theirs, plain.put, plain.get), (ours, channel.send, channel.recv)):
                start = time.perf_counter()
                run(put, get, message, options.messages)
                times.append((time.perf_counter() - start) / options.messages * 1e6)
        base, mine = statistics.median(theirs), statistics.median(ours)
        print(f"{name:32}{base:7.1f} us{mine:7.1f} us{mine / base:7.2f}")


if __name__ == "__main__":
    main()
