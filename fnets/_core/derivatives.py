"""Every derivative of a kernel, from its forward and its backward pass.

A loop whose trip count is data has a `jvp`, but no gradient. So a kernel brings a backward pass, which is such a loop
too. `jax.custom_vjp` would give the gradient and nothing else.

The rest follows from the symmetry of second derivatives. Let f have the Jacobian J, and the backward pass
B(x, c) = J(x)ᵀ c. Write H(x, c) t for the `jvp` of B in x along t. Then:

    the function     has, for the cotangent u, the gradients
    J(x) t           H(x, u) t for x, and B(x, u) for t
    B(x, c)          H(x, c) u for x, and J(x) u for c

So both are again kernels with a backward pass, and so on to any order. JAX only ever takes the `jvp` of a kernel's two
passes, and a first gradient runs each pass once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core.compat import unstable
from fnets._core.linear_maps import Arrays, batched_like, derivative_along, linear_map, replaced


@dataclasses.dataclass(frozen=True, eq=False)
class _Kernel:
    """The two passes on flat lists. Only floats have cotangents, and an integer has the gradient None."""

    forward: Callable[[Arrays, bool], tuple[Arrays, Any]]
    backward: Callable[[Arrays, Arrays, Any, Arrays], Arrays]

    def tangents(self, operands: Arrays, places: list[int], direction: Arrays) -> Arrays:
        """J(x) t, for a direction of the operands at these places."""
        return derivative_along(lambda x: _floats(self.forward(x, False)[0]), operands, places, direction)

    def gradients(self, operands: Arrays, cotangents: Arrays) -> Arrays:
        """B(x, c)"""
        results, saved = self.forward(operands, True)
        return self.backward(operands, results, saved, cotangents)

    def curvature(self, operands: Arrays, cotangents: Arrays, places: list[int], direction: Arrays) -> Arrays:
        """H(x, c) t"""
        return derivative_along(lambda x: self.gradients(x, cotangents), operands, places, direction)


def _has_derivative(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _places_of_floats(arrays: Arrays) -> list[int]:
    return [place for place, x in enumerate(arrays) if _has_derivative(x)]


def _floats(arrays: Arrays) -> Arrays:
    return [x for x in arrays if _has_derivative(x)]


def _at(arrays: Arrays, places: list[int]) -> Arrays:
    return [arrays[place] for place in places]


def _tangent_kernel(kernel: _Kernel, count: int, places: list[int]) -> _Kernel:
    """J(x) t. Its operands are the `count` operands of the kernel, and then a tangent for each of the places."""

    def forward(operands: Arrays, _: bool) -> tuple[Arrays, Any]:
        return kernel.tangents(operands[:count], places, operands[count:]), ()

    def backward(operands: Arrays, _results: Arrays, _saved: Any, cotangents: Arrays) -> Arrays:
        point = operands[:count]
        of_point = kernel.curvature(point, cotangents, places, operands[count:])
        return of_point + _at(kernel.gradients(point, cotangents), places)

    return _Kernel(forward, backward)


def _gradient_kernel(kernel: _Kernel, count: int, places: list[int]) -> _Kernel:
    """B(x, c) at the places. Its operands are the `count` operands of the kernel, and then the cotangents."""

    def forward(operands: Arrays, _: bool) -> tuple[Arrays, Any]:
        return _at(kernel.gradients(operands[:count], operands[count:]), places), ()

    def backward(operands: Arrays, _results: Arrays, _saved: Any, direction: Arrays) -> Arrays:
        point = operands[:count]
        of_point = kernel.curvature(point, operands[count:], places, direction)
        return of_point + kernel.tangents(point, places, direction)

    return _Kernel(forward, backward)


def _derivative(kernel: _Kernel, operands: Arrays, tangents: Arrays, results: Arrays, saved: Any) -> Arrays:
    """The tangents of the results. If JAX transposes them, that runs the backward pass on what was saved."""
    places = [place for place in _places_of_floats(operands) if not isinstance(tangents[place], unstable.SymbolicZero)]
    zeros = [unstable.SymbolicZero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not places or not _floats(results):
        return zeros
    count = len(operands)

    def forward(fixed: Any, direction: Arrays) -> Arrays:
        return _run(_tangent_kernel(kernel, count, places), fixed[0] + direction)

    def transposed(fixed: Any, cotangents: Arrays) -> Arrays:
        gradients = _at(kernel.backward(*lax.stop_gradient((*fixed, cotangents))), places)
        return _as_results_of(_gradient_kernel(kernel, count, places), fixed[0] + cotangents, gradients, ())

    moved = linear_map(forward, transposed, (operands, results, saved), _at(tangents, places), _floats(results))
    return replaced(zeros, _places_of_floats(results), moved)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_results_of(kernel: _Kernel, operands: Arrays, results: Arrays, saved: Any) -> Arrays:
    """`results`, which were computed without derivatives, with those of the kernel at these operands."""
    return batched_like(results, (operands, saved))


@functools.partial(_as_results_of.defjvp, symbolic_zeros=True)
def _as_results_of_jvp(kernel: _Kernel, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    operands, results, saved = primals
    return _as_results_of(kernel, *primals), _derivative(kernel, operands, tangents[0], results, saved)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(kernel: _Kernel, operands: Arrays) -> Arrays:
    return batched_like(kernel.forward(operands, False)[0], operands)


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(kernel: _Kernel, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    (operands,) = primals
    results, saved = kernel.forward(lax.stop_gradient(operands), True)
    return _as_results_of(kernel, operands, results, saved), _derivative(kernel, operands, tangents[0], results, saved)


def _flat_gradients(gradients: Any, operands: Any) -> Arrays:
    """One for each leaf of the operands: an array for floats, and None for the others."""

    def filled(gradient: Any, operand: Any) -> Any:
        if gradient is None:
            return jax.tree.map(lambda x: jnp.zeros_like(x) if _has_derivative(x) else x, operand)
        return gradient

    leaves = jax.tree.leaves(jax.tree.map(filled, gradients, operands, is_leaf=lambda gradient: gradient is None))
    return [gradient if _has_derivative(gradient) else None for gradient in leaves]


def with_derivatives(forward: Callable[..., tuple[Any, Any]], backward: Callable[..., Any], *operands: Any) -> Any:
    """The result of a kernel, with derivatives of any order in both modes. Operands and the result are pytrees.

    Args:
        forward: `forward(*operands, save)` gives the result, and what else the backward pass needs. If `save` is
            false, nothing reads the second part.
        backward: `backward(operands, result, saved, d_result)` gives a tuple with the gradient of each operand, or
            None for zeros. An integer stands for its own gradient, in `d_result` too.

    Neither pass may close over a traced value.
    """
    leaves, operand_tree = jax.tree.flatten(operands)
    result_tree: Any = None

    def flat_forward(leaves: Arrays, save: bool) -> tuple[Arrays, Any]:
        nonlocal result_tree
        result, saved = forward(*jax.tree.unflatten(operand_tree, leaves), save=save)
        results, result_tree = jax.tree.flatten(result)
        return results, saved

    def flat_backward(leaves: Arrays, results: Arrays, saved: Any, cotangents: Arrays) -> Arrays:
        operands = jax.tree.unflatten(operand_tree, leaves)
        d_result = result_tree.unflatten(replaced(results, _places_of_floats(results), cotangents))
        return _flat_gradients(backward(operands, result_tree.unflatten(results), saved, d_result), operands)

    results = _run(_Kernel(flat_forward, flat_backward), [jnp.asarray(leaf) for leaf in leaves])
    return result_tree.unflatten(results)
