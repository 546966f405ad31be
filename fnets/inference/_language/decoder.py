"""A language model's programs with their weights, on one device. They run block after block."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fnets._core import structure
from fnets.inference._language.layouts import Keys, Layout

Programs = Mapping[str, Callable[..., Any]]
"""By name, functions of some weights and of arrays, as `block_programs` gives them."""

Pages = tuple[jax.Array, jax.Array]
"""The keys and the values of one block."""

Keep = Callable[[int, jax.Array, jax.Array], None]
"""It is given a block's number, and the keys and the values of the rows."""


class Sizes(NamedTuple):
    """What the host must know of a model beside its weights. `start_id` begins a decoder that has an encoder."""

    kv_heads: int
    head_size: int
    start_id: int | None


def _blocks_of(stack: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Views of the stacked arrays, so nothing is copied."""
    leaves = jax.tree.leaves(stack["blocks"])
    tree = structure(stack["blocks"])
    shared = {"distances": stack["distances"]} if "distances" in stack else {}
    return [{"block": tree.unflatten(own), **shared} for own in zip(*map(np.asarray, leaves), strict=True)]


class Weights(NamedTuple):
    """The parameters in the parts that the programs take."""

    embedding: dict[str, Any]
    decoder: list[dict[str, Any]]
    head: dict[str, Any]
    encoder: list[dict[str, Any]]
    encoder_norm: dict[str, Any]

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Weights":
        encoder = []
        encoder_norm = {}
        if "encoder" in params:
            encoder = _blocks_of(params["encoder"])
            encoder_norm = params["encoder"]["norm"]
        return cls(
            embedding={name: params[name] for name in ("words", "positions") if name in params},
            decoder=_blocks_of(params["decoder"]),
            head={"norm": params["decoder"]["norm"], "table": params.get("output", params["words"])["w"]},
            encoder=encoder,
            encoder_norm=encoder_norm,
        )


class View(NamedTuple):
    """What a step sees of a cache.

    Attributes:
        owners: `[pages]`, the lane of each page.
        distances: `[pages, beam, slots]`, how far each slot's token lies behind each hypothesis's new token. It is
            negative for a slot that the hypothesis does not see.
    """

    owners: Any
    distances: Any


class Decoder:
    """Each method queues its programs, and returns arrays that may not be ready yet."""

    def __init__(self, programs: Programs, weights: Weights, sizes: Sizes, place: Any) -> None:
        self._programs = programs
        self._weights = weights
        self._place = place
        self.sizes = sizes
        self.depth = len(weights.decoder)
        self.has_encoder = bool(weights.encoder)

    def put(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self._place)

    def start_for(self, prompt: np.ndarray) -> np.ndarray:
        """The ids that the decoder reads before an answer: the prompt or, if an encoder reads that, the start token."""
        if self.has_encoder:
            return np.array([self.sizes.start_id], np.int32)
        return prompt

    def _embed(self, ids: np.ndarray, positions: np.ndarray) -> jax.Array:
        return self._programs["embed"](self._weights.embedding, ids, positions)

    def encode(self, layout: Layout) -> jax.Array:
        """The encoder's states, `[rows, width]`."""
        x = self._embed(layout.ids, layout.positions)
        arrays = self.put((layout.positions, layout.offsets))
        for block in self._weights.encoder:
            x = self._programs["encode"](block, x, *arrays)
        return self._programs["normalise"](self._weights.encoder_norm, x)

    def prefill(self, layout: Layout, keep: Keep) -> None:
        """Give `keep` the keys and the values that each block of the decoder attends to in these prompts."""
        if not self.has_encoder:
            self.read(layout, keep=keep)
            return
        states = self.encode(layout)
        for number, block in enumerate(self._weights.decoder):
            keep(number, *self._programs["remember"](block, states))

    def read(self, layout: Layout, memory: tuple[jax.Array, Keys] | None = None, keep: Keep | None = None) -> jax.Array:
        """The last block's `[rows, width]`, from one pass. `memory` has an encoder's states and who sees which."""
        x = self._embed(layout.ids, layout.positions)
        arrays = self.put([layout.positions, layout.offsets, *layout.keys])
        if memory is not None:
            states, seen = memory
            arrays += self.put([states, *seen])
        for number, block in enumerate(self._weights.decoder):
            x, keys, values = self._programs["read"](block, x, *arrays)
            if keep is not None:
                keep(number, keys, values)
        return x

    def store(self, pages: Pages, keys: jax.Array, values: jax.Array, slots: jax.Array) -> Pages:
        """The pages with a row in each of these slots. Their old arrays are gone."""
        return self._programs["store"]({}, *pages, keys, values, slots)

    def step(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        slots: np.ndarray,
        cache: tuple[list[Pages], View],
        memory: tuple[list[Pages], View] | None,
    ) -> jax.Array:
        """The last block's `[lanes * beam, width]` for one new token each, which also goes into its slot of the cache.

        Args:
            ids, slots: `[lanes * beam]`.
            positions: `[lanes]`.
        """
        x = self._embed(ids, np.repeat(positions, len(ids) // len(positions)))
        pages, view = cache
        arrays = self.put((positions, slots, *view))
        memory_view = () if memory is None else self.put(memory[1])
        for number, block in enumerate(self._weights.decoder):
            keys, values, attended = self._programs["attend"](block, *pages[number], x, *arrays)
            pages[number] = (keys, values)
            remembered = () if memory is None else (arrays[0], *memory[0][number], *memory_view)
            x = self._programs["finish"](block, x, attended, *remembered)
        return x

    def head(self, x: Any, tokens: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each row: its logits, their `logsumexp`, and the log-probability of its token."""
        return self._programs["head"](self._weights.head, self.put(x), tokens)
