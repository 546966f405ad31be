"""Encoders that others have trained: their files, and the net that runs them. Language models share the reading."""

from fnets.models._pretrained.encoder import Encoder
from fnets.models._pretrained.families import Config, Fields, Slice
from fnets.models._pretrained.files import ModelFiles
from fnets.models._pretrained.hub import Repository
from fnets.models._pretrained.names import ACTIVATION_BY_NAME, NAME_OF_ACTIVATION, TORCH_PARAMETERS
from fnets.models._pretrained.notes import Notes
from fnets.models._pretrained.parts import ACTIVATIONS, distance_buckets
from fnets.models._pretrained.published import read_published
from fnets.models._pretrained.sentence_transformers import SentenceSettings
from fnets.models._pretrained.tensors import Tensors
from fnets.models._pretrained.tokenizer import TokenizerFiles
from fnets.models._pretrained.tokenizer_json import (
    Definition,
    Template,
    normalizer_steps,
    portable_definition,
    template_processor,
)
from fnets.models._pretrained.writing import (
    Export,
    Files,
    encoder_files,
    json_file,
    tensors_file,
    transformers_head_fields,
)
