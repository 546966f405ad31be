"""Encoders that others have trained: their files, and the net that runs them."""

from fnets.models._pretrained.encoder import Encoder
from fnets.models._pretrained.files import ModelFiles
from fnets.models._pretrained.notes import Notes
from fnets.models._pretrained.published import read_published
from fnets.models._pretrained.writing import Export, encoder_files, transformers_head_fields
