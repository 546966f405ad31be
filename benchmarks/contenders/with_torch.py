"""The five nets in PyTorch, each in the few ways that an expert would try. The fastest is the one timed."""

import itertools

import torch
from protocol import Job, serve
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

torch.set_flush_denormal(True)
job = Job()
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def in_groups(encode, sequences):
    """Pad groups of like length, which get smaller towards the long tail. The batch is sorted."""
    if job.scoring or len(sequences[-1]) < 64:
        return encode(sequences)
    cuts = sorted({round(share * len(sequences)) for share in (0, 0.5, 0.75, 0.9, 0.97, 1)})
    return torch.cat([encode(sequences[start:stop]) for start, stop in itertools.pairwise(cuts)])


def lengths_of(sequences):
    return torch.tensor([len(ids) for ids in sequences])


class Net(nn.Module):
    def __init__(self, layout, sparse):
        super().__init__()
        self.layout = layout
        if job.net == "bow":
            self.table = nn.EmbeddingBag(job.vocab_size, 128, mode="sum", sparse=sparse)
        else:
            self.table = nn.Embedding(job.vocab_size, 128, sparse=sparse)
        self.body = {
            "bow": nn.Linear(128, 128),
            "cnn": nn.Linear(3 * 128, 128) if layout == "flat" else nn.Conv1d(128, 128, 3, padding=1),
            "lstm": nn.LSTM(128, 128),
            "gru": nn.GRU(128, 128),
            "attention": nn.Linear(128, 3 * 512),
        }[job.net]
        self.hidden, self.output = nn.Linear(512 if job.net == "attention" else 128, 96), nn.Linear(96, job.classes)

    def bag(self, sequences):
        lengths = lengths_of(sequences)
        return self.body(
            self.table(torch.cat(sequences).to(DEVICE), (lengths.cumsum(0) - lengths).to(DEVICE)).tanh()
        ).tanh()

    def flat(self, sequences):
        """The convolution as one matrix product over the unpadded tokens."""
        lengths, x = lengths_of(sequences), self.table(torch.cat(sequences).to(DEVICE))
        firsts, lasts = (lengths.cumsum(0) - lengths).to(DEVICE), (lengths.cumsum(0) - 1).to(DEVICE)
        before, after = x.roll(1, 0).index_fill_(0, firsts, 0), x.roll(-1, 0).index_fill_(0, lasts, 0)
        scores = self.body(torch.cat([before, x, after], 1))
        return torch.stack([part.max(0).values for part in scores.split(lengths.tolist())]).tanh()

    def each(self, sequences):
        """One fused attention call for each sequence."""
        projected = self.body(self.table(torch.cat(sequences).to(DEVICE))).split(lengths_of(sequences).tolist())
        parts = (part.view(1, -1, 3, 8, 64).permute(2, 0, 3, 1, 4) for part in projected)
        return torch.stack([functional.scaled_dot_product_attention(*part).mean(2).flatten() for part in parts])

    def packed(self, sequences):
        ids = rnn.pack_sequence(sequences, enforce_sorted=False).to(DEVICE)
        states = self.body(ids._replace(data=self.table(ids.data)))[0]
        return rnn.pad_packed_sequence(states, padding_value=-1)[0].max(0).values.tanh()

    def padded(self, sequences):
        lengths, x = lengths_of(sequences).to(DEVICE), self.table(rnn.pad_sequence(sequences).to(DEVICE))
        real = (torch.arange(len(x), device=DEVICE)[:, None] < lengths)[..., None]
        if job.net == "attention":
            parts = self.body(x).view(*x.shape[:2], 3, 8, 64).permute(2, 1, 3, 0, 4)
            out = functional.scaled_dot_product_attention(*parts, real[..., 0].T[:, None, None])
            return (out.permute(2, 0, 1, 3).flatten(2) * real).sum(0) / lengths[:, None]
        out = self.body((x * real).permute(1, 2, 0)).permute(2, 0, 1) if job.net == "cnn" else self.body(x)[0]
        return out.masked_fill(~real, -torch.inf).max(0).values.tanh()

    def grouped(self, sequences):
        return in_groups(self.padded, sequences)

    def forward(self, sequences):
        x = self.hidden(getattr(self, self.layout)(sequences))
        return self.output(x if job.net == "cnn" else x.tanh())


def step_of(layout, sparse):
    net = Net(layout, sparse).to(DEVICE)
    optimizer = torch.optim.Adagrad(net.parameters(), 0.002, fused=not (sparse or ON_GPU))

    def train(sequences, labels):
        optimizer.zero_grad()
        functional.cross_entropy(net(sequences), labels).backward()
        optimizer.step()

    @torch.inference_mode()
    def score(sequences, _):
        return net(sequences).softmax(1)

    return score if job.scoring else train


def prepare(sequences, labels):
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    return [torch.from_numpy(sequences[i]).long() for i in order], torch.from_numpy(labels[order]).long().to(DEVICE)


layouts = {"bow": ["bag"], "cnn": ["grouped", "flat"], "attention": ["each", "grouped"]}.get(
    job.net, ["grouped", "packed"]
)
layouts += ["padded"] if ON_GPU and job.net != "bow" else []
sparsities = [False, True] if job.net == "bow" or job.batch_size < 128 else [False]
steps = {f"{layout}{', sparse' * sparse}": step_of(layout, sparse) for layout in layouts for sparse in sparsities}
serve(job, steps, prepare, torch.cuda.synchronize if ON_GPU else lambda: None)
