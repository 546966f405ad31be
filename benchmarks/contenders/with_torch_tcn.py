"""fnets' TCN in PyTorch, on padded batches of series of like length. The faster of two memory layouts is timed."""

import numpy as np
import torch
from protocol import Job, serve
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

torch.set_flush_denormal(True)
job = Job()
job.orders = [np.argsort([len(frames) for frames in job.sequences])] * len(job.orders)
FILTERS, DEPTH, WINDOW, WIDTH = job.options["filters"], job.options["depth"], 3, job.sequences[0].shape[1]


def standardised(x, real):
    mean = x.sum(1) / real.sum(1)
    centred = (x - mean[:, None]) * real
    spread = (centred.square().sum(1) / real.sum(1) + 1e-8).sqrt()
    return centred / spread[:, None], mean, spread


class Net(nn.Module):
    def __init__(self, channels_last):
        super().__init__()
        self.channels_last, self.input = channels_last, nn.Linear(6 * WIDTH + 1, FILTERS)
        self.norms = nn.ModuleList(nn.LayerNorm(FILTERS) for _ in range(DEPTH + 1))
        self.convs = nn.ModuleList(
            nn.Conv1d(FILTERS, FILTERS, WINDOW, padding=2**level, dilation=2**level) for level in range(DEPTH)
        )
        self.hidden, self.output = (
            nn.Linear(2 * FILTERS + 3 * WIDTH + 1, 4 * FILTERS),
            nn.Linear(4 * FILTERS, job.classes),
        )

    def convolve(self, conv, x):
        if not self.channels_last:
            return conv(x.transpose(1, 2)).transpose(1, 2)
        (dilation,), image = conv.dilation, x.transpose(1, 2)[:, :, None]
        out = functional.conv2d(image, conv.weight[:, :, None], conv.bias, 1, (0, dilation), (1, dilation))
        return out[:, :, 0].transpose(1, 2)

    def forward(self, frames, real):
        lengths = real.sum(1)
        shape, mean, spread = standardised(frames, real)
        ripples, _, roughness = standardised(frames.diff(dim=1, prepend=frames[:, :1]) * real, real)
        level = torch.cat([mean.asinh(), spread.log() / 2, (roughness / spread).log(), lengths.log1p() - 4], 1)
        x = self.input(torch.cat([frames.asinh(), shape, ripples, level[:, None].expand(-1, frames.shape[1], -1)], 2))
        for norm, conv in zip(self.norms, self.convs, strict=False):
            x = x + self.convolve(conv, norm(x) * real).relu()
        x = self.norms[-1](x)
        pooled = [(x * real).sum(1) / lengths, x.masked_fill(real == 0, -torch.inf).max(1).values]
        return self.output(functional.gelu(self.hidden(torch.cat([*pooled, level], 1)), approximate="tanh"))


def step_of(channels_last):
    net = Net(channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3, fused=True)

    def train(frames, real, labels):
        optimizer.zero_grad()
        functional.cross_entropy(net(frames, real), labels).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()

    return train


def prepare(sequences, labels):
    frames = [torch.from_numpy(one) for one in sequences]
    real = rnn.pad_sequence([torch.ones(len(one), 1) for one in frames], batch_first=True)
    return rnn.pad_sequence(frames, batch_first=True), real, torch.from_numpy(labels).long()


serve(job, {"channels first": step_of(False), "channels last": step_of(True)}, prepare)
