"""MiniLM under ONNX Runtime as a team would ship it, for benchmarks/serving.py and bundles.py.

Run as a program with the folder of `prepare`, it embeds a line of standard input.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

SOURCE = "Xenova/all-MiniLM-L6-v2"


def prepare(folder):
    """Write the tokenizer, and the graph with its optimisations done ahead."""
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(SOURCE, "tokenizer.json"), folder / "tokenizer.json")
    settings = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(settings | {"padding": None}))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "model.onnx")
    onnxruntime.InferenceSession(hf_hub_download(SOURCE, "onnx/model.onnx"), options)


def embedder(folder, threads=0):
    """A function from one text to its unit vector. With 0 `threads`, ONNX Runtime takes every core."""
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # From version 1.0 on.
        tokenizer = tokenizer.compile()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        total = session.run(None, feed)[0][0].sum(0)
        return total / np.linalg.norm(total)

    return embed


if __name__ == "__main__":
    print(json.dumps({"embedding": embedder(sys.argv[1])(sys.stdin.readline().strip()).tolist()}), flush=True)
