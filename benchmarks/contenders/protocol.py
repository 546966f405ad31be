"""What a contender's process shares with the benchmark. Fluid needs Python 3.7, so this file keeps to that.

A contender warms up on round 0. Then, for each line on standard input, it runs the next round and answers with a line.
"""

import json
import sys
import time

import numpy as np


class Job:
    """The examples and, for each round, the order in which all contenders take them."""

    def __init__(self):
        self.options = json.loads(sys.argv[1])
        self.net, self.batch_size = self.options["net"], self.options["batch_size"]
        self.scoring = self.options["mode"] == "score"
        with np.load(self.options["file"]) as file:
            self.sequences = np.split(file["ids"], file["offsets"][1:-1])
            self.labels, self.orders, self.vocab_size = file["labels"], file["orders"], int(file["vocab_size"])
        self.classes = int(self.labels.max()) + 1

    def batches(self, round):
        """Lists of sequences with their labels. To score, they come sorted by length, which spares most padding."""
        order = np.argsort([len(ids) for ids in self.sequences]) if self.scoring else self.orders[round]
        for start in range(0, len(order), self.batch_size):
            which = order[start : start + self.batch_size]
            yield [self.sequences[i] for i in which], self.labels[which]


def answer(**fields):
    """Report, and wait for the benchmark. Returns whether it wants another round."""
    with open("/proc/self/status") as status:  # getrusage would count the parent's memory.
        fields["megabytes"] = int(status.read().split("VmHWM:")[1].split()[0]) / 1024
    print("@" + json.dumps(fields), flush=True)
    return bool(sys.stdin.readline())


def timed(step, batches, finish):
    start = time.perf_counter()
    for batch in batches:
        step(*batch)
    finish()
    return time.perf_counter() - start


def serve(job, variants, prepare=lambda *batch: batch, finish=lambda: None):
    """Run whichever of these steps is fastest on round 0. `prepare` is work on a batch that the peer gets for free.

    `finish` waits for a device.
    """
    first = [prepare(*batch) for batch in job.batches(0)]
    trial = first[:: max(len(first) // max(2, 256 // job.batch_size), 1)]
    for step in variants.values():
        step(*first[0])
    name = (
        min(variants, key=lambda name: timed(variants[name], trial, finish))
        if len(variants) > 1
        else next(iter(variants))
    )
    round, seconds = 0, None
    while answer(seconds=seconds, variant=name):
        round += 1
        seconds = timed(variants[name], [prepare(*batch) for batch in job.batches(round)], finish)


def rounds(run):
    """Time `run` in round 0 and in each further round, and report what it returns."""
    while True:
        start = time.perf_counter()
        result = run()
        if not answer(seconds=time.perf_counter() - start, result=result):
            return
