"""Writes families.json. Run it where Transformers is installed: python -m tests.models.record_families"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.models import family_cases as cases


def loaded(auto, folder):
    model, about = auto.from_pretrained(folder, output_loading_info=True)
    assert all(name.startswith("pooler.") for name in about["missing_keys"]), about
    return model.eval()


def states(folder, kind):
    """Of one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(cases.write(folder, kind))
    batch = tokenizer(cases.TEXTS, padding=True, truncation=True, max_length=cases.LIMIT, return_tensors="pt")
    found = loaded(transformers.AutoModel, folder)(**batch).last_hidden_state
    return found[batch["attention_mask"].bool()][:: cases.STRIDE]


def padding(folder, kind):
    """The mean state of each text that spells out the padding token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(cases.write(folder, kind))
    model = loaded(transformers.AutoModel, folder)
    batches = [tokenizer(text, return_tensors="pt") for text in cases.SPELLED_PADDING]
    return torch.cat([model(**batch).last_hidden_state.mean(1) for batch in batches])


def scores(folder, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(cases.write(folder, kind, "Sequence"))
    sides = map(list, zip(*cases.PAIRS, strict=True))
    batch = tokenizer(*sides, padding=True, truncation=True, max_length=cases.PAIR_LIMIT, return_tensors="pt")
    return loaded(transformers.AutoModelForSequenceClassification, folder)(**batch).logits


def tags(folder, kind):
    """The logits of each word's first piece."""
    cases.write(folder, kind, "Token", labels=("z", "a", "m"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    batch = tokenizer(cases.SENTENCE, is_split_into_words=True, return_tensors="pt")
    logits = loaded(transformers.AutoModelForTokenClassification, folder)(**batch).logits[0]
    return logits[[batch.word_ids().index(word) for word in range(len(cases.SENTENCE))]]


def main():
    lines = [f'"versions": {json.dumps({package.__name__: package.__version__ for package in (transformers, torch)})}']
    for kind in cases.KINDS:
        for run in (states, padding, scores, tags):
            with tempfile.TemporaryDirectory() as folder:
                rows = run(Path(folder), kind).tolist()
            lines.append(f'"{kind} {run.__name__}": {[[round(value, 6) for value in row] for row in rows]}')
    Path(__file__).with_name("families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
