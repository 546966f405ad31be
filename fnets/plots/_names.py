"""A user's labels and words in a figure: as plain text, of a length that fits, and in fonts that have their letters."""

import collections
from collections.abc import Iterable
from typing import Any

from rich.cells import cell_len, chop_cells

from fnets.plots._figures import matplotlib_module
from fnets.runtime import printable, show_all, warn_the_caller

_WIDEST = 40  # Columns of a name. A Chinese character takes two.
_INCHES_FOR_A_COLUMN = 0.085


def _absent_from(font_file: str, characters: set[str]) -> set[str]:
    font = matplotlib_module("font_manager").get_font(font_file)
    return {character for character in characters if not font.get_char_index(ord(character))}


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Matplotlib's font families and any installed families that fill their gaps, and the characters that none has."""
    fonts = matplotlib_module("font_manager")

    def file_of(family: str) -> str:
        return fonts.findfont(fonts.FontProperties(family=[family]))

    families = list(fonts.FontProperties().get_family())
    missing = characters
    for family in families:
        missing = _absent_from(file_of(family), missing)
    sans_first = sorted(fonts.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name))
    for font in sans_first:
        if not missing:
            break
        is_regular = font.style == "normal" and font.weight == 400
        has_only_boxes = font.name.replace(" ", "").lstrip(".").startswith("LastResort")
        if is_regular and not has_only_boxes and _absent_from(font.fname, missing) != missing:
            families.append(font.name)
            missing = _absent_from(file_of(font.name), missing)
    return families, missing


def _cut(name: str) -> str:
    """Long labels often share their start, so the middle goes."""
    if cell_len(name) <= _WIDEST:
        return name
    start = chop_cells(name[:_WIDEST], _WIDEST // 2)[0]
    end = name[-_WIDEST:]
    while cell_len(end) >= _WIDEST // 2:
        end = end[1:]
    return f"{start}…{end}"


def _told_apart(drawn: dict[str, str]) -> dict[str, str]:
    """With a number after each name that looks like another."""
    alike = collections.Counter(drawn.values())
    seen = collections.Counter[str]()
    distinct = {}
    for text, name in drawn.items():
        seen[name] += 1
        if alike[name] > 1:
            name = f"{name} ({seen[name]})"
        distinct[text] = name
    return distinct


class Names:
    """How the user's texts in one figure are drawn. `names[text]` is what to write for a text.

    Attributes:
        style: the properties to give each Matplotlib text that holds a name.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        drawn = {text: printable(str(text)) for text in texts}
        families, missing = _fonts_for(set("".join(drawn.values())))
        if missing:
            warn_the_caller(
                f"Matplotlib knows no font with {show_all(sorted(missing), 3)}, so the plot has escape codes in their "
                "place. Install a font such as Noto Sans for that script, delete the folder that "
                "matplotlib.get_cachedir() names, and start Python again."
            )
        escapes = {ord(character): character.encode("unicode_escape").decode() for character in missing}
        self._drawn = _told_apart({text: _cut(name.translate(escapes)) for text, name in drawn.items()})
        self.style: dict[str, Any] = {"parse_math": False, "fontfamily": families}

    def __getitem__(self, text: str) -> str:
        return self._drawn[text]


def inches_for(names: Iterable[str]) -> float:
    """About the length of the longest name, as it is drawn."""
    return _INCHES_FOR_A_COLUMN * max(map(cell_len, names))
