"""Rewriting stored StableHLO for compilers other than XLA, such as IREE. It is imported only when it is used."""

import dataclasses
import io
from typing import Any

import jax
import numpy as np

from fnets._core import unstable
from fnets._export.artifact import Artifact
from fnets._export.programs import from_stablehlo
from fnets._export.signature import ArraySpec, Signature
from fnets.runtime import dtype_named

ir = unstable.ir
mlir = unstable.mlir
stablehlo = unstable.stablehlo


def operations(module: Any, name: str) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == name:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _bounds(indices: Any, axis: int, limits: list[int]) -> Any:
    """A tensor like `indices` that holds the limit of each entry of an index vector, which lies along `axis`."""
    kind = indices.type
    limit: np.ndarray
    if axis < kind.rank:
        limit = np.array(limits)
        axes = [axis]
    else:  # Each index is a single number.
        limit = np.array(limits[0])
        axes = []
    constant = mlir.ir_constant(limit.astype(np.int32))
    constant = stablehlo.convert(ir.RankedTensorType.get(limit.shape, kind.element_type), constant)
    return stablehlo.broadcast_in_dim(kind, constant, axes)


def _clamp_gather(gather: Any) -> None:
    table, indices = gather.operands
    numbers = stablehlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"])
    window = list(ir.DenseI64ArrayAttr(gather.attributes["slice_sizes"]))
    limits = [table.type.shape[axis] - window[axis] for axis in numbers.start_index_map]
    low = _bounds(indices, numbers.index_vector_dim, [0] * len(limits))
    high = _bounds(indices, numbers.index_vector_dim, limits)
    gather.operands[1] = stablehlo.minimum(stablehlo.maximum(indices, low), high)


def _window_sizes(scatter: Any, numbers: Any) -> list[int]:
    """Along each axis of the operand, how many entries one index writes."""
    updates = scatter.operands[-1].type.shape
    sizes = iter(updates[axis] for axis in numbers.update_window_dims)
    single = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    return [1 if axis in single else next(sizes) for axis in range(scatter.operands[0].type.rank)]


def _guard_scatter(scatter: Any) -> None:
    """Give each operand one more window along each indexed axis, send stray indices there, and cut it off again."""
    numbers = stablehlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"])
    axes = list(numbers.scattered_dims_to_operand_dims)
    count = len(scatter.results)  # So many operands come before the indices.
    indices = scatter.operands[count]
    shape = list(scatter.operands[0].type.shape)
    window = _window_sizes(scatter, numbers)

    def bounds(limits: list[int]) -> Any:
        return _bounds(indices, numbers.index_vector_dim, [limits[axis] for axis in axes])

    nothing = [0] * len(shape)
    last = [size - written for size, written in zip(shape, window, strict=True)]
    is_before = stablehlo.compare(indices, bounds(nothing), stablehlo.ComparisonDirectionAttr.get("LT"))
    is_after = stablehlo.compare(indices, bounds(last), stablehlo.ComparisonDirectionAttr.get("GT"))
    scatter.operands[count] = stablehlo.select(stablehlo.or_(is_before, is_after), bounds(shape), indices)
    scatter.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)
    added = [written if axis in axes else 0 for axis, written in enumerate(window)]
    for number, result in enumerate(scatter.results):
        operand = scatter.operands[number]
        zero = stablehlo.convert(ir.RankedTensorType.get([], operand.type.element_type), mlir.ir_constant(np.int32(0)))
        scatter.operands[number] = stablehlo.pad(operand, zero, nothing, added, nothing)
        result.set_type(scatter.operands[number].type)
        cut = stablehlo.SliceOp(result, nothing, shape, [1] * len(shape))
        cut.operation.move_after(scatter)
        result.replace_all_uses_except(cut.result, cut.operation)


def _spell_out_bounds(module: Any) -> None:
    """StableHLO clamps a gather's stray index and drops a scatter's. IREE does neither, and touches stray memory."""
    for name, rewrite in (("stablehlo.gather", _clamp_gather), ("stablehlo.scatter", _guard_scatter)):
        for operation in operations(module, name):
            place = len(operation.results)
            indices = operation.operands[place]
            if 0 in indices.type.shape:
                continue
            with ir.InsertionPoint(operation), ir.Location.unknown():
                if indices.type.element_type.width < 32:  # A bound might not fit their type.
                    wide = ir.RankedTensorType.get(indices.type.shape, ir.IntegerType.get_signless(32))
                    operation.operands[place] = stablehlo.convert(wide, indices)
                rewrite(operation)
    module.operation.verify()


def open_module(artifact: Artifact, platform: str) -> str:
    with mlir.make_ir_context() as context:
        module = unstable.deserialize_portable_artifact(artifact.parts[f"{platform}.stablehlo"], context)
        for call in operations(module, "stablehlo.custom_call"):
            if ir.StringAttr(call.attributes["call_target_name"]).value == "shape_assertion":
                call.erase()
        return module.operation.get_asm(enable_debug_info=False)


def fixed_module(artifact: Artifact, platform: str, signature: Signature) -> tuple[str, Signature]:
    """The module for a signature whose arguments have fixed sizes, and that signature with its results fixed too."""
    exported = from_stablehlo(platform, artifact.signature, artifact.manifest, artifact.parts)
    arguments = (jax.ShapeDtypeStruct(spec.shape, dtype_named(spec.dtype)) for spec in signature.arguments)
    lowered = jax.jit(exported.call, keep_unused=True).trace(*arguments).lower(lowering_platforms=(platform,))
    results = iter(lowered.out_info)
    outputs = []
    for port in signature.outputs:
        arrays = [ArraySpec.of(spec.name, next(results)) for spec in port.arrays]
        outputs.append(port._replace(arrays=arrays))
    bytecode = io.BytesIO()
    lowered.compiler_ir().operation.write_bytecode(bytecode)  # type: ignore[union-attr]
    with mlir.make_ir_context():
        module = ir.Module.parse(unstable.refine_polymorphic_shapes(bytecode.getvalue(), enable_shardy=True))
        _spell_out_bounds(module)
        with ir.Location.unknown():
            module.operation.attributes["sym_name"] = ir.StringAttr.get("module")
        return str(module), dataclasses.replace(signature, outputs=outputs)
