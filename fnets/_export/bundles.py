"""The compiled part of a bundle: a program for each shape, and the weights that they share."""

import concurrent.futures
from collections.abc import Sequence
from pathlib import Path

from fnets._export.artifact import Artifact
from fnets._export.signature import Signature
from fnets.runtime import WEIGHTS_FILE, Shape, first_line, name_of, program_file, usable_cores

_SHORT_CAPACITIES = (14, 30)  # With an encoder's [CLS] and [SEP], they fill the tiles in which IREE multiplies.
_CAPACITIES = (64, 512, 4096)
_TOKENS_FOR_A_SLOT = 16
_MOST_COMPILERS = 4


def choose_shapes(signature: Signature, room: int, max_tokens: int) -> list[Shape]:
    """Shapes from the smallest, of which the last holds an example of so much `room`, if the program can take that."""
    shapes = [Shape(1, capacity) for capacity in _SHORT_CAPACITIES if signature.least_capacity <= capacity]
    for capacity in _CAPACITIES:
        shapes.append(Shape(capacity // _TOKENS_FOR_A_SLOT, capacity))
        if capacity >= room:
            break
    else:
        # A recurrence over words copies all its rows at each step, so it should have no more than it needs.
        shapes.append(Shape(1, room, max_tokens))
    ports = signature.inputs
    slots = ports[0].sequences
    if isinstance(slots, int):
        shapes = [Shape(slots, shape.capacity) for shape in shapes]
    for port in ports:
        if port.form != "dense" and isinstance(port.capacity, int):
            most = slots if isinstance(slots, int) else max(port.capacity // _TOKENS_FOR_A_SLOT, 1)
            return [Shape(most, port.capacity)]
    return shapes


def write_programs(artifact: Artifact, shapes: Sequence[Shape], processors: Sequence[str], folder: Path) -> None:
    """Compile each shape for each processor, side by side, and write them with the weights."""
    from fnets._export.iree import compile_module, module_for, write_weights

    with concurrent.futures.ThreadPoolExecutor(min(usable_cores(), _MOST_COMPILERS)) as pool:
        try:
            programs = {}
            for shape in shapes:
                module = module_for(artifact, shape)
                for processor in processors:
                    programs[folder / program_file(processor, shape)] = pool.submit(compile_module, module, processor)
            for path, program in programs.items():
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(program.result())
        except OSError:
            raise
        except Exception as error:  # Neither JAX nor IREE promises how it refuses.
            raise ValueError(
                f"IREE cannot compile {name_of(artifact.source)}: {first_line(error)}. Run it with fnets serve."
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)
    write_weights(artifact, folder / WEIGHTS_FILE)
