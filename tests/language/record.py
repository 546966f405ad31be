"""Writes recordings.json. Run it where Transformers is installed: python -m tests.language.record

Given folders instead, it prints what Transformers gives for each.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.language import cases


def loaded(folder):
    has_encoder = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, about = auto.from_pretrained(folder, output_loading_info=True)
    assert not about["missing_keys"] and not about["unexpected_keys"], about
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def written(model, tokenizer):
    """For each prompt alone, the new ids without an end token, and their text."""
    ends = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()
    found = []
    for prompt in cases.PROMPTS:
        batch = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        ids = model.generate(**batch, max_new_tokens=cases.NEW_TOKENS)[0].tolist()
        read = ids[: 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]]
        new = ids[len(read) : len(ids) - (ids[-1] in ends)]
        before, after = (tokenizer.decode(own, skip_special_tokens=True) for own in (read, read + new))
        found.append([new, after.removeprefix(before)])
    return found


def logits(model, tokenizer):
    """An encoder reads each prompt, and its decoder the next one."""
    ids = [tokenizer(prompt, return_tensors="pt")["input_ids"] for prompt in cases.PROMPTS]
    found = []
    for own, following in zip(ids, [*ids[1:], ids[0]], strict=True):
        decoded = {"decoder_input_ids": following} if model.config.is_encoder_decoder else {}
        found += model(own, **decoded).logits[0].tolist()
    return [[round(value, 5) for value in row] for row in found[:: cases.STRIDE]]


def likelihood(model, tokenizer, prompt, continuation):
    ids = tokenizer(prompt)["input_ids"]
    if model.config.is_encoder_decoder:
        labels = tokenizer(continuation, add_special_tokens=False)["input_ids"]
        following = labels
    else:
        following = tokenizer(prompt + continuation)["input_ids"][len(ids) :]
        labels = [-100] * len(ids) + following
        ids += following
    return round(-model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * len(following), 4)


def results(folder):
    model, tokenizer = loaded(folder)
    return {
        "ids": tokenizer(cases.PROMPTS)["input_ids"],
        "chat": tokenizer.apply_chat_template(cases.CHAT, add_generation_prompt=True)["input_ids"],
        "logits": logits(model, tokenizer),
        "likelihoods": [[likelihood(model, tokenizer, x, y) for y in cases.CONTINUATIONS] for x in cases.PROMPTS],
        "written": written(model, tokenizer),
    }


def record(root):
    found = {"versions": {package.__name__: package.__version__ for package in (transformers, torch)}}
    for kind in cases.KINDS:
        found |= {f"{kind} {name}": value for name, value in results(cases.write(root / kind, kind)).items()}
        del found[f"{kind} written"]
    for name, (settings, kinds) in cases.SETTINGS.items():
        for kind in kinds:
            found[f"{kind} {name}"] = written(*loaded(cases.write(root / kind, kind, generation=settings)))
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in found.items()]
    Path(__file__).with_name("recordings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(list(map(results, sys.argv[1:]))))
    else:
        with tempfile.TemporaryDirectory() as folder:
            record(Path(folder))
