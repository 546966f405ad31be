"""MiniLM under ONNX Runtime in float32, from raw texts to unit vectors, for benchmarks/onnx_runtime.py."""

import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download

SOURCE = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def loaded(max_length):
    settings = json.loads(Path(hf_hub_download(SOURCE, "tokenizer.json")).read_text())
    settings |= {"padding": None, "truncation": settings["truncation"] | {"max_length": max_length}}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings)).compile()
    return tokenizer, onnxruntime.InferenceSession(hf_hub_download(SOURCE, "onnx/model.onnx"))


def embed(texts, batch_size, max_length):
    """In batches of like length."""
    tokenizer, session = loaded(max_length)
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    order, vectors = sorted(range(len(rows)), key=lambda number: len(rows[number])), {}
    for start in range(0, len(rows), batch_size):
        batch = order[start : start + batch_size]
        ids = np.array([rows[number] + [0] * (len(rows[batch[-1]]) - len(rows[number])) for number in batch], np.int64)
        mask = (ids != 0).astype(np.int64)
        states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        vectors.update(zip(batch, np.einsum("btw,bt->bw", states, mask.astype(np.float32)), strict=True))
    sums = np.stack([vectors[number] for number in range(len(rows))])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
