"""Where a run starts: from nothing, from a trained model, or from a trained model under a new head."""

from fnets.fitting._starts.base import FirstParams, Start
from fnets.fitting._starts.choosing import choose_start
