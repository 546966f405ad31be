"""The fields of a language model, and the parameters that follow from them."""

import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from fnets import layers, ops
from fnets.models._common import may_change
from fnets.models._pretrained import ACTIVATIONS
from fnets.runtime import expect_count, show_all

NORMS = {"layer": ops.layer_norm, "rms": layers.rms_norm}
PROJECTIONS = ("query", "key", "value", "output", "fc1", "fc2")


def _shape(*sizes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, np.float32)


class Architecture(nn.Module, kw_only=True):
    """`LanguageModel` explains the fields. A stack's parameters have a first axis of blocks."""

    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    positions: int
    activation: str = "silu"
    gated: bool = False
    norm: str = "rms"
    epsilon: float = 1e-5
    biases: tuple[str, ...] = ()
    head_norm: bool = False
    scales_scores: bool = True
    scales_output: bool = False
    tied: bool = True
    rotary_base: float | None = None
    rotary_factor: float = 1.0
    rotary_band: tuple[float, ...] = ()
    distance_buckets: int | None = None
    farthest: int = 128
    window: int | None = None
    encoder_depth: int = 0
    dropout: float = 0.0
    attention_dropout: float | None = None
    max_length: int | None = may_change(None)
    special_tokens: bool = may_change(False)
    model_type: str | None = may_change(None)
    source: str | None = may_change(None)
    revision: str | None = may_change(None)
    commit: str | None = may_change(None)

    def __post_init__(self) -> None:
        for field in ("biases", "rotary_band"):  # JSON gives them back as lists.
            object.__setattr__(self, field, tuple(getattr(self, field)))
        for field, known in (("activation", ACTIVATIONS), ("norm", NORMS)):
            if getattr(self, field) not in known:
                raise ValueError(f"{field} must be one of {show_all(list(known))}, but got {getattr(self, field)!r}.")
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide the {self.heads} heads, but is {self.kv_heads}.")
        if self.max_length is not None:
            expect_count(self.max_length, "LanguageModel", "'max_length'")
        if self.context > self.positions and self.distance_buckets is None:
            raise ValueError(f"This model has {self.positions:,} positions, so max_length cannot be {self.context:,}.")
        super().__post_init__()

    @property
    def context(self) -> int:
        """The most tokens that it reads."""
        return int(self.max_length or self.positions)

    @property
    def has_position_table(self) -> bool:
        return self.rotary_base is None and self.distance_buckets is None

    @nn.nowrap
    def _norm_shapes(self, *sizes: int) -> dict[str, Any]:
        if self.norm == "layer":
            return {"w": _shape(*sizes), "b": _shape(*sizes)}
        return {"w": _shape(*sizes)}

    @nn.nowrap
    def _stack_shapes(self, depth: int, *, has_memory: bool) -> dict[str, Any]:
        def projection(name: str, rows: int, columns: int) -> dict[str, Any]:
            if name in self.biases:
                return {"w": _shape(depth, rows, columns), "b": _shape(depth, columns)}
            return {"w": _shape(depth, rows, columns)}

        def attention() -> dict[str, Any]:
            return {
                "query": projection("query", self.width, self.heads * self.head_size),
                "key": projection("key", self.width, self.kv_heads * self.head_size),
                "value": projection("value", self.width, self.kv_heads * self.head_size),
                "output": projection("output", self.heads * self.head_size, self.width),
            }

        fc1_outputs = 2 * self.hidden if self.gated else self.hidden
        blocks = {
            "norm1": self._norm_shapes(depth, self.width),
            "attention": attention(),
            "norm2": self._norm_shapes(depth, self.width),
            "fc1": projection("fc1", self.width, fc1_outputs),
            "fc2": projection("fc2", self.hidden, self.width),
        }
        if self.head_norm:
            blocks |= {name: self._norm_shapes(depth, self.head_size) for name in ("query_norm", "key_norm")}
        if has_memory:
            blocks |= {"cross_norm": self._norm_shapes(depth, self.width), "cross_attention": attention()}
        stack = {"blocks": blocks, "norm": self._norm_shapes(self.width)}
        if self.distance_buckets is not None:
            stack["distances"] = {"w": _shape(self.distance_buckets, self.heads)}
        return stack

    @nn.nowrap
    def shapes(self) -> dict[str, Any]:
        """The tree of its parameters, with a `jax.ShapeDtypeStruct` for each."""
        shapes = {
            "words": {"w": _shape(self.vocab_size, self.width)},
            "decoder": self._stack_shapes(self.depth, has_memory=self.encoder_depth > 0),
        }
        if self.has_position_table:
            shapes["positions"] = {"w": _shape(self.positions, self.width)}
        if self.encoder_depth:
            shapes["encoder"] = self._stack_shapes(self.encoder_depth, has_memory=False)
        if not self.tied:
            shapes["output"] = {"w": _shape(self.vocab_size, self.width)}
        return shapes


def rotary_rates(net: Architecture) -> np.ndarray:
    """The rates of the rotary positions, divided by the `rotary_factor`.

    With a `rotary_band`, as in Llama 3, that slows only the rates that make few turns in the original context.
    """
    assert net.rotary_base is not None
    rates = ops.rotary_rates(net.rotary_base, net.head_size)
    kept = np.zeros_like(rates)
    if net.rotary_band:
        few, many, original_context = net.rotary_band
        kept = np.clip((rates * original_context / (2 * math.pi) - few) / (many - few), 0, 1)
    return (rates * kept + rates * (1 - kept) / net.rotary_factor).astype(np.float32)
