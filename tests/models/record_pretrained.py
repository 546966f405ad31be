"""Writes pretrained.json. Run it where sentence-transformers is installed: python -m tests.models.record_pretrained"""

import json
import tempfile
from pathlib import Path

import sentence_transformers
import torch
import transformers

from tests.models import pretrained_cases as cases


def embeddings(folder):
    return sentence_transformers.SentenceTransformer(folder).encode(cases.TEXTS).tolist()


def ids(folder):
    batch = sentence_transformers.SentenceTransformer(folder).preprocess(cases.ODD_TEXTS)
    return [row[real.bool()].tolist() for row, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def head_outputs(folder):
    """The probabilities for each text, or the logits of each word's first piece."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if "Token" in transformers.AutoConfig.from_pretrained(folder).architectures[0]:
        batch = tokenizer(cases.SENTENCE, is_split_into_words=True, return_tensors="pt")
        logits = transformers.AutoModelForTokenClassification.from_pretrained(folder)(**batch).logits[0]
        return logits[[batch.word_ids().index(word) for word in range(len(cases.SENTENCE))]].tolist()
    batch = tokenizer(cases.TEXTS, padding=True, truncation=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**batch).logits.softmax(1).tolist()


def retrieved(folder):
    """The query's vector, each document's, and last the query's similarity to each document."""
    model = sentence_transformers.SentenceTransformer(folder)
    query = model.encode_query([cases.QUERY])
    documents = model.encode_document(cases.TEXTS)
    return [*query.tolist(), *documents.tolist(), *model.similarity(query, documents).tolist()]


def pair_scores(folder):
    """Logits for several labels become probabilities."""
    model = sentence_transformers.CrossEncoder(folder)
    scores = model.predict(cases.PAIRS, apply_softmax=isinstance(model.activation_fn, torch.nn.Identity))
    return scores.reshape(len(cases.PAIRS), -1).tolist()


def main():
    versions = {package.__name__: package.__version__ for package in (sentence_transformers, transformers, torch)}
    lines = [f'"versions": {json.dumps(versions)}']
    groups = [
        (cases.EMBEDDERS, embeddings),
        (cases.TOKENIZERS, ids),
        (cases.CLASSIFIERS, head_outputs),
        (cases.RETRIEVERS, retrieved),
        (cases.CROSS_ENCODERS, pair_scores),
    ]
    for group, run in groups:
        for name, files in group.items():
            with tempfile.TemporaryDirectory() as folder:
                rows = run(str(cases.write(Path(folder), files)))
            lines.append(f'"{name}": {[[round(value, 6) for value in row] for row in rows]}')
    Path(__file__).with_name("pretrained.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
