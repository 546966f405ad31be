"""Run an fnets model on raw values with IREE, where there is neither JAX nor fnets.

    fnets stablehlo sentiment.fnets -o sentiment --capacity 512
    pip install iree-base-compiler iree-base-runtime safetensors tokenizers
    echo "A fine film." | python predict_with_iree.py sentiment

It reads a text a line and prints a JSON object a line. The first run compiles `model.vmfb` into the folder, and later
ones need only IREE's runtime. A tagger's text must have spaces between its words. For a model whose input is not a
text, a line is JSON; for one of several inputs, an object with each by name.
"""

import json
import math
import sys
import unicodedata
from pathlib import Path

import iree.runtime
import numpy as np
import safetensors.numpy
import tokenizers


class Input:
    """Turns a raw value into the arrays of one of the program's inputs, as docs/format.md describes."""

    def __init__(self, port, encoding, folder):
        self.name, self.kind, self.options, self.port = encoding["name"], encoding["kind"], encoding["options"], port
        if not all(isinstance(array["shape"][0], int) for array in port["arrays"]):
            raise ValueError("IREE needs fixed sizes. Write the folder again with --capacity N.")
        if self.kind in ("text", "words"):
            tokenizer = tokenizers.Tokenizer.from_file(str(folder / encoding["files"]["tokenizer.json"]))
            self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
        if self.kind == "category":
            categories = json.loads((folder / encoding["files"]["categories.json"]).read_bytes())
            self.known = {category: id for id, category in enumerate(categories, 1)}

    def ids(self, text):
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def word_ids(self, word):
        """A word's own ids, and those of its characters if the vocabulary has any."""
        find = self.tokenizer.token_to_id
        ids = self.ids(word) or [find("[UNK]") if find("<unk>") is None else find("<unk>")]
        if (other := find("CHAR:<unk>")) is not None:
            letters = (find("CHAR:" + letter) for letter in unicodedata.normalize("NFC", word))
            ids += [other if id is None else id for id in letters]
        return ids

    def encode(self, value):
        """The values of one example, and its offsets."""
        options = self.options
        if self.kind == "number":
            is_missing = value is None or math.isnan(value)
            scaled = 0 if is_missing else (value - options["mean"]) / options["scale"]
            return [[scaled, is_missing] if options["flags_missing"] else [scaled]], []
        if self.kind == "category":
            return [self.known.get("" if value is None else str(value).strip(), 0)], []
        if self.kind == "words":
            words = [self.word_ids(word) for word in value.split()]
            return [id for word in words for id in word], [[0, len(words)], np.cumsum([0, *map(len, words)])]
        if self.kind == "vectors":
            value = (np.reshape(value, (len(value), len(options["mean"]))) - options["mean"]) / options["scale"]
        elif self.kind == "characters":
            ids = {c: id for id, c in enumerate([*options["alphabet"], None, *options.get("added", "")])}
            value = [ids.get(c, ids[None]) for c in unicodedata.normalize("NFC", value)]
        elif self.kind == "text":
            value = self.ids(value)
        return value, [[0, len(value)]]

    def arrays(self, value):
        """Each padded to its size. Ids are given as the distinct ones, and each token's place among them."""
        values, offsets = self.encode(value)
        parts = [(values, 0)]
        if self.port["form"] == "ids":
            distinct, index = np.unique(values or [0], return_inverse=True)
            parts = [(distinct, distinct[0]), (index, 0)]
        parts += [(level, level[-1]) for level in offsets]
        for spec, (part, padding) in zip(self.port["arrays"], parts, strict=True):
            array = np.full(spec["shape"], padding, spec["dtype"])
            if len(part) > len(array):
                raise ValueError(f"The input has {len(values)} tokens, and the capacity is {len(array)}.")
            array[: len(part)] = part
            yield array


class Model:
    def __init__(self, folder):
        folder = Path(folder)
        self.signature = json.loads((folder / "signature.json").read_bytes())
        self.labels = json.loads((folder / "labels.json").read_bytes())
        kind = "words" if self.signature["task"] == "tag" else "text"
        one_text = [{"name": "ids", "kind": kind, "options": {}, "files": {"tokenizer.json": "tokenizer.json"}}]
        pairs = zip(self.signature["inputs"], self.signature.get("encodings", one_text), strict=True)
        self.inputs = [Input(port, encoding, folder) for port, encoding in pairs]
        self.takes_text = len(self.inputs) == 1 and self.inputs[0].kind in ("text", "words", "characters")

        source, compiled = folder / "model.mlir", folder / "model.vmfb"
        if not compiled.exists() or compiled.stat().st_mtime < source.stat().st_mtime:
            from iree.compiler import compile_file

            target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
            flags = [*target, "--iree-llvmcpu-target-cpu=host"]
            compiled.write_bytes(compile_file(str(source), input_type="stablehlo", extra_args=flags))
        config = iree.runtime.Config("local-sync")
        module = iree.runtime.VmModule.copy_buffer(config.vm_instance, compiled.read_bytes())
        self.main = iree.runtime.load_vm_module(module, config)["main"]
        stored = safetensors.numpy.load_file(folder / "weights.safetensors")
        self.weights = [iree.runtime.asdevicearray(config.device, stored[w["name"]]) for w in self.signature["weights"]]

    def run(self, example):
        values = [example] if len(self.inputs) == 1 else [example[one.name] for one in self.inputs]
        inputs = [array for one, value in zip(self.inputs, values, strict=True) for array in one.arrays(value)]
        *outputs, checks = (np.array(result.to_host()) for result in self.main(*self.weights, *inputs))
        for check, (failed, *numbers) in zip(self.signature["checks"], checks.tolist(), strict=False):
            if failed:
                message = check["message"]
                for field, number in zip(check["fields"], numbers, strict=False):
                    message = message.replace("{" + field + "}", str(number))
                raise ValueError(message)
        return outputs

    def predict(self, example):
        result, *offsets = self.run(example)
        if self.signature["task"] in ("generate", "transcribe"):  # The first hypothesis is the best.
            ids, *_, bounds = offsets[-3:] if self.signature["task"] == "generate" else (result, *offsets)
            return {"text": " ".join(self.signature["task_options"]["tokens"][id - 1] for id in ids[: bounds[1]])}
        if self.signature["task"] == "tag":
            return {"tags": [self.labels[number] for number in result[: offsets[0][1]]]}
        if self.signature["task"] == "regress":
            offset = np.reshape(self.signature["task_options"].get("offset", 0.0), -1)
            return {"value": (result[0] + offset).reshape(result[0].shape).tolist()}
        if self.signature["task"] == "embed":
            return {"embedding": result[0].tolist()}
        probabilities = dict(zip(self.labels, result[0].tolist(), strict=True))
        if self.signature["task"] == "multilabel":
            return {"labels": [label for label, p in probabilities.items() if p > 0.5], "probabilities": probabilities}
        return {"label": max(probabilities, key=probabilities.get), "probabilities": probabilities}


if __name__ == "__main__":
    model = Model(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(model.predict(line.rstrip("\n") if model.takes_text else json.loads(line))), flush=True)
