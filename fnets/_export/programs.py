"""From a Python function to stored StableHLO, and back to something that JAX can call.

A program is stored twice: in JAX's own envelope, which JAX reads for about six months, and bare, in a version of
StableHLO that older and newer compilers read alike.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnets._core import Checks, Nesting, Weights, equations, has_short_floats, is_key, run_checked, unstable
from fnets._export.signature import ArraySpec, Port, Signature, arrays_of
from fnets.ops import MASK_DRAWN, current_tuning, tuned_for
from fnets.runtime import first_line, is_ragged, rebuild

PROGRAMS = {"cpu": "cpu", "gpu": "cuda"}  # For each platform as users name it, what its stored program is called.
PLATFORMS = tuple(PROGRAMS)
_STABLEHLO_VERSION = "1.15.0"  # What the oldest JAX that fnets supports writes.


class NotExportable(ValueError):
    """JAX cannot trace or serialize the function with the sizes left open."""


def _portable(serialized: bytes) -> tuple[bytes, str]:
    """The module without its source locations, which name this machine's files, and its version of StableHLO."""

    with unstable.mlir.make_ir_context() as context:

        def stripped() -> Any:
            module = unstable.deserialize_portable_artifact(serialized, context)
            unstable.passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
            return module

        try:
            return unstable.serialize_portable_artifact(stripped(), _STABLEHLO_VERSION), _STABLEHLO_VERSION
        except jax.errors.JaxRuntimeError:  # It uses a newer operation, or another dialect.
            version = unstable.stablehlo.get_current_version()
            return unstable.serialize_portable_artifact(stripped(), version, True), version


def is_readable(module: bytes) -> bool:
    """Whether this JAX can parse the StableHLO. It starts no thread, which a forked process would wait for."""

    with unstable.mlir.make_ir_context() as context:
        context.enable_multithreading(False)
        try:
            unstable.deserialize_portable_artifact(module, context)
        except Exception:  # JAX promises nothing about how it refuses.
            return False
    return True


def export_programs(
    function: Callable[..., Any], weights: Weights, inputs: list[Port], platforms: Sequence[str], least_capacity: int
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest's entries and the parts for `function(weights, *inputs)`, traced anew for each platform."""
    specs = [ArraySpec.of(*pair) for pair in weights.arrays.items()]
    signature = Signature(specs, inputs, least_capacity=least_capacity)
    signature.check_limits()
    arguments = signature.abstract(signature.arguments)
    takes_a_key = any(spec.dtype == "uint32" and spec.shape[-1:] == [2] for port in inputs for spec in port.arrays)

    def flat(platform: str) -> Any:
        def main(*arrays: Any) -> list[Any]:
            rest = iter(arrays[len(signature.weights) :])
            tree = weights.tree_of(arrays[: len(signature.weights)])
            given = [port.assemble(rest) for port in inputs]
            with tuned_for(platform, is_stored=True):
                result, checks, _ = run_checked(lambda: function(tree, *given))
            nesting = Nesting(result, "result")
            signature.checks = list(checks.meanings)
            outputs = {name: x if is_ragged(x) else jnp.asarray(x) for name, x in nesting.flatten(result).items()}
            keys = [name for name, x in outputs.items() if is_key(x)]
            if keys:
                raise TypeError(f"the output '{keys[0]}' is a random key; return jax.random.key_data of it")
            signature.outputs = [Port.of(*pair) for pair in outputs.items()]
            signature.output_tree = nesting.outline
            return [*(array for x in outputs.values() for array in arrays_of(x)), checks.table]

        return jax.jit(main, keep_unused=True)

    programs = {}
    parts = {}
    for platform in platforms:
        try:
            jitted = flat(platform)
            jaxpr = jitted.trace(*arguments).jaxpr
            exported = jax.export.export(jitted, platforms=[platform])(*arguments)
        except Exception as error:  # Tracing runs the user's code, which may raise anything.
            if platform == "cpu":
                elsewhere = ""
            else:
                elsewhere = f" for {platform} (platforms=['cpu'] leaves that out)"
            raise NotExportable(f"JAX cannot export it{elsewhere}: {first_line(error)}") from error
        if not takes_a_key and any(equation.params.get("name") == MASK_DRAWN for equation in equations(jaxpr)):
            raise ValueError(
                "The function draws a dropout mask from a fixed key, but an artifact must be in evaluation mode. "
                "Call the model with train=False. To sample on purpose, take the key's data as an input."
            )
        if exported.nr_devices != 1 or exported.ordered_effects or exported.unordered_effects:
            raise ValueError(
                "An artifact is a pure function for one device. Save the function inside pmap, not pmap's."
            )
        module, version = _portable(exported.mlir_module_serialized)
        parts[f"{platform}.jax"] = bytes(dataclasses.replace(exported, mlir_module_serialized=module).serialize())
        parts[f"{platform}.stablehlo"] = module
        programs[platform] = {
            "stablehlo_version": version,
            "jax_calling_convention": exported.calling_convention_version,
            "short_floats": has_short_floats(jaxpr),
        }
    return {"signature": signature.to_json(), "programs": programs}, parts


def from_envelope(platform: str, signature: Signature, manifest: dict[str, Any], parts: dict[str, bytes]) -> Any:
    return jax.export.deserialize(bytearray(parts[f"{platform}.jax"]))


def from_stablehlo(platform: str, signature: Signature, manifest: dict[str, Any], parts: dict[str, bytes]) -> Any:
    """A new envelope, of this JAX's making, around the stored StableHLO."""
    count = len(signature.arguments)
    abstract = signature.abstract([*signature.arguments, *signature.results])
    stand_in = jax.jit(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in abstract[count:]], keep_unused=True)
    envelope = jax.export.export(stand_in, platforms=[platform])(*abstract[:count])
    module = parts[f"{platform}.stablehlo"]
    convention = manifest["programs"][platform]["jax_calling_convention"]
    return dataclasses.replace(envelope, mlir_module_serialized=module, calling_convention_version=convention)


class Program:
    """A stored program as a traceable function of `(weights, *inputs)`, with its checks."""

    def __init__(self, manifest: dict[str, Any], parts: dict[str, bytes], opener: Callable[..., Any]) -> None:
        self.signature = Signature.from_json(manifest["signature"])
        self.platforms = [platform for platform in PROGRAMS.values() if platform in manifest["programs"]]
        self._open = lambda platform: opener(platform, self.signature, manifest, parts)
        self._exported: dict[str, Any] = {}

    def exported(self, platform: str) -> Any:
        if platform not in self._exported:
            self._exported[platform] = self._open(platform)
        return self._exported[platform]

    def __call__(self, weights: Any, *inputs: Any) -> Any:
        leaves = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(weights)]
        wanted = self.signature.weights
        if [list(jnp.shape(leaf)) for leaf in leaves] != [spec.shape for spec in wanted]:
            raise ValueError("The weights no longer have the shapes with which they were saved. Load the file again.")
        leaves = [jnp.asarray(leaf).astype(spec.dtype) for leaf, spec in zip(leaves, wanted, strict=True)]
        exported = self.exported("cpu" if current_tuning().is_cpu else "cuda")
        given = (array for port, x in zip(self.signature.inputs, inputs, strict=True) for array in port.arrays_for(x))
        *arrays, table = exported.call(*leaves, *given)
        Checks(table, tuple(self.signature.checks)).repeat()
        rest = iter(arrays)
        return rebuild(self.signature.output_tree, {port.name: port.assemble(rest) for port in self.signature.outputs})

    def check_readable(self, platform: str) -> None:
        """Raise whatever JAX raises if it cannot open the program."""
        self.exported(platform).mlir_module()


class ProgramSet(dict[str, Program]):
    """The stored programs of a model that has several, by name. Each has the parts that start with its name."""

    def __init__(self, manifest: dict[str, Any], parts: dict[str, bytes], opener: Callable[..., Any]) -> None:
        for name, own in manifest["functions"].items():
            prefix = f"{name}."
            own_parts = {part.removeprefix(prefix): data for part, data in parts.items() if part.startswith(prefix)}
            self[name] = Program(own, own_parts, opener)
        self.platforms = list(manifest["programs"])

    def check_readable(self, platform: str) -> None:
        for program in self.values():
            program.check_readable(platform)
