"""A pretrained language model as a net that `fit` tunes."""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import layers, ops
from fnets._core import (
    Ragged,
    aligned,
    capacity,
    expect_ragged,
    is_real,
    keep_rows,
    refuse,
    spoil_sequences,
    take_rows,
    vary,
    widen,
)
from fnets.models._language.architecture import Architecture
from fnets.models._language.files import LanguageFiles
from fnets.models._language.stack import (
    NO_KEYS,
    Layout,
    Memory,
    Sequences,
    block_of,
    distance_bias,
    final_states,
    normalised,
    output_table,
    read_block,
    with_positions,
)
from fnets.runtime import PathLike, describe

_WHO = "LanguageModel"
# The backward pass keeps the products with weights, and computes the norms, the activations and attention again.
_KEPT = jax.checkpoint_policies.save_only_these_names(layers.PROJECTED)


def _zeros(key: jax.Array, shapes: Any) -> Any:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)


class LanguageModel(Architecture, kw_only=True):
    """A pretrained GPT-2, Llama, Mistral, Qwen or T5, for the task "generate".

    Make one with `from_pretrained`, and tune it with `fit`. To use a model as it is, call `fnets.pretrained`.

    Given a Ragged of ids, it returns a Ragged with the logits `[vocab_size]` of the token after each. It adds no
    special tokens. T5 takes a tuple of the encoder's ids and the decoder's. Given also Raggeds of `positions` and
    `targets`, it returns the log-probability of each target after the token at that position, and computes no others.

    Attributes:
        max_length: the most tokens that it reads; by default its `positions`. Only T5 may have more than those.
        special_tokens: read a special token's spelling in the examples as that token, as T5's sentinels need.
        dropout, attention_dropout: in training, by default as in the model's files.
        source, revision, commit, model_type: as for `Encoder`.
        kv_heads, window, rotary_base: as in `ops.scaled_dot_product_attention`.
        rotary_factor, rotary_band: rotary positions turn more slowly by this factor. A band has Llama 3's
            `low_freq_factor`, `high_freq_factor` and original context.
        distance_buckets, farthest: T5's learned bias by the distance of two tokens. A model that has neither this nor
            rotary positions has a table of positions.
        norm: "layer" or "rms".
        biases: the projections that have one, among "query", "key", "value", "output", "fc1" and "fc2".
        head_norm: normalise each head of the queries and of the keys.
        scales_scores, scales_output: divide attention's scores by the root of `head_size`, and the last states by the
            root of `width`.
        tied: the embedding is also the output's table.
        encoder_depth: the blocks of an encoder, or 0. `depth` counts those of the decoder.
    """

    @classmethod
    def from_pretrained(cls, source: PathLike, *, revision: str | None = None, **fields: Any) -> Self:
        """The language model of a hub name or a folder, for `fit` to tune. `fields` are any attributes."""
        files = LanguageFiles(source, revision)
        published = files.fields()
        if "dropout" in fields:
            published.pop("attention_dropout", None)
        return cls(source=files.source, revision=revision, commit=files.commit, **published | fields)

    @nn.nowrap
    def _dropout_keys(self, count: int, train: bool) -> tuple[Any, ...]:
        """For each place where a block drops out, a key for each block."""
        if not (train and (self.dropout or self.attention_dropout)):
            return NO_KEYS
        return tuple(jax.random.split(self.make_rng("dropout"), (layers.KEYS, count)))

    @nn.nowrap
    def _states(self, params: Any, name: str, ids: Ragged, memory: Memory | None, train: bool) -> jax.Array:
        """The last block's `[capacity, width]`. The blocks run in a loop, so they are compiled only once."""
        stack = params[name]
        causal = name == "decoder"
        block = block_of(self, causal=causal, train=train)
        offsets = jnp.asarray(ids.offsets[0])
        positions = jnp.asarray(ops.sequence_positions(ids).values)
        layout = Layout(positions, Sequences(offsets), Sequences(offsets))
        bias = distance_bias(self, stack, causal=causal)

        def run_block(x: jax.Array, own: tuple[Any, Any]) -> tuple[jax.Array, None]:
            block_params, keys = own
            return read_block(self, block, block_params, bias, x, layout, memory, keys)[0], None

        vectors = ops.embedding(ids, params["words"]["w"], name="words")
        x = keep_rows(is_real(ids), with_positions(params, jnp.asarray(vectors.values), positions))
        if block.dropout:
            x = ops.dropout(x, block.dropout, self.make_rng("dropout"))
        depth = self.depth if causal else self.encoder_depth
        keys = self._dropout_keys(depth, train)
        kept = jax.checkpoint(run_block, prevent_cse=False, policy=_KEPT)
        return jax.lax.scan(kept, vary(x, stack, offsets, memory), (stack["blocks"], keys))[0]

    @nn.nowrap
    def _checked(self, ids: Any) -> list[Ragged]:
        """The encoder's ids, if it has an encoder, and the decoder's."""
        given = list(ids) if isinstance(ids, tuple) else [ids]
        if self.encoder_depth:
            count = 2
            takes = "a tuple of the encoder's ids and the decoder's"
        else:
            count = 1
            takes = "one Ragged of ids"
        if len(given) != count:
            raise TypeError(f"This {_WHO} takes {takes}, but got {describe(ids)}. Pass that.")
        given = [expect_ragged(own, _WHO, "'ids'", levels=1) for own in given]
        if given[0].offsets[0].shape != given[-1].offsets[0].shape:
            raise ValueError(
                f"{_WHO}: the encoder and the decoder have different numbers of sequences. Give a pair each."
            )
        return [self._within_context(own) for own in given]

    @nn.nowrap
    def _within_context(self, ids: Ragged) -> Ragged:
        lengths = jnp.asarray(ids.lengths)
        is_long = refuse(
            lengths > self.context,
            f"{_WHO}: sequence {{sequence}} has {{tokens}} tokens, but the context holds {self.context}. Shorten it.",
            lambda at: {"sequence": at, "tokens": lengths[at]},
        )
        return spoil_sequences(ids, is_long)

    @nn.compact
    def __call__(
        self, ids: Any, positions: Ragged | None = None, targets: Ragged | None = None, *, train: bool = False
    ) -> Ragged:
        if self.is_initializing():
            for name, shapes in self.shapes().items():
                self.param(name, _zeros, shapes)
        params = self.variables["params"]
        *source, tokens = self._checked(ids)
        memory = None
        if source:
            encoded = self._states(params, "encoder", source[0], None, train)
            encoded = normalised(self, params["encoder"]["norm"], encoded)
            memory = Memory(encoded, Sequences(jnp.asarray(source[0].offsets[0])))
        states = Ragged(self._states(params, "decoder", tokens, memory, train), tokens.offsets)
        if positions is None and targets is None:
            last = states.map(lambda rows: final_states(self, params["decoder"]["norm"], rows))
            return ops.fc(last, output_table(params).T)
        return self._log_probabilities(params, states, positions, targets)

    @nn.nowrap
    def _log_probabilities(self, params: Any, states: Ragged, positions: Any, targets: Any) -> Ragged:
        targets = expect_ragged(targets, _WHO, "'targets'", levels=1)
        ops.check_labels(targets, self.vocab_size, _WHO)
        at = jnp.asarray(aligned(positions, targets, _WHO, "'positions'").values)
        starts = ops.sequence_expand_as(jnp.asarray(states.offsets[0])[:-1], targets).values
        lengths = ops.sequence_expand_as(jnp.asarray(states.lengths), targets).values
        is_outside = is_real(targets) & ((at < 0) | (at >= lengths))
        refuse(
            is_outside,
            f"{_WHO}: the position {{position}} is outside its sequence of {{tokens}} tokens. Positions count from 0.",
            lambda token: {"position": at[token], "tokens": lengths[token]},
        )
        ids = jnp.asarray(targets.values)
        is_wrong = is_outside | (is_real(targets) & ((ids < 0) | (ids >= self.vocab_size)))
        rows = take_rows(states.values, jnp.clip(starts + at, 0, capacity(states) - 1))
        logs = ops.token_log_probabilities(
            final_states(self, params["decoder"]["norm"], keep_rows(is_real(targets), rows)),
            output_table(params),
            jnp.clip(ids, 0, self.vocab_size - 1),
            jnp.asarray(targets.offsets[0])[-1],
            ops.current_tuning().logit_rows,
        )
        return Ragged(keep_rows(~is_wrong, widen(logs), jnp.nan), targets.offsets)
