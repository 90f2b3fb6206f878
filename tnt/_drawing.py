"""Putting users' text into figures, and figures into files."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure

from tnt._files import atomic
from tnt._threads import taking_turns


def literal(text: str, as_text: bool = False) -> tuple[str, dict[str, Any]]:
    """The string and the text properties that draw `text` as it is: `$` is no formula, and any script works.

    A character that no installed font has is spelled as its escape, so that names stay distinct.
    With `as_text` it is kept, for formats whose viewer chooses the font.
    """
    families = {char: _family_with(char) for char in text}
    shown = "".join(
        char if char.isprintable() and (families[char] or as_text) else char.encode("unicode_escape").decode()
        for char in text
    )
    found = dict.fromkeys(["DejaVu Sans", *filter(None, families.values())])
    return shown, {"parse_math": False, "usetex": False, "fontfamily": list(found)}


def save_figure(figure: Figure, path: Path) -> None:
    with taking_turns("warnings"), warnings.catch_warnings(), rc_context({"svg.fonttype": "none"}), atomic(path) as new:
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(new, dpi=100)


@cache
def _family_with(char: str) -> str | None:
    regular = [f for f in font_manager.fontManager.ttflist if f.style == "normal" and f.weight == 400]
    for font in sorted(regular, key=lambda f: (f.name != "DejaVu Sans", f.name)):
        placeholder = "Last Resort" in font.name  # it has a box for every character
        if (
            not placeholder
            and Path(font.fname).exists()
            and font_manager.get_font(font.fname).get_char_index(ord(char))
        ):
            return font.name
    return None
