"""The tuned kernels under the operators. Each has a plain twin in the tests."""

from fnets.ops._kernels.attention import tiled_attention
from fnets.ops._kernels.closures import Closure, pull_back, trace_closure
from fnets.ops._kernels.dropout import MASK_DRAWN, survivors
from fnets.ops._kernels.finite import Side
from fnets.ops._kernels.fused import fused_attention, suits_cudnn
from fnets.ops._kernels.linear_recurrence import solve_recurrence
from fnets.ops._kernels.ngrams import (
    SPELLED,
    WAYS,
    add_weighted_rows,
    character_keys,
    find,
    first_rows_product,
    ngram_keys,
    ngram_rows,
    place,
    rank_in_runs,
    spelling_of,
    sum_ngrams,
)
from fnets.ops._kernels.pages import Pages, paged_attention, write_pages
from fnets.ops._kernels.pairs import Partners, Tiles, best_rows, log_sum_exp_of_pairs, sum_of_pairs
from fnets.ops._kernels.recurrence import Cell, Rows, recur
from fnets.ops._kernels.search import (
    Candidates,
    FinishedHypotheses,
    Search,
    Tasks,
    best_candidates,
    largest,
    normalisers,
)
from fnets.ops._kernels.spans import Spans, one_span_attention, span_attention
from fnets.ops._kernels.tuning import CPU_TOKENS_WORTH_SPLITTING, Tuning, by_tokens, current_tuning, tuned_for
from fnets.ops._kernels.vocabulary import token_log_probabilities
