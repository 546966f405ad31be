"""Recurrent layers, in one or both directions and to any depth."""

from dataclasses import KW_ONLY
from typing import Any, Literal, overload

import flax.linen as nn
import jax
import jax.numpy as jnp

from fnets import ops
from fnets._core import (
    Activation,
    Ragged,
    RaggedOrArray,
    expect_array,
    map_rows,
    one_per_sequence,
    sequence_width,
    width_of,
)
from fnets.layers._basic import Dense, Layer
from fnets.runtime import expect_count, is_ragged


def _join(a: Any, b: Any) -> Any:
    def side_by_side(*rows: jax.Array) -> jax.Array:
        return jnp.concatenate(rows, -1)

    if is_ragged(a):
        return a.map(side_by_side, b)
    return side_by_side(a, b)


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
    gate_activation: Activation | None = None
    candidate_activation: Activation | None = None

    @nn.nowrap
    def _one_step(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        raise NotImplementedError

    @nn.nowrap
    def _layers(self, state: Any) -> list[tuple[Any, Any]]:
        """Each layer of a stack, with its state."""
        if state is None:
            state = [None] * self.depth
        if not (isinstance(state, list) and len(state) == self.depth):
            raise TypeError(f"{self._who}: the state must be a list of {self.depth} states, one for each layer.")
        return [
            (self._part(f"layer{number}", depth=1, project=self.project or number > 0), own)
            for number, own in enumerate(state)
        ]

    @nn.nowrap
    def _one_way(self, x: Ragged, initial: Any) -> tuple[Ragged, Any]:
        raise NotImplementedError

    @nn.nowrap
    def _operands(self, x: RaggedOrArray, gates: int) -> tuple[RaggedOrArray, jax.Array, jax.Array]:
        width = gates * self.features
        if self.project:
            x = Dense(width, use_bias=False, name="input")(x)
        found = width_of(x, self._who, "the input")
        if found != width:
            raise ValueError(
                f"{self._who}: with project=False the input must be {gates} * {self.features} = {width} wide, but is "
                f"{found}. Put a Dense({width}) before it, or leave project=True."
            )
        return x, self._matrix("w", self.features, width), self._zeros("b", width)

    @nn.nowrap
    def _state_parts(self, initial: Any) -> list[Any]:
        return [initial]

    @nn.nowrap
    def _check_state(self, initial: Any, x: Ragged) -> None:
        directions = 2 if self.bidirectional else 1
        shape = ("sequences", directions * self.features)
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
            final: Any = []
            for layer, start in self._layers(initial):
                x, state = layer(x, start, return_state=True)
                final.append(state)
        elif self.bidirectional:
            forward = self._part("forward", bidirectional=False, reverse=False)
            from_start = forward(x, _half(initial, 0), return_state=True)
            backward = self._part("backward", bidirectional=False, reverse=True)
            from_end = backward(x, _half(initial, 1), return_state=True)
            x, final = jax.tree.map(_join, from_start, from_end, is_leaf=is_ragged)
        else:
            x, final = self._one_way(x, initial)
        if return_state:
            return (x, final)
        return x

    @nn.compact
    def step(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        """The next state and the output `[..., features]`, for one token `x[..., width]`. A state of None is zeros.

        It has the parameters of a call on whole sequences, and can be a cell of `ops.sequence_scan`.
        """
        x = expect_array(x, self._who, "the input of a step")
        expect_count(self.features, self._who, "'features'")
        if self.bidirectional:
            raise ValueError(f"{self._who}: a bidirectional layer needs whole sequences, and cannot run in steps.")
        if expect_count(self.depth, self._who, "'depth'") == 1:
            return self._one_step(state, x)
        states = []
        for layer, own in self._layers(state):
            own, x = layer.step(own, x)
            states.append(own)
        return states, x


class LSTM(_Recurrent):
    """An LSTM over a Ragged of vectors. It gives `[features]` for each token, and twice that if bidirectional.

    `layer(x, initial, return_state=True)` starts from a state and also returns the final one. A state is `(h, c)`, each
    with one row for each sequence and as wide as the output. With `depth` above 1 it is a list of such pairs.

    Attributes:
        reverse: read each sequence from its end.
        depth: the number of layers in a stack.
        project: map the input to the four gates with `input.w`. Without, it must be `4 * features` wide already.
        peepholes: let the gates see the cell.
        gate_activation, candidate_activation, cell_activation: by default the sigmoid, tanh and tanh.
    """

    _: KW_ONLY
    peepholes: bool = False
    cell_activation: Activation | None = None

    @nn.nowrap
    def _state_parts(self, initial: Any) -> list[Any]:
        if not (isinstance(initial, tuple | list) and len(initial) == 2):
            raise TypeError(f"{self._who}: 'initial' must be a pair (h, c). Give None for a part that starts at zero.")
        return list(initial)

    @nn.nowrap
    def _options(self) -> dict[str, Any]:
        return {
            "peepholes": self._zeros("peepholes", 3, self.features) if self.peepholes else None,
            "gate_activation": self.gate_activation,
            "candidate_activation": self.candidate_activation,
            "cell_activation": self.cell_activation,
        }

    @nn.nowrap
    def _one_way(self, x: Ragged, initial: Any) -> tuple[Ragged, Any]:
        options = self._options()
        states, final = ops.dynamic_lstm(*self._operands(x, 4), initial=initial, reverse=self.reverse, **options)
        return states[0], final

    @nn.nowrap
    def _one_step(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        options = self._options()
        x, w, b = self._operands(x, 4)
        state = ops.lstm_unit(x, state, w, b, **options)
        return state, state[0]


class GRU(_Recurrent):
    """A GRU over a Ragged of vectors, with the calls and the shared attributes of `LSTM`.

    A state is one array, and input that is not projected is `3 * features` wide.

    Attributes:
        origin_mode: the update gate weighs the old state, rather than the candidate.
        gate_activation, candidate_activation: by default the sigmoid and tanh.
    """

    _: KW_ONLY
    origin_mode: bool = False

    @nn.nowrap
    def _options(self) -> dict[str, Any]:
        return {
            "origin_mode": self.origin_mode,
            "gate_activation": self.gate_activation,
            "candidate_activation": self.candidate_activation,
        }

    @nn.nowrap
    def _one_way(self, x: Ragged, initial: Any) -> tuple[Ragged, Any]:
        return ops.dynamic_gru(*self._operands(x, 3), initial=initial, reverse=self.reverse, **self._options())

    @nn.nowrap
    def _one_step(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        x, w, b = self._operands(x, 3)
        state = ops.gru_unit(x, state, w, b, **self._options())
        return state, state
