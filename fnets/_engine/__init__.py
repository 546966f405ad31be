"""The one engine under gradients, training and prediction: it packs batches, runs them on devices, and updates."""

from fnets._engine.bucketing import LearnedBuckets
from fnets._engine.devices import (
    choose_places,
    get_places,
    is_distributed,
    keep_memory,
    local_places,
    refuse_forked_process,
    start_backend,
)
from fnets._engine.gathering import WholeBatch, whole_batch
from fnets._engine.gradients import Differentiated, TracedLoss, differentiate, trace_loss
from fnets._engine.mixing import Independence, stand_in
from fnets._engine.objective import Objective, check_params, refuse_narrowing
from fnets._engine.packing import (
    PaddedSize,
    Piece,
    Shard,
    Shards,
    concatenate,
    count_examples,
    count_tokens,
    join,
    on_host,
    take,
)
from fnets._engine.prediction import Deferred, Predictor, Resident
from fnets._engine.processes import from_each_process, from_process, in_any_process
from fnets._engine.replicas import LOST_CONTACT, Replicas, computing_on, explaining_failures
from fnets._engine.requests import (
    LEAST_TOKENS,
    MOST_EXAMPLES_IN_A_REQUEST,
    MOST_TOKENS_IN_A_REQUEST,
    FixedBuckets,
    power_of_two,
)
from fnets._engine.runner import (
    MOST_PREDICTION_SHAPES,
    Runner,
    Running,
    ShardResult,
    for_each_example,
    weights_outside_tables,
)
from fnets._engine.sums import (
    Sums,
    dense_gradients,
    divide,
    entry_means,
    is_rows,
    mean_gradients,
    one_number_each,
    sum_entries,
    sum_real,
)
from fnets._engine.traits import Traits, traits_of
from fnets._engine.updates import apply_gradients, ask_optimizer, updates_rows
