"""Run an fnets model on raw text with IREE, where there is neither JAX nor fnets.

    fnets stablehlo sentiment.fnets -o sentiment --capacity 512
    pip install iree-base-compiler iree-base-runtime safetensors tokenizers
    echo "A fine film." | python predict_with_iree.py sentiment

It reads a text a line and prints a JSON object a line. The first run compiles `model.vmfb` into the folder, and later
ones need only IREE's runtime. A tagger's text must have spaces between its words.
"""

import json
import sys
import unicodedata
from pathlib import Path

import iree.runtime
import numpy as np
import safetensors.numpy
import tokenizers


class Model:
    def __init__(self, folder):
        folder = Path(folder)
        self.signature = json.loads((folder / "signature.json").read_bytes())
        self.labels = json.loads((folder / "labels.json").read_bytes())
        self.sizes = [array["shape"][0] for array in self.signature["inputs"][0]["arrays"]]
        if not all(isinstance(size, int) for size in self.sizes):
            raise ValueError("IREE needs fixed sizes. Write the folder again with --capacity N.")
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0 on.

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

    def run(self, ids, *offsets):
        """One call: the distinct ids, each token's place among them, and the offsets, each filled up to its size."""
        if len(ids) > self.sizes[1]:
            raise ValueError(f"The text has {len(ids)} tokens, and the capacity is {self.sizes[1]}.")
        distinct, index = np.unique(ids or [0], return_inverse=True)
        parts = [(distinct, distinct[0]), (index, 0), *((level, level[-1]) for level in offsets)]
        inputs = [np.full(size, filler, np.int32) for size, (_, filler) in zip(self.sizes, parts, strict=True)]
        for array, (part, _) in zip(inputs, parts, strict=True):
            array[: len(part)] = part
        *outputs, checks = (np.array(result.to_host()) for result in self.main(*self.weights, *inputs))
        for check, (failed, *numbers) in zip(self.signature["checks"], checks.tolist(), strict=False):
            if failed:
                message = check["message"]
                for field, number in zip(check["fields"], numbers, strict=False):
                    message = message.replace("{" + field + "}", str(number))
                raise ValueError(message)
        return outputs[0]

    def predict(self, text):
        if len(self.sizes) == 3:
            ids = self.ids(text)
            result = self.run(ids, [0, len(ids)])
        else:
            words = [self.word_ids(word) for word in text.split()]
            result = self.run([id for word in words for id in word], [0, len(words)], np.cumsum([0, *map(len, words)]))
        if self.signature["task"] == "tag":
            return {"tags": [self.labels[number] for number in result[: len(text.split())]]}
        if self.signature["task"] == "embed":
            return {"embedding": result[0].tolist()}
        probabilities = dict(zip(self.labels, result[0].tolist(), strict=True))
        if self.signature["task"] == "multilabel":
            return {"labels": [label for label, p in probabilities.items() if p > 0.5], "probabilities": probabilities}
        return {"label": max(probabilities, key=probabilities.get), "probabilities": probabilities}


if __name__ == "__main__":
    model = Model(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(model.predict(line.rstrip("\n"))), flush=True)
