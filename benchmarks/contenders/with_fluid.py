"""The four nets in Fluid 1.8.5, on one place and on a place for each core. The faster is the one timed."""

import os

os.environ["CPU_NUM"] = str(len(os.sched_getaffinity(0)))

import numpy as np
from paddle import fluid
from protocol import Job, serve

job, layers, cpu = Job(), fluid.layers, fluid.CPUPlace()


def encode(x):
    if job.net == "bow":
        return layers.fc(layers.tanh(layers.sequence_pool(x, "sum")), 128, act="tanh")
    if job.net == "cnn":
        return layers.sequence_pool(layers.sequence_conv(x, 128, 3, act="tanh"), "max")
    if job.net == "lstm":
        x, _ = layers.dynamic_lstm(layers.fc(x, 512, act="tanh"), 512)
    else:
        x = layers.dynamic_gru(layers.fc(x, 384), 128)
    return layers.tanh(layers.sequence_pool(x, "max"))


def step_of(parallel, sparse):
    program, startup, scope, executor = fluid.Program(), fluid.Program(), fluid.Scope(), fluid.Executor(cpu)
    with fluid.program_guard(program, startup):
        x = layers.embedding(layers.data("ids", [1], dtype="int64", lod_level=1), [job.vocab_size, 128], sparse)
        x = layers.fc(encode(x), 96, act=None if job.net == "cnn" else "tanh")
        probabilities = layers.fc(x, job.classes, act="softmax")
        loss = layers.mean(layers.cross_entropy(probabilities, layers.data("labels", [1], dtype="int64")))
        fluid.optimizer.Adagrad(0.002).minimize(loss)
    executor.run(startup, scope=scope)
    if parallel:
        program = fluid.CompiledProgram(program).with_data_parallel(loss_name=loss.name)
    return lambda feed: executor.run(program, feed, [loss], scope=scope)


def prepare(sequences, labels):
    ids = np.concatenate(sequences).astype("int64")[:, None]
    tensor = fluid.create_lod_tensor(ids, [[len(one) for one in sequences]], cpu)
    return ({"ids": tensor, "labels": labels.astype("int64")[:, None]},)


settings = [
    (parallel, sparse) for parallel in (False, True) for sparse in ((False, True) if job.net == "bow" else (False,))
]
names = [("all cores" if parallel else "one place") + ", sparse" * sparse for parallel, sparse in settings]
serve(job, {name: step_of(*settings[number]) for number, name in enumerate(names)}, prepare)
