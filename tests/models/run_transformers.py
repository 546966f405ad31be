"""Runs exported folders in Transformers and Sentence Transformers, in a Python that need not have fnets.

python run_transformers.py JOBS RESULTS. For each job, the results have what each way of loading its folder gave.
"""

import json
import re
import sys
import traceback
from pathlib import Path

import sentence_transformers
import torch
import transformers


def loaded(auto, folder):
    model, about = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(about.values()), about
    assert [type(model).__name__] == model.config.architectures
    return model.eval()


def sequence_classification(folder, examples):
    model = loaded(transformers.AutoModelForSequenceClassification, folder)
    is_for_pairs = isinstance(examples[0], list)
    sides = map(list, zip(*examples, strict=True)) if is_for_pairs else [examples]
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        *sides, padding=True, truncation=True, return_tensors="pt"
    )
    logits = model(**batch).logits
    problem = model.config.problem_type
    last_step = {"regression": torch.clone, "single_label_classification": torch.nn.Softmax(1)}
    found = {"AutoModel": last_step.get(problem, torch.sigmoid)(logits).tolist()}
    pipeline = transformers.pipeline("text-classification", folder, truncation=True, top_k=None)
    rows = pipeline([{"text": [a], "text_pair": [b]} for a, b in examples] if is_for_pairs else examples)
    by_label = [{entry["label"]: entry["score"] for entry in row} for row in rows]
    found["pipeline"] = [[row[label] for _, label in sorted(model.config.id2label.items())] for row in by_label]
    if is_for_pairs:
        found |= cross_encoder(folder, examples)
    return found


def token_classification(folder, examples):
    """The probabilities of each word's first piece."""
    model = loaded(transformers.AutoModelForTokenClassification, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(examples, is_split_into_words=True, padding=True, return_tensors="pt")
    probabilities = model(**batch).logits.softmax(-1)
    pipeline = transformers.pipeline("token-classification", folder, ignore_labels=[])
    found = {"AutoModel": [], "pipeline tags": []}
    for number, words in enumerate(examples):
        firsts = [batch.word_ids(number).index(word) for word in range(len(words))]
        found["AutoModel"] += probabilities[number, firsts].tolist()
        (tokens,) = pipeline([words], is_split_into_words=True, delimiter=" ")
        tags = {token["index"]: token["entity"] for token in tokens}
        found["pipeline tags"].append([tags[first] for first in firsts])
    return found


def cross_encoder(folder, examples):
    model = sentence_transformers.CrossEncoder(folder)
    has_softmax = model.config.problem_type == "single_label_classification"
    return {"CrossEncoder": model.predict(examples, apply_softmax=has_softmax).tolist()}


def sentence_transformer(folder, examples):
    model = sentence_transformers.SentenceTransformer(folder)
    loaded(transformers.AutoModel, Path(folder, json.loads(Path(folder, "modules.json").read_text())[0]["path"]))
    return {
        "SentenceTransformer": model.encode(examples).tolist(),
        "query": model.encode_query(examples).tolist(),
        "similarity": model.similarity_fn_name,
    }


def loads_as_a_classifier(folder):
    try:
        transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    except (OSError, ValueError):
        return False
    return True


RUNS = {
    "AutoModelForSequenceClassification": sequence_classification,
    "AutoModelForTokenClassification": token_classification,
    "CrossEncoder": cross_encoder,
    "SentenceTransformer": sentence_transformer,
}


@torch.inference_mode()
def run(folder, loader, examples):
    program = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    exec(program, {"folder": folder})
    return RUNS[loader](folder, examples) | {"loads as a classifier": loads_as_a_classifier(folder)}


def main(jobs, path):
    results = {}
    for name, job in json.loads(Path(jobs).read_text()).items():
        try:
            results[name] = run(**job)
        except Exception:  # The test of this job shows it.
            results[name] = {"error": traceback.format_exc()}
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
