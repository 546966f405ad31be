"""How the scores of a model become its answers."""

from fnets.runtime.outputs.base import NOT_FINITE, OUTPUTS, LabelForm, LabelOutput, NotFinite, Output, refuse_not_finite
from fnets.runtime.outputs.classes import ClassOutput, MultilabelOutput, positive_label
from fnets.runtime.outputs.embeddings import SIMILARITIES, EmbeddingOutput, MatchOutput, cosines, unit_rows
from fnets.runtime.outputs.language import LanguageOutput
from fnets.runtime.outputs.numbers import NumberOutput
from fnets.runtime.outputs.sequences import GenerationOutput, SequenceOutput, TranscriptOutput, source_lengths
from fnets.runtime.outputs.tags import ScoredSpan, Span, TagOutput
