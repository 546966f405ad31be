"""Synthetic pretrained models. Nothing here needs fnets, so that `record_pretrained.py` can run without it."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "a", "Ann", "ann", "##s", "##ly", "."]
WIDTH, HIDDEN, POSITIONS = 8, 12, 8
LAYERS = {
    "bert": "encoder.layer.{}. attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
    "distilbert": "transformer.layer.{}. attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
}


class Folder:
    """A random model as Transformers saves one, and its twin in NumPy for one text at a time."""

    def __init__(self, path, kind="bert", head=None, labels=("neg", "pos"), depth=1, **config):
        self.path, self.kind, self.depth, rng = path, kind, depth, np.random.RandomState(0)
        shapes = {"embeddings.LayerNorm": (WIDTH,), "classifier": (len(labels), WIDTH)}
        shapes[self.pooler] = (WIDTH, WIDTH)
        for number in range(depth):
            sizes = [*[(WIDTH, WIDTH)] * 4, (WIDTH,), (HIDDEN, WIDTH), (WIDTH, HIDDEN), (WIDTH,)]
            shapes |= dict(zip(self.layers(number), sizes, strict=True))
        shapes = {f"{n}.weight": s for n, s in shapes.items()} | {f"{n}.bias": s[:1] for n, s in shapes.items()}
        rows, positions = config.get("vocab_size", len(WORDS)), config.get("max_position_embeddings", POSITIONS)
        tables = {"word": rows, "position": positions} | ({"token_type": 2} if kind == "bert" else {})
        shapes |= {f"embeddings.{name}_embeddings.weight": (size, WIDTH) for name, size in tables.items()}
        self.w = {name: rng.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}
        self.w |= {name: 1 + w / 3 for name, w in self.w.items() if name.lower().endswith("norm.weight")}
        path.mkdir(exist_ok=True)
        inside = f"{kind}." if head else ""
        save_file({n if "classifier" in n else inside + n: w for n, w in self.w.items()}, path / "model.safetensors")
        keys = "hidden_size num_hidden_layers num_attention_heads intermediate_size"
        keys = keys if kind == "bert" else "dim n_layers n_heads hidden_dim"
        common = {"model_type": kind, "vocab_size": len(WORDS), "max_position_embeddings": POSITIONS}
        common |= {"architectures": [f"BertFor{head}Classification" if head else "BertModel"]}
        common |= dict(zip(keys.split(), (WIDTH, depth, 2, HIDDEN), strict=True), id2label=dict(enumerate(labels)))
        self.write("config.json", common | config)
        (path / "vocab.txt").write_text("\n".join(WORDS) + "\n")

    @property
    def pooler(self):
        return "pooler.dense" if self.kind == "bert" else "pre_classifier"

    def write(self, name, contents):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(json.dumps(contents))

    def layers(self, number):
        block, *names = LAYERS[self.kind].split()
        return [block.format(number) + name for name in names]

    def dense(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w[f"{name}.bias"]

    def norm(self, x, name):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * self.w[f"{name}.weight"][None] + self.w[f"{name}.bias"][None]

    def states(self, ids):
        x = self.w["embeddings.word_embeddings.weight"][[2, *ids, 3]].astype(np.float64)
        x += self.w["embeddings.position_embeddings.weight"][: len(x)]
        x += self.w["embeddings.token_type_embeddings.weight"][:1] if self.kind == "bert" else 0
        x = self.norm(x, "embeddings.LayerNorm")
        for number in range(self.depth):
            *projections, output, norm1, fc1, fc2, norm2 = self.layers(number)
            heads = zip(*(np.split(self.dense(x, name), 2, 1) for name in projections), strict=True)
            x = self.norm(x + self.dense(np.hstack([softmax(q @ k.T / 2) @ v for q, k, v in heads]), output), norm1)
            wide = self.dense(x, fc1)
            x = self.norm(x + self.dense(wide * (1 + np.vectorize(math.erf)(wide / 2**0.5)) / 2, fc2), norm2)
        return x


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
