"""Running a language model's programs from the host: prompts in packed rows, and steps over a cache in pages."""

from fnets.inference._language.decoder import Programs, Sizes
from fnets.inference._language.predictor import LanguagePredictor
from fnets.inference._language.signatures import traceables
