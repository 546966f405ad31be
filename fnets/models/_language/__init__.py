"""Language models that others have trained: their files, the net that tunes them, and the programs that run them."""

from fnets.models._language.files import LanguageFiles, is_language_model
from fnets.models._language.net import LanguageModel
from fnets.models._language.programs import block_programs
from fnets.models._language.writing import language_files
