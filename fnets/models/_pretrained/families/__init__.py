"""The architectures that an `Encoder` runs. Each file has the names that Transformers gives their sizes and weights.

A new family is a new file here, with a dict `FAMILIES` from each `model_type` of config.json to its `Family`.
"""

from fnets.models._pretrained.families.base import Config, Family, Fields, Slice, known_families
