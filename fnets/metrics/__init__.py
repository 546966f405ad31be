"""Streaming metrics: `update` with each batch, `read` at any time, `reset` for the next pass.

A metric holds only totals, so `merge` gives what one metric over all the batches gives. `update(...)` is
`add(count(...))`, and `count` is a pure function with an entry for each example. It runs under `jit` and export, and
can be the `aux` of `backward` and `parallel_do`. On concrete arrays it uses NumPy, so a new shape compiles nothing.
`EditDistance`, `BLEU` and `ChrF` compare decoded sequences, on the host alone.
"""

from fnets.metrics._chunks import ChunkF1, ChunkScores
from fnets.metrics._labels import AUC, Accuracy, Mean
from fnets.metrics._overlap import BLEU, ChrF
from fnets.metrics._sequences import EditDistance

__all__ = ["AUC", "BLEU", "Accuracy", "ChrF", "ChunkF1", "ChunkScores", "EditDistance", "Mean"]
