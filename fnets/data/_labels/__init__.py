"""From labels as tools and people write them to names, lists of names and tags."""

from fnets.data._labels.columns import flag_of
from fnets.data._labels.forms import with_one_form
from fnets.data._labels.shares import settle_soft_labels, with_open_labels
from fnets.data._labels.spelling import tidy_labels
from fnets.data._labels.stages import with_plain_labels
