"""From the parameters of an `Encoder` to the tensors of its family, by the table that also reads them."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets.models._pretrained.families import Config, Family
from fnets.models._pretrained.names import POSITIONS, SECOND_TEXT, TABLES

Tensors = dict[str, np.ndarray]


def _by_stored_name(params: Mapping[str, np.ndarray], family: Family, config: Config, for_words: bool) -> Tensors:
    slices: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for parameter, array in params.items():
        if parameter == SECOND_TEXT:
            continue
        if parameter == POSITIONS:
            array = np.pad(array, ((family.first_position(config), 0), (0, 0)))
        if parameter not in TABLES:
            array = array.T
        name, number, _ = family.stored_as(parameter, for_words=for_words)
        slices[name][number] = array
    return {name: _joined(own) for name, own in slices.items()}


def _joined(slices: Mapping[int, np.ndarray]) -> np.ndarray:
    if len(slices) == 1:  # A table of words is too large to copy for nothing.
        return slices[0]
    return np.concatenate([slices[number] for number in sorted(slices)])


def _bias_flags(tensors: Tensors, family: Family) -> dict[str, bool]:
    """fnets trains every bias, even one that the published model lacks. The config.json then has to ask for it."""
    flags = dict.fromkeys(family.bias_flags.values(), False)
    for name, tensor in tensors.items():
        flag = family.bias_flag(name)
        if flag is not None and tensor.any():
            flags[flag] = True
    return flags


def stored_weights(
    params: Mapping[str, np.ndarray], family: Family, config: Config, *, for_words: bool
) -> tuple[Tensors, dict[str, Any]]:
    """The tensors of model.safetensors, and the settings that config.json needs for them.

    Args:
        params: those of the encoder, and those of the head if it is the family's own.
    """
    width = config[family.sizes["width"]]
    tensors = _by_stored_name(params, family, config, for_words)
    settings: dict[str, Any] = _bias_flags(tensors, family)
    unset = [flag for flag, is_set in settings.items() if not is_set]
    tensors = {name: tensor for name, tensor in tensors.items() if family.bias_flag(name) not in unset}
    if family.token_types is not None:  # Type 0 is part of the positions.
        zeros = np.zeros((1, width), np.float32)
        tensors[family.token_types] = np.concatenate([zeros, params.get(SECOND_TEXT, zeros)])
        settings["type_vocab_size"] = 2
    head = {family.stored_as(name, for_words=for_words).name for name in params if name.startswith("head.")}
    if not head:
        return tensors | _idle_pooler(family, width), settings
    # A head's layer gets the prefix too if the class without a head also has it, as BERT's pooler does.
    outside = {name for name in head if name.rpartition(".")[0] != family.idle_pooler}
    prefixed = {}
    for name, tensor in tensors.items():
        prefix = "" if name in outside else family.prefix
        prefixed[prefix + name] = tensor
    return prefixed, settings


def _idle_pooler(family: Family, width: int) -> Tensors:
    """The identity. Without it, Transformers would draw that layer at random and ask the user to train the model."""
    if family.idle_pooler is None:
        return {}
    return {
        f"{family.idle_pooler}.weight": np.eye(width, dtype=np.float32),
        f"{family.idle_pooler}.bias": np.zeros(width, np.float32),
    }
