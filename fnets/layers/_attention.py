"""Attention layers. All take a Ragged of vectors or a dense `[batch, time, width]`."""

from dataclasses import KW_ONLY
from typing import Any, Literal, overload

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets._core import LORA_DOWN, LORA_UP, Batch, Pooled, Ragged, RaggedOrArray, as_pooled, width_of
from fnets.layers._basic import Layer
from fnets.ops import Order, ScoreMod, attend
from fnets.runtime import expect_count


class Projection(Layer):
    """The parameters of one projection, under a name of their own, with any adapter that stands beside them."""

    @nn.compact
    def __call__(self, rows: int, columns: int, bias: bool = True) -> dict[str, jax.Array]:
        params = {"w": self._matrix("w", rows, columns)}
        if bias:
            params["b"] = self._zeros("b", columns)
        if self.has_variable("params", LORA_DOWN):
            params |= {name: self.get_variable("params", name) for name in (LORA_DOWN, LORA_UP)}
        return params


class _Attention(Layer):
    heads: int
    head_size: int
    _: KW_ONLY
    value_size: int | None = None
    features: int | None = None
    additive: bool = False
    dropout: float = 0.0

    @nn.nowrap
    def _attend(self, queries: Any, keys: Any, values: Any, order: Order, train: bool, return_weights: bool) -> Any:
        who = self._who
        heads = expect_count(self.heads, self._who, "'heads'")
        key_width = heads * expect_count(self.head_size, who, "'head_size'")
        if self.value_size is None:
            value_width = key_width
        else:
            value_width = heads * expect_count(self.value_size, who, "'value_size'")
        params = {
            "query": Projection(name="query")(width_of(queries, who, "the queries"), key_width),
            "key": Projection(name="key")(width_of(keys, who, "the keys"), key_width),
            "value": Projection(name="value")(width_of(values, who, "the values"), value_width),
        }
        if self.additive:
            params["score"] = Projection(name="score")(heads, self.head_size, bias=False)
        if self.features is not None:
            params["output"] = Projection(name="output")(value_width, expect_count(self.features, who, "'features'"))
        rate = self.dropout if train else 0.0
        key = self.dropout_key() if rate else None
        return attend(who, queries, keys, values, params, heads, order, rate, key, return_weights)


class MultiHeadAttention(_Attention):
    """Queries attend to the keys of their own sequence. Inputs may have any widths.

    The values default to the keys. See `ops.scaled_dot_product_attention` for the forms of input and of the weights,
    and for `score_mod`.

    Attributes:
        head_size: the size of a query and of a key in each head.
        value_size: the size of a value in each head; `head_size` by default.
        features: project the joined heads to this width. By default the result is `heads * value_size` wide.
        additive: score by `w · tanh(q + k)` rather than by the scaled dot product.
        causal: a query sees only the keys up to its own position.
        dropout: the share of weights to drop when `train` is true.
    """

    _: KW_ONLY
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        queries: RaggedOrArray,
        keys: Batch,
        values: Batch | None = None,
        *,
        train: bool = False,
        score_mod: ScoreMod | None = None,
        return_weights: bool = False,
    ) -> RaggedOrArray | tuple[RaggedOrArray, Ragged]:
        if values is None:
            values = keys
        return self._attend(queries, keys, values, Order(self.causal, score_mod=score_mod), train, return_weights)


class SelfAttention(_Attention):
    """Each token attends to its own sequence. It has the attributes of `MultiHeadAttention`, and two more.

    Attributes:
        window, rotary_base: as in `ops.scaled_dot_product_attention`.
    """

    _: KW_ONLY
    causal: bool = False
    window: int | None = None
    rotary_base: float | None = None

    @overload
    def __call__(
        self,
        x: RaggedOrArray,
        *,
        train: bool = False,
        score_mod: ScoreMod | None = None,
        return_weights: Literal[False] = False,
    ) -> RaggedOrArray: ...
    @overload
    def __call__(
        self, x: RaggedOrArray, *, train: bool = False, score_mod: ScoreMod | None = None, return_weights: Literal[True]
    ) -> tuple[RaggedOrArray, Ragged]: ...
    @nn.compact
    def __call__(
        self, x: RaggedOrArray, *, train: bool = False, score_mod: ScoreMod | None = None, return_weights: bool = False
    ) -> RaggedOrArray | tuple[RaggedOrArray, Ragged]:
        order = Order(self.causal, self.window, rotary_base=self.rotary_base, score_mod=score_mod)
        return self._attend(x, x, x, order, train, return_weights)


class AttentionPool(_Attention):
    """Pool each sequence into one row, by attention from a learned query `w`.

    It has the attributes of `MultiHeadAttention`, except `causal`.
    """

    @nn.compact
    def __call__(
        self, x: Batch, *, train: bool = False, return_weights: bool = False
    ) -> Pooled | tuple[Pooled, Ragged]:
        query = self._matrix("w", 1, width_of(x, self._who, "the input"))
        if isinstance(x, Ragged):
            count = x.offsets[-1].shape[0] - 1
            queries = as_pooled(jnp.broadcast_to(query, (count, query.shape[1])), x)
        else:
            queries = jnp.broadcast_to(query, (x.shape[0], query.shape[1]))
        return self._attend(queries, x, x, Order(), train, return_weights)
