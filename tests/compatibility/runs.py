"""A tiny training run on synthetic data for each built-in kind of model, through names that release 0.1 has.

Kept checkpoints resume only with the same data and settings, so a run that a release has recorded must never change.
"""

import json

import numpy as np
from safetensors.numpy import save_file

import fnets
from fnets import models, ops

CUES = {"neg": ["dull", "flat", "poor"], "pos": ["fine", "superb", "warm"], "so-so": ["fair", "mild", "plain"]}
FILLERS = ["the", "film", "was", "a", "plot", "and"]
WORDS = [*FILLERS, *(word for cues in CUES.values() for word in cues)]
QUESTIONS = ["the film was superb", "", "dull and flat and poor plot", "a zebra was fair", "warm"]
ID_QUESTIONS = [[0, 1, 2, 10], [], [6, 5, 7], [14]]


def labelled(count=60):
    def example(number):
        label = list(CUES)[number % 3]
        fillers = [FILLERS[(number * step) % 5 + step % 2] for step in range(1, 2 + number % 5)]
        return " ".join([*fillers, CUES[label][number // 3 % 3]]), label

    return [(f"{text} n{number}", label) for number, (text, label) in enumerate(map(example, range(count)))]


def with_several_labels():
    return [(text, [label, "film"] if "film" in text else [label]) for text, label in labelled()]


def tagged():
    tags = {word: f"B-{label}" for label, cues in CUES.items() for word in cues}
    return [{"words": text.split(), "tags": [tags.get(word, "O") for word in text.split()]} for text, _ in labelled()]


def as_ids():
    return [([WORDS.index(word) for word in text.split()[:-1]], label) for text, label in labelled()]


def write_bert(folder):
    """A BERT of one layer, as Transformers saves one."""
    vocabulary, width, hidden = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS], 8, 12
    matrices = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    matrices |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    matrices |= {"intermediate.dense": (hidden, width), "output.dense": (width, hidden), "output.LayerNorm": (width,)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in matrices.items()} | {"embeddings.LayerNorm": (width,)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    tables = {"word": len(vocabulary), "position": 16, "token_type": 2}
    shapes |= {f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    generator = np.random.RandomState(0)  # NumPy promises that this one's numbers never change.
    weights = {name: generator.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    config = {"model_type": "bert", "vocab_size": len(vocabulary), "max_position_embeddings": 16, "hidden_size": width}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": hidden}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    return folder


def _encoder(folder):
    return models.Encoder.from_pretrained(write_bert(folder / "bert"), dropout=0.0)


# Dropout's masks follow a batch's layout, which may change between releases, so no run drops out.
_SMALL = {"embedding": 4, "dense": 4, "dropout": 0.0}
RUNS = {
    "ngram": (lambda _: models.Ngram(), labelled),
    "ngram-multilabel": (lambda _: models.Ngram(), with_several_labels),
    "bow": (lambda _: models.BOW(**_SMALL, hidden=4), labelled),
    "bow-ids": (lambda _: models.BOW(**_SMALL, hidden=4), as_ids),
    "cnn": (lambda _: models.CNN(**_SMALL, hidden=4), labelled),
    "lstm": (lambda _: models.LSTM(**_SMALL, hidden=4), labelled),
    "gru": (lambda _: models.GRU(**_SMALL, hidden=4), labelled),
    "attention": (lambda _: models.Attention(**_SMALL, heads=2, head_size=2), labelled),
    "tagger": (lambda _: models.Tagger(embedding=4, filters=2, hidden=4, dropout=0.0, word_dropout=0.0), tagged),
    "encoder": (_encoder, labelled),
}


def train(name, folder, **options):
    """Three epochs, with checkpoints in `folder / "run"`. The validation split is the model's default."""
    module, data = RUNS[name]
    rate = {} if name.startswith("ngram") else {"learning_rate": 0.02}
    settings = {"epochs": 3, "batch_size": 16, "devices": 1, "progress": False, "checkpoints": folder / "run"}
    return fnets.fit(module(folder), data(), **settings, **rate, **options)


def answers(model):
    questions = ID_QUESTIONS if model.tokenizer is None else QUESTIONS
    if model.task == "tag":
        return model.predict(questions)
    return (model.embed if model.task == "embed" else model.probabilities)(questions).tolist()


def function(params, ids, scale):
    vectors = ops.embedding(ids, params["table"])
    return {"vectors": vectors, "greatest": ops.sequence_pool(vectors, "max") * scale[:, None]}
