"""How many additions of zeros a program's scatters pile on one place. On a GPU those wait for each other, for nothing.

That depends on the data, so the program runs, on a CPU, with a callback at each scatter. Padding is what adds zeros.
"""

import functools

import jax
import numpy as np
from jax import lax

from fnets._core import equations, inner_jaxprs
from fnets._core.compat import scan_sizes


def _is_scatter(equation):
    return equation.primitive.name == "scatter-add" and equation.outvars[0].aval.dtype.kind not in "iub"


def _note(found, equation, indices, updates):
    numbers, shape = equation.params["dimension_numbers"], equation.outvars[0].aval.shape
    is_zero = ~np.asarray(updates != 0).any(numbers.update_window_dims).reshape(-1)
    batches = np.indices(indices.shape[:-1])[list(numbers.scatter_indices_batching_dims)]
    places = np.concatenate([indices, np.moveaxis(batches, 0, -1)], -1).reshape(len(is_zero), -1)
    limits = [shape[axis] for axis in (*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims)]
    landing = places[is_zero & ((places >= 0) & (places < limits)).all(1)]
    most = np.unique(np.ravel_multi_index(landing.T, limits), return_counts=True)[1].max(initial=0)
    found.append((int(most), len(places), str(equation.source_info.name_stack)))


def _run(found, traced, *arguments):
    """Evaluate a jaxpr, and look inside the calls and the loops that hold a scatter."""
    jaxpr, values = traced.jaxpr if hasattr(traced, "consts") else traced, {}
    values.update(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(traced, "consts", ()), *arguments), strict=True))

    def read(variable):
        return variable.val if hasattr(variable, "val") else values[variable]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if _is_scatter(equation):
            jax.debug.callback(functools.partial(_note, found, equation), *operands[1:])
        if any(_is_scatter(one) for inner in inner_jaxprs(equation) for one in equations(inner)):
            results = _enter(functools.partial(_run, found), equation, operands)
        else:
            variables = [variable for variable in equation.invars if not hasattr(variable, "val")]
            alone = jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
            results = jax.core.eval_jaxpr(alone, [], *map(read, variables))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _enter(run, equation, operands):
    kind, params = equation.primitive.name, equation.params
    if kind == "cond":
        return lax.switch(operands[0], [functools.partial(run, branch) for branch in params["branches"]], *operands[1:])
    if kind == "while":
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(params["cond_jaxpr"], *operands[:split], *carry)[0],
            lambda carry: run(params["body_jaxpr"], *operands[split:end], *carry),
            operands[end:],
        )
    if kind == "scan":
        constants, carried = scan_sizes(equation)

        def step(carry, entries):
            results = run(params["jaxpr"], *operands[:constants], *carry, *entries)
            return results[:carried], results[carried:]

        start, entries = operands[constants : constants + carried], operands[constants + carried :]
        carry, stacked = lax.scan(step, start, entries, length=params["length"], reverse=params["reverse"])
        return [*carry, *stacked]
    return run(inner_jaxprs(equation)[0], *operands)


def worst_collision(function, arguments):
    """The most additions of zeros to one place, the additions of that scatter, and where it was traced."""
    found, traced = [(0, 0, "")], jax.make_jaxpr(function)(*arguments)
    jax.block_until_ready(jax.jit(functools.partial(_run, found, traced))(*jax.tree.leaves(arguments)))
    jax.effects_barrier()
    return max(found)
