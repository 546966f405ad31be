"""Whole nets. Each is a Linen module that `fnets.fit` trains as it would one of your own."""

from fnets.models._classifiers import BOW, CNN, GRU, LSTM, Attention
from fnets.models._ngram import Ngram
from fnets.models._pretrained import Encoder, read_published
from fnets.models._tagger import Tagger

__all__ = ["BOW", "CNN", "GRU", "LSTM", "Attention", "Encoder", "Ngram", "Tagger"]
