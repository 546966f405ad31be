"""The peers' side of language.py: Transformers with PEFT, CTranslate2 and llama.cpp, all in float32."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
import transformers.pytorch_utils
from protocol import answer, rounds

JOB = json.loads(Path(json.loads(sys.argv[1])["file"]).read_text())
TOKENIZER = transformers.AutoTokenizer.from_pretrained(JOB["model"], padding_side="left")
TOKENIZER.pad_token = TOKENIZER.pad_token or TOKENIZER.eos_token
HAS_ENCODER = transformers.AutoConfig.from_pretrained(JOB["model"]).is_encoder_decoder


def _by_onednn(x, weight, bias=None):
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """PyTorch multiplies with MKL, which on AMD's processors has half the speed of the oneDNN that it also ships."""

    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return _by_onednn(x, weight, bias)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        wanted = context.needs_input_grad
        return (
            _by_onednn(gradient, weight.T) if wanted[0] else None,
            _by_onednn(rows.T, x.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


if JOB.get("onednn"):
    torch.nn.Linear.forward = lambda layer, x: _Linear.apply(x, layer.weight, layer.bias)
    transformers.pytorch_utils.Conv1D.forward = lambda layer, x: _Linear.apply(x, layer.weight.T, layer.bias)


def _model():
    auto = transformers.AutoModelForSeq2SeqLM if HAS_ENCODER else transformers.AutoModelForCausalLM
    return auto.from_pretrained(JOB["model"], dtype=torch.float32).eval()


def _in_sorted_batches(run, items, lengths, size):
    order = np.argsort(lengths, kind="stable").tolist()
    found = [x for start in range(0, len(order), size) for x in run([items[n] for n in order[start : start + size]])]
    return [found[place] for place in np.argsort(order)]


def _at_its_best(run):
    """Rounds with whichever of the job's batch sizes is the fastest."""
    times = {}
    for size in JOB["sizes"] if JOB["sizes"][1:] else ():
        start = time.perf_counter()
        run(size)
        times[size] = time.perf_counter() - start
    best = min(times, key=times.get, default=JOB["sizes"][0])
    rounds(lambda: run(best))


def _generated(model, size, beam):
    def run(prompts):
        batch = TOKENIZER(prompts, return_tensors="pt", padding=True)
        options = {"max_new_tokens": JOB["max_tokens"], "num_beams": beam, "pad_token_id": TOKENIZER.pad_token_id}
        ids = model.generate(**batch, **options)
        return TOKENIZER.batch_decode(
            ids[:, 0 if HAS_ENCODER else batch["input_ids"].shape[1] :], skip_special_tokens=True
        )

    return _in_sorted_batches(run, JOB["prompts"], list(map(len, TOKENIZER(JOB["prompts"])["input_ids"])), size)


def _scored_logits(model, pairs):
    """Of the continuations' tokens alone, end to end, with those tokens. Padding on the right needs no mask."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(a + b[:-1]) for a, b in pairs], batch_first=True)
    states = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    scored = torch.cat([own[len(a) - 1 : len(a) + len(b) - 1] for own, (a, b) in zip(states, pairs, strict=True)])
    return model.lm_head(scored), torch.tensor([token for _, b in pairs for token in b])


@torch.inference_mode()
def _for_each_pair(model, prompts, continuations, size, of_tokens):
    def run(pairs):
        return of_tokens(*_scored_logits(model, pairs)).split([len(b) for _, b in pairs])

    pairs = list(zip(TOKENIZER(prompts)["input_ids"], TOKENIZER(continuations)["input_ids"], strict=True))
    return _in_sorted_batches(run, pairs, [len(a) + len(b) for a, b in pairs], size)


def writing():
    model = _model()
    _at_its_best(lambda size: _generated(model, size, JOB["beam"]))


def scoring():
    model = _model()
    prompts = [prompt for prompt, own in zip(JOB["prompts"], JOB["continuations"], strict=True) for _ in own]
    continuations = [text for own in JOB["continuations"] for text in own]

    def logs(logits, tokens):
        return -torch.nn.functional.cross_entropy(logits, tokens, reduction="none")

    def run(size):
        sums = [own.sum().item() for own in _for_each_pair(model, prompts, continuations, size, logs)]
        return np.reshape(sums, (len(JOB["prompts"]), -1)).tolist()

    _at_its_best(run)


def last_words():
    found = _for_each_pair(
        _model(), JOB["prompts"], JOB["continuations"], 8, lambda logits, ids: logits.argmax(1) == ids
    )
    answer(seconds=None, result=[bool(own.all()) for own in found])


@torch.inference_mode()
def agreement():
    model = _model()
    logits = []
    for ids in (TOKENIZER(prompt, return_tensors="pt")["input_ids"] for prompt in JOB["prompts"]):
        logits.append(model(ids, **{"decoder_input_ids": ids} if HAS_ENCODER else {}).logits[0])
    np.save(JOB["logits"] + "peers.npy", torch.cat(logits).numpy())
    answer(seconds=None, result=[_generated(model, 1, beam) for beam in (1, 4)])


def _share_of_rate(step, rising, count):
    """fnets' linear schedule. That of Transformers differs in the warm-up, whose first step has a rate of 0."""
    if step >= rising:
        return 1 - (step - rising) / (count - rising)
    first = 1 / rising
    return first + (1 - first) * step / rising


def _epochs(model):
    """After each epoch, its mean loss. The batches and the settings are those of fnets."""
    settings = JOB["settings"]
    prompts, targets = (TOKENIZER(list(texts))["input_ids"] for texts in zip(*JOB["pairs"], strict=True))
    pairs = [(a, [*b, TOKENIZER.eos_token_id]) for a, b in zip(prompts, targets, strict=True)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, settings["learning_rate"], fused=True)
    count = sum(map(len, JOB["batches"]))
    rising = int(settings["warmup"] * count)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _share_of_rate(step, rising, count))
    torch.manual_seed(0)
    model.train(JOB.get("has_dropout", True))
    for batches in JOB["batches"]:
        losses = []
        for batch in batches:
            loss = torch.nn.functional.cross_entropy(*_scored_logits(model, [pairs[number] for number in batch]))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, settings["clip"])
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        yield float(np.mean(losses))


def steps():
    import peft

    began = time.perf_counter()
    rank = JOB["settings"]["lora"]
    model = peft.get_peft_model(_model(), peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    for loss in _epochs(model.get_base_model()):
        if not answer(seconds=time.perf_counter() - began, result=loss):
            return
        began = time.perf_counter()


def tuning():
    began = time.perf_counter()
    model = _model()
    list(_epochs(model))
    answer(seconds=time.perf_counter() - began, result=_generated(model.eval(), 16, JOB["beam"]))


def ctranslate2():
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(JOB["model"]).convert(folder, force=True)
        threads = torch.get_num_threads()
        translator = ctranslate2.Translator(folder, compute_type="float32", inter_threads=threads, intra_threads=1)

    def run(size):
        tokens = list(map(TOKENIZER.convert_ids_to_tokens, TOKENIZER(JOB["prompts"])["input_ids"]))
        options = {"beam_size": JOB["beam"], "max_decoding_length": JOB["max_tokens"], "max_batch_size": size}
        found = translator.translate_batch(tokens, **options)
        return [
            TOKENIZER.decode(TOKENIZER.convert_tokens_to_ids(x.hypotheses[0]), skip_special_tokens=True) for x in found
        ]

    _at_its_best(run)


def _write_gguf(path):
    """For timing alone: it has no tokenizer, and its rotary pairs are not reordered."""
    import gguf

    model = _model()
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp():
    """llama-bench reads as many random tokens as the prompt has, and then takes as many steps. It chooses no token."""
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(f"{folder}/model.gguf")
        sizes = f"{len(TOKENIZER(JOB['prompts'][0])['input_ids'])},{JOB['max_tokens']}"
        command = [
            "llama-bench",
            "-m",
            f"{folder}/model.gguf",
            "-p",
            "0",
            "-n",
            "0",
            "-pg",
            sizes,
            "-r",
            "1",
            "-o",
            "json",
        ]
        command += ["-t", str(torch.get_num_threads())]
        while True:
            (report,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            if not answer(seconds=report["avg_ns"] / 1e9, result=None):
                return


globals()[JOB["part"]]()
