"""Writing an `Encoder` as the files that Transformers and Sentence Transformers load."""

from fnets.models._pretrained.writing.architecture import transformers_head_fields
from fnets.models._pretrained.writing.base import Export, Files, json_file, tensors_file
from fnets.models._pretrained.writing.folder import encoder_files
