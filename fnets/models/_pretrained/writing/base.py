"""What is to be written, and the two kinds of file that hold it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from fnets.models._pretrained.encoder import Encoder
from fnets.models._pretrained.notes import Notes
from fnets.runtime import Prompts, Tokenizer

Files = dict[str, bytes]
"""The contents of each file, by its path in the folder."""


@dataclasses.dataclass(frozen=True)
class Export:
    """A model in the terms of its `Encoder`.

    Attributes:
        params: float32 arrays by names such as "head.fc.w". A temperature or a scale is already in the last layer.
        labels: the name of each output; none if the model embeds.
        last_step: what turns the last layer's outputs into the model's scores.
        similarity: how embeddings are compared.
    """

    module: Encoder
    params: Mapping[str, np.ndarray]
    tokenizer: Tokenizer
    prompts: Prompts
    labels: Sequence[str]
    notes: Notes
    for_words: bool = False
    last_step: Literal["softmax", "sigmoid", "normalize"] | None = None
    similarity: str = "cosine"


def json_file(contents: Any) -> bytes:
    return (json.dumps(contents, indent=2, ensure_ascii=False) + "\n").encode()


def tensors_file(tensors: Mapping[str, np.ndarray]) -> bytes:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata={"format": "pt"})
