"""Whole nets. Each is a Linen module that `fnets.fit` trains as it would one of your own."""

from fnets.models._classifiers import BOW, CNN, GRU, LSTM, Attention, PooledClassifier
from fnets.models._language import LanguageFiles, LanguageModel, block_programs, is_language_model, language_files
from fnets.models._ngram import BIAS_INPUT, CHARACTER_SHARE, FOUND_NGRAM, Ngram
from fnets.models._pretrained import (
    Encoder,
    Export,
    ModelFiles,
    Notes,
    encoder_files,
    read_published,
    transformers_head_fields,
)
from fnets.models._seq2seq import SMALL_SEQ2SEQ, Seq2Seq
from fnets.models._tabular import RAMP_GAIN, Tabular
from fnets.models._tagger import Tagger
from fnets.models._tcn import TCN, USUAL_FILTERS

__all__ = [
    "BOW",
    "CNN",
    "GRU",
    "LSTM",
    "TCN",
    "Attention",
    "Encoder",
    "LanguageModel",
    "Ngram",
    "Seq2Seq",
    "Tabular",
    "Tagger",
]
