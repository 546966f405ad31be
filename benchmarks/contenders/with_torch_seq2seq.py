"""Seq2Seq's transformer in PyTorch and in CTranslate2, with its weights, for benchmarks/translation.py.

Each line of input names a function and its arguments. Batches hold sentences of like length.
"""

import functools
import json
import math
import os
import sys
import tempfile
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

torch.set_flush_denormal(True)
torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")  # JAX uses TF32 on a GPU too.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    torch.set_default_device(DEVICE)
with np.load(sys.argv[1]) as file:
    WEIGHTS = {name: torch.from_numpy(array).to(DEVICE) for name, array in file.items()}
FIELDS = json.loads(sys.argv[2])
WIDTH, HEADS, DEPTH, BEAM, LIMIT = (FIELDS[name] for name in ("width", "heads", "depth", "beam", "max_length"))
ANGLES = torch.arange(512)[:, None] * 1e4 ** (-(torch.arange(WIDTH) // 2 * 2) / WIDTH)
POSITIONS = torch.where(torch.arange(WIDTH) % 2 == 0, ANGLES.sin(), ANGLES.cos())
CORES = len(os.sched_getaffinity(0))


def joined(*names):
    """The weights `[out, in]` and the biases of several layers, as one."""
    return torch.cat([WEIGHTS[f"{n}.w"].T for n in names]).contiguous(), torch.cat([WEIGHTS[f"{n}.b"] for n in names])


def dense(*names):
    w, b = joined(*names)
    layer = nn.Linear(*w.T.shape)
    layer.load_state_dict({"weight": w, "bias": b})
    return layer


def norm(name):
    layer = nn.LayerNorm(WIDTH)
    layer.load_state_dict({"weight": WEIGHTS[f"{name}.w"], "bias": WEIGHTS[f"{name}.b"]})
    return layer


def heads(x, parts=1):
    return x.view(*x.shape[:2], parts, HEADS, -1).permute(2, 0, 3, 1, 4)


def attend(*arguments, **options):
    return functional.scaled_dot_product_attention(*arguments, **options).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, name, has_memory):
        super().__init__()
        own, cross = f"{name}.attention", f"{name}.cross_attention"
        self.norm1, self.norm2, self.drop = norm(f"{name}.norm1"), norm(f"{name}.norm2"), nn.Dropout(FIELDS["dropout"])
        self.project, self.out = dense(f"{own}.query", f"{own}.key", f"{own}.value"), dense(f"{own}.output")
        self.fc1, self.fc2 = dense(f"{name}.fc1"), dense(f"{name}.fc2")
        if has_memory:
            self.cross_norm, self.cross_out = norm(f"{name}.cross_norm"), dense(f"{cross}.output")
            self.query, self.memory = dense(f"{cross}.query"), dense(f"{cross}.key", f"{cross}.value")

    def finish(self, x, attended, memory, real):
        x = x + self.drop(self.out(attended))
        if memory is not None:  # The hypotheses of a sentence are its queries, so its memory is not copied.
            queries = heads(self.query(self.cross_norm(x)).view(len(real), -1, WIDTH))[0]
            x = x + self.drop(self.cross_out(attend(queries, *memory, real)).view_as(x))
        return x + self.drop(self.fc2(self.fc1(self.norm2(x)).relu()))

    def forward(self, x, real, memory=None):
        parts = heads(self.project(self.norm1(x)), 3)
        if memory is None:
            return self.finish(x, attend(*parts, real), None, None)
        return self.finish(x, attend(*parts, is_causal=True), heads(self.memory(memory), 2), real)

    def step(self, x, cache, memory, real):
        parts = heads(self.project(self.norm1(x)), 3)
        cache = parts[1:] if cache is None else torch.cat([cache, parts[1:]], 3)
        return self.finish(x, attend(parts[0], *cache), memory, real), cache


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target, self.bias = (
            nn.Parameter(WEIGHTS[n].clone()) for n in ("source.w", "target.w", "target.b")
        )
        self.encoder = nn.ModuleList(Block(f"net.encoder_{n}", False) for n in range(DEPTH))
        self.decoder = nn.ModuleList(Block(f"net.decoder_{n}", True) for n in range(DEPTH))
        self.encoded, self.decoded, self.drop = norm("net.norm"), norm("norm"), nn.Dropout(FIELDS["dropout"])

    def embed(self, ids, table, first=0):
        return self.drop(functional.embedding(ids, table) * math.sqrt(WIDTH)) + POSITIONS[first : first + ids.shape[1]]

    def encode(self, source):
        x, real = self.embed(source.clamp(min=0), self.source), (source >= 0)[:, None, None]
        for block in self.encoder:
            x = block(x, real)
        return self.encoded(x), real

    def logits(self, x):
        return functional.linear(self.decoded(x), self.target, self.bias)

    def forward(self, source, targets):
        memory, real = self.encode(source)
        x = self.embed(functional.pad(targets[:, :-1].clamp(min=0), (1, 0)), self.target)
        for block in self.decoder:
            x = block(x, real, memory)
        return functional.cross_entropy(self.logits(x[targets >= 0]), targets[targets >= 0], label_smoothing=0.1)

    def search(self, source):
        """By the rules of fnets.ops.beam_search. A sentence leaves the batch as soon as it is done."""
        memory, real = self.encode(source)
        memories, caches = [heads(block.memory(memory), 2).contiguous() for block in self.decoder], [None] * DEPTH
        sentences, found = torch.arange(len(source)), [None] * len(source)
        tokens, scores = torch.zeros(len(source), 1, dtype=torch.long), torch.zeros(len(source), 1)
        best, ended = torch.full((len(source),), -math.inf), torch.zeros(len(source))
        for length in range(1, LIMIT + 1):
            x, (count, beam) = self.embed(tokens[:, -1:], self.target, length - 1), scores.shape
            for number, block in enumerate(self.decoder):
                x, caches[number] = block.step(x, caches[number], memories[number], real)
            logs = self.logits(x).log_softmax(2).view(count, beam, -1).add_(scores[..., None])
            scores, at = logs.flatten(1).topk(2 * BEAM)
            parents, new = at // logs.shape[2] + beam * torch.arange(count)[:, None], at % logs.shape[2]
            is_over = (new[:, :BEAM] == 0) | (length == LIMIT)
            top, rank = (scores[:, :BEAM] / length).masked_fill(~is_over, -math.inf).max(1)
            for row in (top > best).nonzero()[:, 0].tolist():
                whole = [*tokens[parents[row, rank[row]]].tolist(), int(new[row, rank[row]])]
                found[sentences[row]] = [token for token in whole if token]
            best, ended = best.maximum(top), ended + is_over.sum(1)
            scores, kept = scores.masked_fill(new == 0, -math.inf).topk(BEAM)
            going = (scores[:, 0] / torch.where(ended >= BEAM, length, LIMIT) > best).nonzero()[:, 0]
            if not len(going):
                break
            parents, new = (x.gather(1, kept)[going].flatten() for x in (parents, new))
            tokens, caches = torch.cat([tokens[parents], new[:, None]], 1), [c.index_select(1, parents) for c in caches]
            if len(going) < count:
                sentences, scores, best, ended, real = (x[going] for x in (sentences, scores, best, ended, real))
                memories = [memory.index_select(1, going) for memory in memories]
        return found


def padded(sequences):
    return rnn.pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in sequences], True, -1)


@functools.cache
def learner():
    net = Net().train()
    return net, torch.optim.AdamW(net.parameters(), 1e-4, (0.9, 0.98), weight_decay=0.05, fused=True)


def train(batches):
    net, optimizer = learner()
    for sources, targets in batches:
        optimizer.zero_grad()
        net(padded(sources), padded(targets)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()


@functools.cache
def searcher():
    return Net().eval()


@torch.inference_mode()
def search(sources, batch_size):
    order, found = sorted(range(len(sources)), key=lambda n: len(sources[n])), {}
    for first in range(0, len(order), batch_size):
        which = order[first : first + batch_size]
        found.update(zip(which, searcher().search(padded([sources[n] for n in which])), strict=True))
    return [found[n] for n in range(len(sources))]


def converted():
    import ctranslate2

    def set_norm(spec, name):
        spec.gamma, spec.beta = WEIGHTS[f"{name}.w"].numpy(), WEIGHTS[f"{name}.b"].numpy()

    def set_dense(spec, *names):
        spec.weight, spec.bias = (x.numpy() for x in joined(*names))

    def set_attention(spec, name, norm_name, groups):
        set_norm(spec.layer_norm, norm_name)
        for linear, group in zip(spec.linear, [*groups, ["output"]], strict=True):
            set_dense(linear, *(f"{name}.{part}" for part in group))

    spec = ctranslate2.specs.TransformerSpec.from_config(DEPTH, HEADS)
    for side, name, last_norm in ((spec.encoder, "encoder", "net.norm"), (spec.decoder, "decoder", "norm")):
        side.position_encodings.encodings = POSITIONS.numpy()
        set_norm(side.layer_norm, last_norm)
        for number, layer in enumerate(side.layer):
            block = f"net.{name}_{number}"
            set_attention(layer.self_attention, f"{block}.attention", f"{block}.norm1", [["query", "key", "value"]])
            if side is spec.decoder:
                groups = [["query"], ["key", "value"]]
                set_attention(layer.attention, f"{block}.cross_attention", f"{block}.cross_norm", groups)
            set_norm(layer.ffn.layer_norm, f"{block}.norm2")
            set_dense(layer.ffn.linear_0, f"{block}.fc1")
            set_dense(layer.ffn.linear_1, f"{block}.fc2")
    spec.encoder.embeddings[0].weight = WEIGHTS["source.w"].numpy()
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = WEIGHTS["target.w"].numpy()
    spec.decoder.projection.bias = WEIGHTS["target.b"].numpy()
    spec.register_source_vocabulary(list(map(str, range(len(WEIGHTS["source.w"])))))
    spec.register_target_vocabulary(list(map(str, range(len(WEIGHTS["target.w"])))))
    spec.config.bos_token = spec.config.eos_token = spec.config.decoder_start_token = spec.config.unk_token = "0"
    spec.validate()
    spec.optimize()
    return spec


@functools.cache
def translator(workers):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        converted().save(folder)
        return ctranslate2.Translator(
            folder, compute_type="float32", inter_threads=workers, intra_threads=CORES // workers
        )


def search_with_ctranslate2(sources, batch_size, workers):
    options = {"beam_size": BEAM, "max_decoding_length": LIMIT, "max_batch_size": batch_size}
    results = translator(workers).translate_batch([list(map(str, ids)) for ids in sources], **options)
    return [list(map(int, result.hypotheses[0])) for result in results]


for line in sys.stdin:
    function, arguments = json.loads(line)
    start = time.perf_counter()
    result = globals()[function](*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    print("@" + json.dumps([time.perf_counter() - start, result]), flush=True)
