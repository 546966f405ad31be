"""Pure functions on Ragged batches. All work under `jit`, `grad`, `vmap` and export."""

from fnets.ops._attention import attend, check_fused_length, multi_head_attention, scaled_dot_product_attention
from fnets.ops._conv import sequence_conv
from fnets.ops._crf import crf_decoding, crf_marginals, linear_chain_crf
from fnets.ops._ctc import ctc_decoding, ctc_loss
from fnets.ops._dense import activate, dropout, fc, layer_norm, named
from fnets.ops._embedding import embedding, padding_row
from fnets.ops._indices import sequence_argsort, sequence_segment_sum, sequence_take, sequence_top_k
from fnets.ops._kernels import (
    CPU_TOKENS_WORTH_SPLITTING,
    MASK_DRAWN,
    SPELLED,
    WAYS,
    Pages,
    Tuning,
    add_weighted_rows,
    by_tokens,
    character_keys,
    current_tuning,
    find,
    first_rows_product,
    ngram_keys,
    ngram_rows,
    paged_attention,
    place,
    rank_in_runs,
    spelling_of,
    sum_ngrams,
    token_log_probabilities,
    tuned_for,
    write_pages,
)
from fnets.ops._linear_scan import linear_scan
from fnets.ops._losses import check_labels, cross_entropy
from fnets.ops._order import Order, ScoreMod, rotary_rates, rotate
from fnets.ops._pairs import pair_reduce
from fnets.ops._pool import sequence_pool, sequence_softmax
from fnets.ops._rearrange import (
    lod_reset,
    sequence_concat,
    sequence_enumerate,
    sequence_erase,
    sequence_expand,
    sequence_expand_as,
    sequence_flatten,
    sequence_mask,
    sequence_positions,
    sequence_reshape,
    sequence_reverse,
    sequence_select,
    sequence_shift,
    sequence_slice,
)
from fnets.ops._recurrent import dynamic_gru, dynamic_lstm, gru_unit, lstm_unit
from fnets.ops._scan import sequence_scan
from fnets.ops._search import Hypotheses, beam_search, greedy_search, sampling_search
from fnets.ops._stepwise import KeyValueCache, StaticSequence

__all__ = [
    "Hypotheses",
    "KeyValueCache",
    "StaticSequence",
    "beam_search",
    "crf_decoding",
    "crf_marginals",
    "cross_entropy",
    "ctc_decoding",
    "ctc_loss",
    "dropout",
    "dynamic_gru",
    "dynamic_lstm",
    "embedding",
    "fc",
    "greedy_search",
    "gru_unit",
    "layer_norm",
    "linear_chain_crf",
    "linear_scan",
    "lod_reset",
    "lstm_unit",
    "multi_head_attention",
    "named",
    "pair_reduce",
    "sampling_search",
    "scaled_dot_product_attention",
    "sequence_argsort",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_erase",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_flatten",
    "sequence_mask",
    "sequence_pool",
    "sequence_positions",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scan",
    "sequence_segment_sum",
    "sequence_select",
    "sequence_shift",
    "sequence_slice",
    "sequence_softmax",
    "sequence_take",
    "sequence_top_k",
]
