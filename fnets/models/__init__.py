"""Whole nets. Each is a Linen module that `fnets.fit` trains as it would one of your own."""

from fnets.models._classifiers import Attention
from fnets.models._classifiers import BOW
from fnets.models._classifiers import CNN
from fnets.models._encoder import Encoder
from fnets.models._classifiers import GRU
from fnets.models._classifiers import LSTM
from fnets.models._ngram import Ngram
from fnets.models._tagger import Tagger

__all__ = ["BOW", "CNN", "GRU", "LSTM", "Attention", "Encoder", "Ngram", "Tagger"]
