"""Flax Linen modules over `fnets.ops`. Weights are named `w` and biases `b`."""

from fnets.layers._attention import AttentionPool, MultiHeadAttention, SelfAttention
from fnets.layers._basic import CRF, Conv, Dense, Dropout, Embedding, LayerNorm, Positions, noting_dropout
from fnets.layers._block import KEYS, PROJECTED, Block, keys_and_values, rms_norm
from fnets.layers._recurrent import GRU, LSTM
from fnets.layers._transformer import DecoderBlock, TransformerBlock

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "AttentionPool",
    "Conv",
    "DecoderBlock",
    "Dense",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "MultiHeadAttention",
    "Positions",
    "SelfAttention",
    "TransformerBlock",
]
