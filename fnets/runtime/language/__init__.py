"""The texts of a pretrained language model: its special tokens, its chat template and its options."""

from fnets.runtime.language.chat import ChatTemplate
from fnets.runtime.language.conversations import ASSISTANT, Message, is_conversation, parse_conversation
from fnets.runtime.language.options import GENERATION_OPTIONS, Generation, seeds_for
from fnets.runtime.language.requests import Continuation, ScoringRequest, WritingRequest, as_requests
from fnets.runtime.language.special_tokens import MarkingTokenizer
