"""The architectures that an `Encoder` runs. Each file is a table of what Transformers calls its sizes and weights."""

from fnets.models._pretrained.families.base import Config, Slice
from fnets.models._pretrained.families.bert import BERT
from fnets.models._pretrained.families.distilbert import DISTILBERT
from fnets.models._pretrained.families.modernbert import MODERNBERT
from fnets.models._pretrained.families.mpnet import MPNET
from fnets.models._pretrained.families.roberta import ROBERTA

# By the model_type in config.json.
FAMILIES = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "camembert": ROBERTA,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
}
