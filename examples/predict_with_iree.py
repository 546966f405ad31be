"""Run an fnets model on raw values with IREE, where there is no JAX.

    fnets stablehlo sentiment.fnets -o sentiment --capacity 512
    pip install iree-base-compiler iree-base-runtime safetensors tokenizers
    pip install --no-deps PATH_TO_FNETS
    echo "A fine film." | python predict_with_iree.py sentiment

It reads a text a line and prints the objects of `fnets predict --json`. For a model whose input is not a text, a line
is JSON; for one of several inputs, an object with each by name. The first run compiles `model.vmfb` into the folder,
and later runs need only IREE's runtime.

`fnets.runtime` turns raw values into arrays and scores into answers. This file adds only the backend in between.
"""

import json
import sys
from pathlib import Path

import iree.runtime
import numpy as np
import safetensors.numpy

from fnets.runtime import HostModel, HostRagged, stored_inputs, stored_output


def arrays_of(port, example):
    """The program's arrays for one input of a batch of one example, each padded to its size."""
    if port["form"] == "dense":
        return [np.asarray(example, port["arrays"][0]["dtype"])]
    values = example.values[: example.offsets[-1][-1]]
    capacity = port["arrays"][0]["shape"][0]
    if len(values) > capacity:
        raise ValueError(f"The input has {len(values)} tokens, and the capacity is {capacity}.")
    parts = [(values, 0)]
    if port["form"] == "ids":  # The distinct ids, and each token's place among them.
        distinct, index = np.unique(values, return_inverse=True)
        parts = [(distinct, distinct[0] if len(distinct) else 0), (index, 0)]
    sequences = 1
    for offsets in example.offsets:
        parts.append((offsets[: sequences + 1], offsets[sequences]))
        sequences = offsets[sequences]
    arrays = []
    for spec, (part, padding) in zip(port["arrays"], parts, strict=True):
        array = np.full(spec["shape"], padding, spec["dtype"])
        array[: len(part)] = part
        arrays.append(array)
    return arrays


def joined(port, results):
    """One output for all examples, from each example's arrays."""
    if port["form"] == "dense":
        return np.concatenate([array for (array,) in results])
    all_values = []
    all_lengths = [[] for _ in port["arrays"][1:]]
    for values, *levels in results:
        count = 1
        for lengths, offsets in zip(all_lengths, levels, strict=True):
            lengths.extend(np.diff(offsets[: count + 1]))
            count = offsets[count]
        all_values.append(values[:count])
    return HostRagged.from_offsets(np.concatenate(all_values), *(np.cumsum([0, *own]) for own in all_lengths))


class IreeBackend:
    """From each encoded input to the scores. The program takes one example at a time."""

    def __init__(self, folder, signature):
        if not all(isinstance(array["shape"][0], int) for port in signature["inputs"] for array in port["arrays"]):
            raise ValueError("IREE needs fixed sizes. Write the folder again with --capacity N.")
        self.signature = signature
        source = folder / "model.mlir"
        compiled = folder / "model.vmfb"
        if not compiled.exists() or compiled.stat().st_mtime < source.stat().st_mtime:
            from iree.compiler import compile_file

            target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
            flags = [*target, "--iree-llvmcpu-target-cpu=host"]
            compiled.write_bytes(compile_file(str(source), input_type="stablehlo", extra_args=flags))
        config = iree.runtime.Config("local-sync")
        module = iree.runtime.VmModule.copy_buffer(config.vm_instance, compiled.read_bytes())
        self.main = iree.runtime.load_vm_module(module, config)["main"]
        stored = safetensors.numpy.load_file(folder / "weights.safetensors")
        self.weights = [iree.runtime.asdevicearray(config.device, stored[w["name"]]) for w in signature["weights"]]

    def run_one(self, inputs):
        """For each output, its arrays."""
        ports = zip(self.signature["inputs"], inputs, strict=True)
        arrays = [array for port, example in ports for array in arrays_of(port, example)]
        *results, checks = (np.array(result.to_host()) for result in self.main(*self.weights, *arrays))
        for check, (has_failed, *numbers) in zip(self.signature["checks"], checks.tolist(), strict=False):
            if has_failed:
                message = check["message"]
                for field, number in zip(check["fields"], numbers, strict=False):
                    message = message.replace("{" + field + "}", str(number))
                raise ValueError(message)
        return [[results.pop(0) for _ in port["arrays"]] for port in self.signature["outputs"]]

    def __call__(self, encoded):
        examples = [self.run_one([x[row : row + 1] for x in encoded]) for row in range(len(encoded[0]))]
        outputs = {}
        for number, port in enumerate(self.signature["outputs"]):
            outputs[port["name"].removeprefix("result.")] = joined(port, [example[number] for example in examples])
        return outputs.get("result", outputs)


def load(folder):
    """A model with the methods of `fnets.Model` that give answers, such as `predict` and `records`."""
    folder = Path(folder)
    signature = json.loads((folder / "signature.json").read_bytes())
    labels = json.loads((folder / "labels.json").read_bytes())
    encodings = signature["encodings"]
    files = [{name: (folder / file).read_bytes() for name, file in entry["files"].items()} for entry in encodings]
    output = stored_output(signature["task"], labels, signature["task_options"])
    return HostModel(stored_inputs(encodings, files), IreeBackend(folder, signature), output)


if __name__ == "__main__":
    model = load(sys.argv[1])
    takes_text = [one.name for one in model.inputs.values()] in (["text"], ["words"], ["characters"])
    for line in sys.stdin:
        example = line.rstrip("\n") if takes_text else json.loads(line)
        print(json.dumps(model.records([example])[0]), flush=True)
