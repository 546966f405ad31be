"""The README.md of a folder, which says how to run the model in it."""

import json

from fnets.models._pretrained.writing.base import Export

_TAGS = """\
from transformers import pipeline

tag = pipeline("token-classification", folder, aggregation_strategy="first")
entities = tag("A text.")"""

_SCORES = """\
from transformers import pipeline

score = pipeline("text-classification", folder, truncation=True, top_k=None)
scores = score([{example}])"""

_CROSS_ENCODER = """\
from sentence_transformers import CrossEncoder

scores = CrossEncoder(folder).predict([("A text.", "Another text.")]{options})"""

_SENTENCE_TRANSFORMER = """\
from sentence_transformers import SentenceTransformer

{results} = SentenceTransformer(folder).encode(["A text."])"""

_NO_AUTO_MODEL = """\
Transformers has no class with this head, so only Sentence Transformers loads the model. For
`AutoModelForSequenceClassification`, train with `Encoder.from_pretrained(name, transformers_head=True)`.
"""


def _program(export: Export, loader: str) -> str:
    if export.for_words:
        return _TAGS
    if loader == "CrossEncoder":
        options = ", apply_softmax=True" if export.last_step == "softmax" else ""
        return _CROSS_ENCODER.format(options=options)
    if loader == "SentenceTransformer":
        results = "scores" if export.labels else "embeddings"
        return _SENTENCE_TRANSFORMER.format(results=results)
    if export.notes.pairs:
        return _SCORES.format(example='{"text": "A text.", "text_pair": "Another text."}')
    return _SCORES.format(example='"A text."')


def model_card(export: Export, loader: str) -> bytes:
    """`loader` is the name of the class that loads the folder."""
    is_of_transformers = loader.startswith("AutoModel")
    library = "transformers" if is_of_transformers else "sentence-transformers"
    parts = [
        f"---\nlibrary_name: {library}\n---\n",
        f"fnets wrote this model for `{loader}`. `fnets.pretrained(folder)` reads it back.\n",
        f"With `folder` as the path of this folder:\n\n```python\n{_program(export, loader)}\n```\n",
    ]
    if export.labels and not is_of_transformers:
        parts.append(f"The columns of the scores are `{json.dumps(list(export.labels), ensure_ascii=False)}`.\n")
        parts.append(_NO_AUTO_MODEL)
    return "\n".join(parts).encode()
