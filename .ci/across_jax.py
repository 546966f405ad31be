"""Save artifacts under one version of JAX and open them under another, and the other way round."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LENGTHS = [9, 0, 130, 1, 40]


def own_function(params, ids, scale):
    from fnets import ops

    vectors = ops.embedding(ids, params["table"])
    return {"vectors": vectors, "greatest": ops.sequence_pool(vectors, "max") * scale[:, None]}


def write(folder):
    import jax
    import numpy as np

    import fnets
    from tests.export import specimens

    expected = {}
    for name in specimens.MODULES:
        model = specimens.built_in(name)
        fnets.save(model, folder / f"{name}.fnets", platforms=["cpu"], check_independence=False)
        expected[name] = specimens.answers(model, specimens.texts(LENGTHS))
    inputs = {"ids": fnets.Ragged.from_sequences([[1]]), "scale": np.ones(1, np.float32)}
    table = np.array([[1, 6], [5, 2], [3, 4]], np.float32)
    fnets.export.save_function(own_function, {"table": table}, folder / "function.fnets", inputs=inputs)
    (folder / "expected.json").write_text(json.dumps({"jax": jax.__version__, "answers": expected}))


def read(folder):
    import jax

    import fnets
    from tests.export import specimens

    def only_the_program(manifest, _):
        manifest["model"]["module"] = None

    stored = json.loads((folder / "expected.json").read_text())
    if stored["jax"] == jax.__version__:
        sys.exit(f"Both environments have JAX {jax.__version__}, so this proves nothing.")
    for name, expected in stored["answers"].items():
        # Rebuilding a module owes little to the version of JAX, so one net is enough for that.
        rebuilt = [specimens.without(".jax", ".stablehlo")] if name == "BOW" else []
        for change in (only_the_program, *rebuilt):
            model = fnets.load(specimens.altered(folder / f"{name}.fnets", folder / "altered.fnets", change))
            specimens.assert_same_answers(specimens.answers(model, specimens.texts(LENGTHS)), expected)
    bare = specimens.altered(folder / "function.fnets", folder / "bare.fnets", specimens.without(".jax"))
    for path in (folder / "function.fnets", bare):
        result = fnets.export.load_function(path)(ids=[[0, 1], [], [2]], scale=[1, 1, 10])
        assert result["greatest"].tolist() == [[5, 6], [0, 0], [30, 40]]
        assert result["vectors"].to_list() == [[[1, 6], [5, 2]], [], [[3, 4]]]
    print(f"JAX {stored['jax']} to {jax.__version__}: {', '.join(stored['answers'])} and a function agree.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", help="the Pythons of the two environments")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        sys.path.append(str(ROOT))
        from fnets._engine import Replicas
        from tests.export import specimens

        Replicas.compile = specimens.quick_compile  # Each program runs once.
        {"write": write, "read": read}[options.step[0]](Path(options.step[1]))
        return
    if len(options.pythons) != 2:
        parser.error("name two Pythons")
    with tempfile.TemporaryDirectory() as folder:
        for writer, reader in (options.pythons, options.pythons[::-1]):
            subprocess.run([writer, __file__, "--step", "write", folder], check=True)
            subprocess.run([reader, __file__, "--step", "read", folder], check=True)


if __name__ == "__main__":
    main()
