"""The one engine under gradients, training and prediction: it packs batches, runs them on devices, and updates."""

from fnets._engine.bucketing import LearnedBuckets
from fnets._engine.devices import get_places, keep_memory
from fnets._engine.gradients import (
    Differentiated,
    Objective,
    Sums,
    check_params,
    dense_gradients,
    differentiate,
    divide,
    is_rows,
    mean_gradients,
    refuse_narrowing,
)
from fnets._engine.mixing import MIXES_EXAMPLES, has_batch_mates, mixes_examples, trials
from fnets._engine.packing import Shard, count_examples, join, on_host
from fnets._engine.replicas import Replicas, explaining_failures
from fnets._engine.runner import Runner, ShardResult, for_each_example
from fnets._engine.updates import apply_gradients, sparse_obstacle
