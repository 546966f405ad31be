"""Finding the branches of a `cond` again, after `vmap` has turned it into selects.

Every branch then runs for every entry, and a check in it must count only for the entries that take it. JAX writes:

    taken = eq(index, number)                                    for each branch
    operand = select_n(taken, stop_gradient(operand), operand)   for each of its operands
    ...                                                          the branch, on those operands
    result = select_n(index, *results)
"""

from typing import Any

from fnets._core.compat import Equation, Jaxpr, unstable

Variable = Any


def branch_flags(jaxpr: Jaxpr) -> list[list[Variable]]:
    """For each equation, the variable `taken` of every branch that it lies in."""
    makers: dict[int, Equation] = {}
    branches_of: dict[int, dict[Variable, Variable]] = {}  # For a variable: each `taken`, with its `index`.

    def before(variable: Variable, primitive: str) -> Variable:
        maker = makers.get(id(variable))
        if maker is not None and maker.primitive.name == primitive:
            return maker.invars[0]
        return variable

    found = []
    for equation in jaxpr.eqns:
        branches: dict[Variable, Variable] = {}
        for variable in equation.invars:
            branches |= branches_of.get(id(variable), {})
        if equation.primitive.name == "select_n":
            chooser = before(equation.invars[0], "broadcast_in_dim")
            branches = {taken: index for taken, index in branches.items() if index is not chooser}
            index = before(chooser, "eq")
            cases = {id(before(case, "stop_gradient")) for case in equation.invars[1:]}
            if index is not chooser and len(cases) == 1 and not isinstance(index, unstable.Literal):
                branches[chooser] = index
        for variable in equation.outvars:
            makers[id(variable)] = equation
            branches_of[id(variable)] = branches
        found.append(list(branches))
    return found
