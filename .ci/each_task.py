"""Train, save and load a small model for each kind of task, on synthetic data. try_out runs this."""

import numpy as np

import fnets
from fnets.models import BOW, TCN, Seq2Seq

rng = np.random.default_rng(0)
words = ["".join(rng.choice(list("abcd"), 3)) for _ in range(40)]
waves = [rng.normal(size=(8 + number % 5, 2)) for number in range(40)]
table = {"age": np.arange(40.0), "kind": words, "price": np.arange(40.0) % 7}
JOBS = {
    "regress": (None, fnets.read(table, inputs={"age": "number", "kind": "category"}, label="price", task="regress")),
    "transcribe": (TCN(depth=1), fnets.read([(wave, "a b") for wave in waves], task="transcribe")),
    "generate": (Seq2Seq(width=8, depth=1), fnets.read([(" ".join(word), word) for word in words], task="generate")),
    "match": (BOW(), fnets.read([(word, f"{word} too") for word in sorted(set(words))], task="match")),
}

for task, (module, data) in JOBS.items():
    model = fnets.fit(module, data, epochs=1, valid_fraction=0, min_count=1, progress=False)
    fnets.save(model, "model.fnets", platforms=["cpu"])
    loaded = fnets.load("model.fnets")
    assert loaded.task == task
    stored, trained = (fnets.evaluate(each, data).other_metrics for each in (loaded, model))
    assert trained and stored.keys() == trained.keys()
    np.testing.assert_allclose(list(stored.values()), list(trained.values()), rtol=1e-4)
    print(f"{task} works in {fnets.__file__}")
