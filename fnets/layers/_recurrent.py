"""Recurrent layers, in one or both directions and to any depth."""

from dataclasses import KW_ONLY
from typing import Any, Literal, overload

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import ops
from fnets._core import Ragged, expect_array, expect_count, is_ragged, map_rows, one_per_sequence, sequence_width
from fnets.layers._basic import Dense, Layer


def _join(a: Any, b: Any) -> Any:
    def side_by_side(*rows: jax.Array) -> jax.Array:
        return jnp.concatenate(rows, -1)

    return a.map(side_by_side, b) if is_ragged(a) else side_by_side(a, b)


def _half(state: Any, number: int) -> Any:
    return jax.tree.map(
        lambda part: map_rows(part, lambda rows: jnp.split(rows, 2, -1)[number]), state, is_leaf=is_ragged
    )


class _Recurrent(Layer):
    features: int
    _: KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    depth: int = 1
    project: bool = True

    @nn.nowrap
    def _one_way(self, x: Ragged, initial: Any) -> tuple[Ragged, Any]:
        raise NotImplementedError

    @nn.nowrap
    def _operands(self, x: Ragged, gates: int) -> tuple[Ragged, jax.Array, jax.Array]:
        width = gates * self.features
        if self.project:
            x = Dense(width, use_bias=False, name="input")(x)
        elif x.row_shape != (width,):
            raise ValueError(
                f"{self._who}: with project=False the input must be {gates} * {self.features} = {width} wide, but is "
                f"{x.row_shape[0]}. Put a Dense({width}) before it, or leave project=True."
            )
        return x, self._matrix("w", self.features, width), self._zeros("b", width)

    @nn.nowrap
    def _state_parts(self, initial: Any) -> list[Any]:
        return [initial]

    @nn.nowrap
    def _check_state(self, initial: Any, x: Ragged) -> None:
        shape = ("sequences", self.features * (1 + self.bidirectional))
        for part in self._state_parts(initial):
            if part is not None:
                expect_array(one_per_sequence(part, x, self._who, "'initial'"), self._who, "'initial'", shape)

    @nn.nowrap
    def _part(self, name: str, **changes: Any) -> Any:
        return self.copy(parent=self, name=name, **changes)

    @overload
    def __call__(self, x: Ragged, initial: Any = None, *, return_state: Literal[False] = False) -> Ragged: ...
    @overload
    def __call__(self, x: Ragged, initial: Any = None, *, return_state: Literal[True]) -> tuple[Ragged, Any]: ...
    @nn.compact
    def __call__(self, x: Ragged, initial: Any = None, *, return_state: bool = False) -> Ragged | tuple[Ragged, Any]:
        sequence_width(x, self._who, "the input")
        expect_count(self.features, self._who, "'features'")
        if expect_count(self.depth, self._who, "'depth'") == 1 and initial is not None:
            self._check_state(initial, x)
        if self.bidirectional and self.reverse:
            raise ValueError(f"{self._who}: a bidirectional layer reads both ways already. Leave out reverse=True.")
        if self.depth > 1:
            if initial is not None and not (isinstance(initial, list) and len(initial) == self.depth):
                raise TypeError(f"{self._who}: 'initial' must be a list of {self.depth} states, one for each layer.")
            final: Any = []
            for number, start in enumerate(initial or [None] * self.depth):
                layer = self._part(f"layer{number}", depth=1, project=self.project or number > 0)
                x, state = layer(x, start, return_state=True)
                final.append(state)
        elif self.bidirectional:
            both = [
                self._part(name, bidirectional=False, reverse=bool(number))(
                    x, _half(initial, number), return_state=True
                )
                for number, name in enumerate(("forward", "backward"))
            ]
            x, final = jax.tree.map(_join, *both, is_leaf=is_ragged)
        else:
            x, final = self._one_way(x, initial)
        return (x, final) if return_state else x


class LSTM(_Recurrent):
    """An LSTM over a Ragged of vectors. It gives `[features]` for each token, and twice that if bidirectional.

    `layer(x, initial, return_state=True)` starts from a state and also returns the final one. A state is `(h, c)`, each
    with one row for each sequence and as wide as the output. With `depth` above 1 it is a list of those.

    Attributes:
        reverse: read each sequence from its end.
        depth: the number of layers in a stack.
        project: map the input to the four gates with `input.w`. Without, it must be `4 * features` wide already.
        peepholes: let the gates see the cell.
    """

    _: KW_ONLY
    peepholes: bool = False

    @nn.nowrap
    def _state_parts(self, initial: Any) -> list[Any]:
        if not (isinstance(initial, tuple | list) and len(initial) == 2):
            raise TypeError(f"{self._who}: 'initial' must be a pair (h, c). Give None for a part that starts at zero.")
        return list(initial)

    @nn.nowrap
    def _one_way(self, x: Ragged, initial: Any) -> tuple[Ragged, Any]:
        peepholes = self._zeros("peepholes", 3, self.features) if self.peepholes else None
        states, final = ops.dynamic_lstm(
            *self._operands(x, 4), peepholes=peepholes, initial=initial, reverse=self.reverse
        )
        return states[0], final


class GRU(_Recurrent):
    """A GRU, used as `LSTM` is. A state is one array, and input that is not projected is `3 * features` wide.

    Attributes:
        origin_mode: the update gate weighs the old state, rather than the candidate.
    """

    _: KW_ONLY
    origin_mode: bool = False

    @nn.nowrap
    def _one_way(self, x: Ragged, initial: Any) -> tuple[Ragged, Any]:
        return ops.dynamic_gru(
            *self._operands(x, 3), initial=initial, reverse=self.reverse, origin_mode=self.origin_mode
        )
