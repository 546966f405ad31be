"""RoBERTa (Liu et al., 2019), XLM-R, CamemBERT and their distilled forms: BERT, with positions that start later."""

import dataclasses

from fnets.models._pretrained.families.bert import BERT

ROBERTA = dataclasses.replace(
    BERT,
    class_name="Roberta",
    prefix="roberta.",
    text_head={"head.pooler": "classifier.dense", "head.fc": "classifier.out_proj"},
    special_tokens={"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    padding_id=lambda config: config.get("pad_token_id", 1),
)

FAMILIES = {
    "roberta": ROBERTA,
    "xlm-roberta": dataclasses.replace(ROBERTA, class_name="XLMRoberta"),
    "camembert": dataclasses.replace(ROBERTA, class_name="Camembert"),
}
