"""A linear function that brings its own transpose, for loops that JAX can run forwards but cannot transpose.

JAX's `linear_call` does the same, but has no rule for `vmap`, nor a derivative in the arrays that the map depends on.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core.compat import unstable

Arrays = list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Map:
    """The primitive's operands are an array like each output, then the fixed arrays, and then the inputs."""

    forward: Callable[[Arrays, Arrays], Arrays]
    transposed: Callable[[Arrays, Arrays], Arrays]
    output_count: int
    fixed_count: int

    def __repr__(self) -> str:
        return "linear"

    def split(self, operands: Sequence[Any]) -> tuple[Arrays, Arrays, Arrays]:
        first_input = self.output_count + self.fixed_count
        like = list(operands[: self.output_count])
        fixed = list(operands[self.output_count : first_input])
        return like, fixed, list(operands[first_input:])


def replaced(arrays: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> Arrays:
    """`arrays`, with `others` at these places."""
    by_place = dict(zip(places, others, strict=True))
    return [by_place.get(place, array) for place, array in enumerate(arrays)]


def derivative_along(
    function: Callable[[Arrays], Any], arrays: Sequence[Any], places: Sequence[int], tangents: Sequence[Any]
) -> Any:
    """The `jvp` of `function(arrays)`, where only the arrays at these places move."""
    moving = [arrays[place] for place in places]
    return jax.jvp(lambda moved: function(replaced(arrays, places, moved)), (moving,), (list(tangents),))[1]


def _apply(*operands: Any, linear: _Map) -> Arrays:
    _, fixed, inputs = linear.split(operands)
    return linear.forward(fixed, inputs)


def _output_types(*operands: Any, linear: _Map) -> Arrays:
    return linear.split(operands)[0]


def _differentiate(operands: Sequence[Any], tangents: Sequence[Any], *, linear: _Map) -> tuple[Arrays, Arrays]:
    places = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, unstable.ad.Zero)]
    moved = [tangents[place] for place in places]
    outputs = _primitive().bind(*operands, linear=linear)
    return outputs, derivative_along(lambda arrays: _apply(*arrays, linear=linear), operands, places, moved)


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Map) -> Arrays:
    like, fixed, inputs = linear.split(operands)
    gradients = linear.transposed(fixed, [unstable.ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    wanted = [d if unstable.ad.is_undefined_primal(x) else None for x, d in zip(inputs, gradients, strict=True)]
    return [None] * (len(like) + len(fixed)) + wanted


def _batch(batch: Any, operands: Sequence[Any], axes: Sequence[int | None], *, linear: _Map) -> tuple[Arrays, Arrays]:
    if all(axis is None for axis in axes):
        return _primitive().bind(*operands, linear=linear), [None] * linear.output_count
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    like, fixed, inputs = linear.split(operands)
    like_axes, fixed_axes, input_axes = linear.split([None if axis is None else 0 for axis in axes])
    like = [jax.lax.broadcast(x, [batch.size]) if axis is None else x for x, axis in zip(like, like_axes, strict=True)]
    vmap = functools.partial(jax.vmap, axis_size=batch.size, axis_name=batch.name)

    def transposed(fixed: Arrays, cotangents: Arrays) -> Arrays:
        gradients = vmap(linear.transposed, (fixed_axes, 0))(fixed, cotangents)
        return [d.sum(0) if axis is None else d for d, axis in zip(gradients, input_axes, strict=True)]

    batched = dataclasses.replace(linear, forward=vmap(linear.forward, (fixed_axes, input_axes)), transposed=transposed)
    return _primitive().bind(*like, *fixed, *inputs, linear=batched), [0] * linear.output_count


@functools.cache
def _primitive() -> Any:
    primitive = unstable.Primitive("fnets_linear_map")
    primitive.multiple_results = True
    primitive.def_impl(_apply)
    primitive.def_abstract_eval(_output_types)
    unstable.ad.primitive_jvps[primitive] = _differentiate
    unstable.ad.primitive_transposes[primitive] = _transpose
    batchers = getattr(unstable.batching, "fancy_primitive_batchers", {})  # Without that name, only vmap fails.
    batchers[primitive] = _batch
    unstable.mlir.register_lowering(primitive, unstable.mlir.lower_fun(_apply, multiple_results=True))
    return primitive


def linear_map(
    forward: Callable[[Any, Arrays], Arrays],
    transposed: Callable[[Any, Arrays], Arrays],
    fixed: Any,
    inputs: Arrays,
    like: Arrays,
) -> Arrays:
    """`forward(fixed, inputs)`, which is linear in the inputs, and whose transpose is `transposed(fixed, cotangents)`.

    Neither function may close over a traced value. `fixed` is a pytree, and `like` has the type of each output. Only
    the function that is needed is ever traced.
    """
    leaves, tree = jax.tree.flatten(fixed)
    linear = _Map(
        lambda leaves, inputs: forward(jax.tree.unflatten(tree, leaves), inputs),
        lambda leaves, cotangents: transposed(jax.tree.unflatten(tree, leaves), cotangents),
        output_count=len(like),
        fixed_count=len(leaves),
    )
    return _primitive().bind(*like, *leaves, *inputs, linear=linear)


def batched_like(arrays: Arrays, others: Any) -> Arrays:
    """`arrays`. Under `vmap`, each of them gets the batch's axis if any of them or of `others` has it.

    The outputs of `linear_map` do so too, and `vmap` needs a result to have that axis if its tangent will.
    """
    return linear_map(lambda _, inputs: inputs, lambda _, cotangents: cotangents, others, arrays, arrays)
