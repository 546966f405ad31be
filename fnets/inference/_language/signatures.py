"""The arguments of a language model's programs, with their sizes left open. docs/format.md specifies them."""

from collections.abc import Mapping
from typing import Any

from fnets._export import ArraySpec, Port, Traceable
from fnets.inference._language.decoder import Programs, Sizes, Weights
from fnets.inference._language.sizes import PAGE_SLOTS


def _floats(name: str, *shape: int | str) -> Port:
    return Port(name, "dense", [ArraySpec(name, "float32", shape)])


def _integers(name: str, *shape: int | str) -> Port:
    return Port(name, "dense", [ArraySpec(name, "int32", shape)])


def _pages(sizes: Sizes, prefix: str = "") -> list[Port]:
    return [
        _floats(f"{prefix}key_pages", f"{prefix}pages", sizes.kv_heads, sizes.head_size, PAGE_SLOTS),
        _floats(f"{prefix}value_pages", f"{prefix}pages", sizes.kv_heads, PAGE_SLOTS, sizes.head_size),
    ]


def _view(prefix: str = "") -> list[Port]:
    return [
        _integers(f"{prefix}owners", f"{prefix}pages"),
        _integers(f"{prefix}distances", f"{prefix}pages", "beam", PAGE_SLOTS),
    ]


def _keys(prefix: str) -> list[Port]:
    return [_integers(f"{prefix}_offsets", "sequences + 1"), _integers(f"{prefix}_rows", f"{prefix}_count")]


def traceables(programs: Programs, params: Mapping[str, Any], sizes: Sizes) -> dict[str, Traceable]:
    """Each program with the weights and the arrays that it takes."""
    weights = Weights.of(params)
    block = weights.decoder[0]
    width = params["words"]["w"].shape[1]
    x = _floats("x", "rows", width)
    positions = _integers("positions", "rows")
    passing = [x, positions, _integers("offsets", "sequences + 1")]
    stored = [_floats(name, "rows", sizes.kv_heads * sizes.head_size) for name in ("keys", "values")]
    attended_width = block["block"]["attention"]["output"]["w"].shape[0]
    stepping = [
        _floats("x", "lanes * beam", width),
        _integers("positions", "lanes"),
        _integers("slots", "lanes * beam"),
    ]
    arguments = {
        "embed": (weights.embedding, [_integers("ids", "rows"), positions]),
        "read": (block, [*passing, *_keys("key")]),
        "store": ({}, [*_pages(sizes), *stored, _integers("slots", "rows")]),
        "attend": (block, [*_pages(sizes), *stepping, *_view()]),
        "finish": (block, [x, _floats("attended", "rows", attended_width)]),
        "head": (weights.head, [x, _integers("tokens", "rows")]),
    }
    if weights.encoder:
        finishing = [stepping[0], _floats("attended", "lanes * beam", attended_width), stepping[1]]
        arguments |= {
            "read": (block, [*passing, *_keys("key"), _floats("memory", "memory_size", width), *_keys("memory")]),
            "finish": (block, [*finishing, *_pages(sizes, "memory_"), *_view("memory_")]),
            "encode": (weights.encoder[0], passing),
            "normalise": (weights.encoder_norm, [x]),
            "remember": (block, [x]),
        }
    return {name: Traceable(programs[name], *own) for name, own in arguments.items()}
