"""From the tensors of a family to the parameters of an `Encoder`. `writing/weights.py` does the reverse."""

import numpy as np

from fnets.models._pretrained.families import Config, Family
from fnets.models._pretrained.names import POSITIONS, SECOND_TEXT, TABLES, WORDS
from fnets.models._pretrained.tensors import Tensors
from fnets.runtime import aligned_zeros


def _token_types(stored: Tensors, family: Family, config: Config, width: int) -> np.ndarray:
    return stored.read(str(family.token_types), (config.get("type_vocab_size", 2), width))


def _positions(stored: Tensors, family: Family, config: Config, width: int) -> np.ndarray:
    """The whole table of positions, with the vector of token type 0 added to each row."""
    name = family.stored_as(POSITIONS, for_words=False).name
    table = stored.read(name, (config[family.sizes["positions"]], width))
    if family.token_types:
        return table + _token_types(stored, family, config, width)[:1]
    return table


def read_weight(
    stored: Tensors, family: Family, config: Config, parameter: str, shape: tuple[int, ...], *, for_words: bool
) -> np.ndarray:
    """The float32 values of a parameter such as "encoder.layer0.fc1.w"."""
    if parameter == SECOND_TEXT:  # Type 0 is part of the positions.
        return np.diff(_token_types(stored, family, config, shape[1])[:2], axis=0)
    if parameter == POSITIONS:
        return _positions(stored, family, config, shape[1])[family.first_position(config) :]
    name, number, count = family.stored_as(parameter, for_words=for_words)
    padding_id = family.padding_id(config)
    if parameter == WORDS and padding_id is not None:  # That token's position never changes, so it joins its vector.
        table = stored.read(name, shape)
        table[padding_id] += _positions(stored, family, config, shape[1])[padding_id]
        return table
    if parameter in TABLES:
        return stored.read(name, shape)
    weight = aligned_zeros(shape)
    flag = family.bias_flag(name)
    if flag is not None and not config.get(flag):
        return weight
    joined = stored.read(name, (count * shape[-1], *shape[:-1]))  # PyTorch keeps a matrix as [out, in].
    weight[...] = np.split(joined, count)[number].T
    return weight
