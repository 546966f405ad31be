"""An encoder of MiniLM's shapes in PyTorch, on random weights. Whole padded batches race groups of like length."""

import torch
from protocol import Job, serve
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

torch.set_flush_denormal(True)
torch.set_float32_matmul_precision("high")  # On a GPU that is TF32, which JAX uses too.
job = Job()
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH, HEADS, DEPTH, LONGEST = (job.options[name] for name in ("width", "heads", "depth", "longest"))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(job.vocab_size, WIDTH)
        self.positions = nn.Embedding(LONGEST, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, activation="gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(block, DEPTH)
        self.output = nn.Linear(WIDTH, job.classes)

    def forward(self, ids):
        is_padding = ids < 0
        x = self.words(ids.clamp(min=0)) + self.positions.weight[: ids.shape[1]]
        x = self.blocks(x, src_key_padding_mask=is_padding).masked_fill(is_padding[..., None], 0)
        return self.output(x.sum(1) / (~is_padding).sum(1, keepdim=True))


def step_of(groups):
    net = Net().to(DEVICE).train(not job.scoring)
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)

    def logits(batches):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=job.options.get("mixed_precision", False)):
            return torch.cat([net(ids) for ids in batches[groups]])

    def train(batches, labels):
        optimizer.zero_grad()
        functional.cross_entropy(logits(batches), labels).backward()
        optimizer.step()

    @torch.inference_mode()
    def score(batches, _):
        return logits(batches).softmax(1).cpu()

    return score if job.scoring else train


def prepare(sequences, labels):
    """For each number of groups, the batch in so many padded parts; and the labels."""
    order = torch.tensor([len(ids) for ids in sequences]).argsort()

    def padded(which):
        return rnn.pad_sequence([torch.from_numpy(sequences[n]).long() for n in which], True, -1).to(DEVICE)

    batches = {groups: list(map(padded, order.chunk(groups))) for groups in GROUPS}
    return batches, torch.from_numpy(labels)[order].long().to(DEVICE)


GROUPS = (1, 4)
steps = {f"{groups} groups": step_of(groups) for groups in GROUPS}
serve(job, steps, prepare, torch.cuda.synchronize if ON_GPU else lambda: None)
