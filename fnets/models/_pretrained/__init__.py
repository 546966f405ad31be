"""Encoders that others have trained: their files, and the net that runs them."""

from fnets.models._pretrained.encoder import Encoder, read_published
