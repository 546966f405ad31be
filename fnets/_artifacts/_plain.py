"""An artifact as a folder of standard files, for a compiler other than JAX's."""

import dataclasses
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import deserialize_portable_artifact, refine_polymorphic_shapes
from jax.interpreters.mlir import ir_constant, make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fnets._artifacts._archive import dtype_named, name_of, pack_arrays
from fnets._artifacts._artifact import Artifact, check_size
from fnets._artifacts._programs import PROGRAMS, first_line, from_stablehlo
from fnets._artifacts._saved_models import TOKENIZER
from fnets._artifacts._signature import Signature, Slot
from fnets._artifacts._trees import Weights
from fnets._files import PathLike, write_atomically
from fnets._inference._ladder import LEAST_TOKENS

_FORMAT, _VERSION = "fnets stablehlo", 1


def _operations(module: Any, name: str) -> list[Any]:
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
    limit, axes = (np.array(limits), [axis]) if axis < kind.rank else (np.array(limits[0]), [])
    constant = ir_constant(limit.astype(np.int32))
    constant = stablehlo.convert(ir.RankedTensorType.get(limit.shape, kind.element_type), constant)
    return stablehlo.broadcast_in_dim(kind, constant, axes)


def _clamp_gather(gather: Any) -> None:
    table, indices = gather.operands
    numbers = stablehlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"])
    window = list(ir.DenseI64ArrayAttr(gather.attributes["slice_sizes"]))
    limits = [table.type.shape[axis] - window[axis] for axis in numbers.start_index_map]
    low, high = (_bounds(indices, numbers.index_vector_dim, ends) for ends in ([0] * len(limits), limits))
    gather.operands[1] = stablehlo.minimum(stablehlo.maximum(indices, low), high)


def _guard_scatter(scatter: Any) -> None:
    """Give the operand one more entry along each indexed axis, send stray indices there, and cut it off again."""
    numbers = stablehlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"])
    axes = list(numbers.scattered_dims_to_operand_dims)
    if len(scatter.results) != 1 or set(axes) - set(numbers.inserted_window_dims):
        return
    (operand, indices, _), result = scatter.operands, scatter.result
    shape, element = list(operand.type.shape), operand.type.element_type
    low, high = (_bounds(indices, numbers.index_vector_dim, [shape[a] * top for a in axes]) for top in (0, 1))
    negative = stablehlo.compare(indices, low, stablehlo.ComparisonDirectionAttr.get("LT"))
    scatter.operands[1] = stablehlo.select(negative, high, stablehlo.minimum(indices, high))
    zero = stablehlo.convert(ir.RankedTensorType.get([], element), ir_constant(np.int32(0)))
    nothing = [0] * len(shape)
    scatter.operands[0] = stablehlo.pad(operand, zero, nothing, [int(a in axes) for a in range(len(shape))], nothing)
    result.set_type(scatter.operands[0].type)
    cut = stablehlo.SliceOp(result, nothing, shape, [1] * len(shape))
    cut.operation.move_after(scatter)
    result.replace_all_uses_except(cut.result, cut.operation)


def _spell_out_bounds(module: Any) -> None:
    """StableHLO clamps a gather's stray index and drops a scatter's. IREE does neither, and touches stray memory."""
    for name, rewrite in (("stablehlo.gather", _clamp_gather), ("stablehlo.scatter", _guard_scatter)):
        for operation in _operations(module, name):
            if operation.operands[1].type.element_type.width >= 32 and 0 not in operation.operands[1].type.shape:
                with ir.InsertionPoint(operation), ir.Location.unknown():
                    rewrite(operation)
    module.operation.verify()


def _open_module(artifact: Artifact, platform: str) -> str:
    with make_ir_context() as context:
        module = deserialize_portable_artifact(artifact.parts[f"{platform}.stablehlo"], context)
        for call in _operations(module, "stablehlo.custom_call"):
            if ir.StringAttr(call.attributes["call_target_name"]).value == "shape_assertion":
                call.erase()
        return module.operation.get_asm(enable_debug_info=False)


def _fixed_module(artifact: Artifact, platform: str, signature: Signature) -> tuple[str, Signature]:
    """The module for a signature whose arguments have fixed sizes, and that signature with its results fixed too."""
    exported = from_stablehlo(platform, artifact.signature, artifact.manifest, artifact.parts)
    arguments = (jax.ShapeDtypeStruct(slot.shape, dtype_named(slot.dtype)) for slot in signature.arguments)
    lowered = jax.jit(exported.call, keep_unused=True).trace(*arguments).lower(lowering_platforms=(platform,))
    results, bytecode = iter(lowered.out_info), io.BytesIO()
    outputs = [p._replace(slots=[Slot.of(slot.name, next(results)) for slot in p.slots]) for p in signature.outputs]
    lowered.compiler_ir().operation.write_bytecode(bytecode)  # type: ignore[union-attr]
    with make_ir_context():
        module = ir.Module.parse(refine_polymorphic_shapes(bytecode.getvalue(), enable_shardy=True))
        _spell_out_bounds(module)
        with ir.Location.unknown():
            module.operation.attributes["sym_name"] = ir.StringAttr.get("module")
        return str(module), dataclasses.replace(signature, outputs=outputs)


def _choose_sizes(signature: Signature, capacity: int | None, sizes: Mapping[str, int]) -> dict[str, int]:
    check_size("capacity", capacity, LEAST_TOKENS)
    for name, size in sizes.items():
        if name not in signature.symbols:
            found = ", ".join(signature.symbols) or "none"
            raise ValueError(f"The artifact has no size called {name!r} that can vary. Those that can: {found}.")
        check_size(name, size, LEAST_TOKENS if name in signature.capacities else 1)
    chosen = {"batch": 1} | dict.fromkeys(signature.capacities if capacity else (), capacity or 0) | dict(sizes)
    if missing := [name for name in signature.symbols if name not in chosen]:
        remedy = "a capacity" if missing[0] in signature.capacities else f"sizes={{'{missing[0]}': N}}"
        raise ValueError(f"To fix any size is to fix all, but '{missing[0]}' is left open. Give {remedy}.")
    return chosen


def _holds_an_export(folder: PathLike) -> bool:
    try:
        return json.loads(Path(folder, "signature.json").read_bytes())["format"] == _FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        return False


def write_stablehlo(
    path: PathLike,
    folder: PathLike,
    *,
    capacity: int | None = None,
    sizes: Mapping[str, int] | None = None,
    platform: str = "cpu",
) -> None:
    """Write an artifact out as `model.mlir`, `weights.safetensors` and `signature.json`, the calling convention.

    A model also gets `labels.json` and its `tokenizer.json`. IREE needs fixed sizes, which `capacity` gives.

    Args:
        capacity: fix the tokens of one call at this number, and the size "batch" at 1 unless `sizes` names it.
        sizes: numbers for the artifact's other symbolic sizes, such as `{"batch": 8}`.
        platform: whose program to write, "cpu" or "gpu".
    """
    artifact = Artifact.read(path)
    signature, arrays = artifact.signature, Weights(artifact.weights()).arrays
    if platform not in PROGRAMS:
        raise ValueError(f"platform must be 'cpu' or 'gpu', but got {platform!r}.")
    if f"{(program := PROGRAMS[platform])}.stablehlo" not in artifact.parts:
        raise ValueError(f"{name_of(path)} has no program for {platform!r}. Try 'cpu'.")
    fixed = capacity is not None or sizes or not signature.symbols
    if fixed:
        signature = signature.at(_choose_sizes(signature, capacity, sizes or {}))
    try:
        module, signature = (
            _fixed_module(artifact, program, signature) if fixed else (_open_module(artifact, program), signature)
        )
    except Exception as error:  # JAX promises nothing about how it refuses.
        raise ValueError(
            f"JAX {jax.__version__} cannot rewrite the StableHLO in {name_of(path)}: {first_line(error)}. Load it, "
            "save it again, and try the new file."
        ) from error
    convention = {"format": _FORMAT, "version": _VERSION, "entry": "main", **signature.to_json()}
    convention["checks_array"] = signature.results[-1]._asdict()
    weights = zip(signature.weights, arrays.values(), strict=True)
    files = {
        "model.mlir": module.encode(),
        "weights.safetensors": pack_arrays({s.name: a.astype(dtype_named(s.dtype), copy=False) for s, a in weights}),
    }
    with artifact.reading():
        if about := artifact.manifest.get("model"):
            convention |= {key: about[key] for key in ("task", "task_options")}
            files["labels.json"] = json.dumps(about["labels"]).encode()
            if TOKENIZER in artifact.parts:
                files[TOKENIZER] = artifact.parts[TOKENIZER]
    files["signature.json"] = json.dumps(convention, indent=1).encode()
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(f"Cannot make the folder '{folder}': {error.strerror}. Choose another place.") from None
    if _holds_an_export(folder):  # In any other folder, files of these names are the user's own.
        for name in {TOKENIZER, "labels.json"} - set(files):
            Path(folder, name).unlink(missing_ok=True)
    for name, data in files.items():
        with write_atomically(Path(folder, name)) as file:
            file.write(data)
