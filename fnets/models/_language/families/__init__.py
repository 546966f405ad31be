"""The architectures that a `LanguageModel` runs. Each file has the names that Transformers gives sizes and weights.

A new family is a new file here, with a dict `FAMILIES` from each `model_type` of config.json to its `Family`.
"""

from fnets.models._language.families.base import Family, known_families
