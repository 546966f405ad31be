"""MiniLM under ONNX Runtime in float32, from raw texts to unit vectors or to scores, for benchmarks/onnx_runtime.py."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
import tokenizers
from huggingface_hub import hf_hub_download

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@functools.cache
def reranker_weights():
    return safetensors.numpy.load_file(hf_hub_download(RERANKER, "model.safetensors"))


def graph_of(source):
    """Both models have one architecture, so the reranker is the embedder's graph with its own weights."""
    model = onnx.load(hf_hub_download(EMBEDDER, "onnx/model.onnx"))
    if source == RERANKER:
        weights = {name.removeprefix("bert."): array for name, array in reranker_weights().items()}
        for node in model.graph.node:
            layer = node.name.removeprefix("/").removesuffix("/MatMul").replace("/", ".")
            if node.op_type == "MatMul" and f"{layer}.weight" in weights:
                weights[node.input[1]] = weights[f"{layer}.weight"].T
        for tensor in model.graph.initializer:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    return model.SerializeToString()


@functools.cache
def loaded(source, max_length):
    settings = json.loads(Path(hf_hub_download(source, "tokenizer.json")).read_text())
    truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": truncation}))
    if hasattr(tokenizer, "compile"):  # From version 1.0 on.
        tokenizer = tokenizer.compile()
    return tokenizer, onnxruntime.InferenceSession(graph_of(source))


def padded(rows):
    longest = max(map(len, rows))
    return np.array([row + [0] * (longest - len(row)) for row in rows], np.int64)


def run(source, examples, batch_size, max_length, finish):
    """`finish(output, mask)` of each example, computed in batches of like length."""
    tokenizer, session = loaded(source, max_length)
    encodings = tokenizer.encode_batch(examples)
    rows = [encoding.ids for encoding in encodings]
    order = sorted(range(len(rows)), key=lambda number: len(rows[number]))
    results = {}
    for start in range(0, len(rows), batch_size):
        batch = order[start : start + batch_size]
        ids = padded([rows[number] for number in batch])
        types = padded([encodings[number].type_ids for number in batch])
        mask = (ids != 0).astype(np.int64)
        output = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})[0]
        results.update(zip(batch, finish(output, mask), strict=True))
    return np.stack([results[number] for number in range(len(rows))])


def embed(texts, batch_size, max_length):
    def summed(states, mask):
        return np.einsum("btw,bt->bw", states, mask.astype(np.float32))

    sums = run(EMBEDDER, texts, batch_size, max_length, summed)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def rerank(query, passages, batch_size, max_length):
    """The logit of each passage."""
    weights = reranker_weights()
    pairs = [(query, passage) for passage in passages]
    firsts = run(RERANKER, pairs, batch_size, max_length, lambda states, _: states[:, 0])
    # einsum starts no threads, which would compete with ONNX Runtime's.
    pooled = np.einsum("bi,oi->bo", firsts, weights["bert.pooler.dense.weight"]) + weights["bert.pooler.dense.bias"]
    return np.einsum("bi,i->b", np.tanh(pooled), weights["classifier.weight"][0]) + weights["classifier.bias"]
