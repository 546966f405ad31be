"""Compiling a stored program with IREE, for one shape. It is imported only when it is used."""

import re
from collections.abc import Sequence
from pathlib import Path

import iree.compiler
import numpy as np

from fnets._core import Weights
from fnets._export.artifact import Artifact
from fnets._export.rewriting import fixed_module
from fnets._export.simplifying import simplified
from fnets.runtime import ENTRY, PROCESSORS, WEIGHTS_SCOPE, Shape, dtype_named, iree_runtime

_TARGET = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
# With data tiling, a program lays its matrices out for the processor when it starts. Evaluating constants then crashes
# the compiler. So does --iree-opt-level=O2, which puts the result of a scatter on the stack.
_PLAIN = ("--iree-opt-const-eval=false",)
_TILED = (*_PLAIN, "--iree-opt-data-tiling", "--iree-opt-experimental-early-data-tiling")
_BARE = {"strip_debug_ops": True, "strip_source_map": True}
_ERROR = re.compile(r"error: (.{1,200})")


def write_weights(artifact: Artifact, path: Path) -> None:
    """IREE's archive of parameters, in which each weight is known by its number."""
    index = iree_runtime().ParameterIndex()
    arrays = Weights(artifact.weights()).arrays.values()
    for number, (spec, array) in enumerate(zip(artifact.signature.weights, arrays, strict=True)):
        flat = np.ascontiguousarray(array, dtype_named(spec.dtype)).reshape(-1)
        index.add_buffer(str(number), flat.view(np.uint8))
    path.touch()  # IREE would make a file that other users cannot read.
    index.create_archive_file(str(path))


def _signless(kind: str) -> str:
    """IREE's globals have no unsigned types."""
    return re.sub(r"ui(\d+)>$", r"i\1>", kind)


def _entry(weights: Sequence[str], inputs: Sequence[str], results: Sequence[str]) -> str:
    """MLIR for a function of the inputs alone, which calls `main` with the stored weights. The lists are of types."""
    declarations = []
    body = []
    for number, kind in enumerate(weights):
        stored = _signless(kind)
        parameter = f'#flow.parameter.named<"{WEIGHTS_SCOPE}"::"{number}">'
        declarations.append(f"util.global private @weight{number} = {parameter} : {stored}")
        if stored == kind:
            body.append(f"%weight{number} = util.global.load immutable @weight{number} : {kind}")
        else:
            body.append(f"%stored{number} = util.global.load immutable @weight{number} : {stored}")
            body.append(f"%weight{number} = stablehlo.bitcast_convert %stored{number} : ({stored}) -> {kind}")
    parameters = ", ".join(f"%input{number}: {kind}" for number, kind in enumerate(inputs))
    operands = [f"%weight{number}" for number in range(len(weights))]
    operands += [f"%input{number}" for number in range(len(inputs))]
    returned = ", ".join(f"%result{number}" for number in range(len(results)))
    result_types = ", ".join(results)
    call_type = f"({', '.join([*weights, *inputs])}) -> ({result_types})"
    body.append(f"{returned} = func.call @main({', '.join(operands)}) : {call_type}")
    body.append(f"return {returned} : {result_types}")
    return "\n".join([*declarations, f"func.func public @{ENTRY}({parameters}) -> ({result_types}) {{", *body, "}"])


def module_for(artifact: Artifact, shape: Shape) -> str:
    """The program in this shape, as MLIR that reads its weights from `write_weights`' archive."""
    signature = artifact.signature
    sizes = dict.fromkeys(signature.capacities, shape.capacity) | {"batch": shape.slots}
    if shape.words:
        sizes |= {f"{port.name}_level1": shape.words for port in signature.inputs}
    text, _ = fixed_module(artifact, "cpu", signature.at(sizes))
    main = simplified(text)
    count = len(signature.weights)
    entry = _entry(main.arguments[:count], main.arguments[count:], main.results)
    return f"module @module {{\n{entry}\n{main.functions}\n}}"


def compile_module(module: str, processor: str) -> bytes:
    """IREE's bytecode with the machine code. Raises ValueError with the compiler's reason."""
    target = [*_TARGET, f"--iree-llvmcpu-target-cpu={PROCESSORS[processor].llvm_name}"]
    for options in (_TILED, _PLAIN):
        try:
            return iree.compiler.compile_str(module, input_type="stablehlo", extra_args=[*target, *options], **_BARE)
        except iree.compiler.CompilerToolError as error:
            found = _ERROR.search(str(error))
    if found is None:
        raise ValueError("its compiler crashed")
    raise ValueError(found[1])
