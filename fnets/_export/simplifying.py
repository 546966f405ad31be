"""Simplifying a program of fixed sizes for IREE, whose host waits at every barrier and at every trip round a loop."""

from typing import Any, NamedTuple

from fnets._core import unstable
from fnets._export.rewriting import operations

ir = unstable.ir

_MOST_TRIPS = 4  # Of a loop that is written out. A search among a few sequences has no more.


def _remove_barriers(module: Any) -> None:
    """They only steer XLA."""
    for barrier in operations(module, "stablehlo.optimization_barrier"):
        for result, operand in zip(barrier.results, barrier.operands, strict=True):
            result.replace_all_uses_with(operand)
        barrier.erase()


def _maker(value: Any, name: str) -> Any:
    """The operation that made the value, if it is the StableHLO operation of this name."""
    if isinstance(value.owner, ir.Block) or value.owner.name != f"stablehlo.{name}":
        return None
    return value.owner


def _constant(value: Any) -> int | None:
    """The value of an int32 scalar, if that is plain to see."""
    if str(value.type) != "tensor<i32>":
        return None
    constant = _maker(value, "constant")
    if constant is not None:
        return ir.DenseIntElementsAttr(constant.attributes["value"])[0]
    maker = _maker(value, "subtract") or _maker(value, "count_leading_zeros")
    if maker is None:
        return None
    numbers = [number for number in map(_constant, maker.operands) if number is not None and number >= 0]
    if len(numbers) < len(maker.operands):
        return None
    if maker.name == "stablehlo.subtract":
        return numbers[0] - numbers[1]
    return 32 - numbers[0].bit_length()


def _trips(loop: Any) -> int | None:
    """How often the loop runs, if it counts up by one from a constant to a constant."""
    condition, body = (region.blocks[0] for region in loop.regions)
    test = _maker(list(condition.operations)[-1].operands[0], "compare")
    if test is None or "LT" not in str(test.attributes["comparison_direction"]):
        return None
    carried = list(condition.arguments)
    returned = list(body.operations)[-1].operands
    counter, end = test.operands
    if counter not in carried:
        return None
    place = carried.index(counter)
    step = _maker(returned[place], "add")
    if step is None or step.operands[0] != body.arguments[place] or _constant(step.operands[1]) != 1:
        return None
    if end in carried:
        end_place = carried.index(end)
        if returned[end_place] != body.arguments[end_place]:
            return None
        end = loop.operands[end_place]
    first = _constant(loop.operands[place])
    last = _constant(end)
    if first is None or last is None:
        return None
    return max(last - first, 0)


def _copy_of_body(loop: Any, carried: list[Any]) -> list[Any]:
    """Put one trip before the loop, and return what that trip carries on."""
    body = loop.regions[1].blocks[0]
    copies = dict(zip(body.arguments, carried, strict=True))

    def use_copies(operation: Any) -> Any:
        for number, operand in enumerate(operation.operands):
            operation.operands[number] = copies.get(operand, operand)
        return ir.WalkResult.ADVANCE

    *steps, ending = body.operations
    for step in steps:
        copy = step.operation.clone(ir.InsertionPoint(loop))
        copy.operation.walk(use_copies)
        copies.update(zip(step.results, copy.results, strict=True))
    return [copies.get(value, value) for value in ending.operands]


def _unroll_short_loops(module: Any) -> None:
    for loop in operations(module, "stablehlo.while"):  # The inner ones come first.
        trips = _trips(loop)
        if trips is None or trips > _MOST_TRIPS:
            continue
        carried = list(loop.operands)
        for _ in range(trips):
            carried = _copy_of_body(loop, carried)
        for result, value in zip(loop.results, carried, strict=True):
            result.replace_all_uses_with(value)
        loop.erase()


def _tidy(module: Any) -> None:
    """Among other things, it drops the branches that the sizes rule out."""
    unstable.passmanager.PassManager.parse("builtin.module(canonicalize,cse,symbol-dce)").run(module.operation)


class Simplified(NamedTuple):
    """The MLIR of a program's functions, and the types of its `main`, which is private so that another can call it."""

    functions: str
    arguments: list[str]
    results: list[str]


def simplified(text: str) -> Simplified:
    """From the text of `fixed_module`."""
    with unstable.mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        _remove_barriers(module)
        _tidy(module)
        _unroll_short_loops(module)
        _tidy(module)
        main = ir.SymbolTable(module.operation)["main"]
        main.attributes["sym_visibility"] = ir.StringAttr.get("private")
        functions = "\n".join(map(str, module.body.operations))
        return Simplified(functions, list(map(str, main.type.inputs)), list(map(str, main.type.results)))
