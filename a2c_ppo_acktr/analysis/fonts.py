"""Chooses the fonts that Matplotlib turns to for letters that a figure's own font lacks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.text import Text

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn

# Fonts of Linux, macOS and Windows that cover many scripts; then one that Matplotlib brings along.
_FALLBACKS = (
    *("Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Arabic", "Noto Sans Thai", "Symbola"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "STIXGeneral"),
)


def require_font(name: str) -> None:
    if name not in (names := get_font_names()):
        raise UsageError(f"--font: {name!r} is not installed.{did_you_mean(name, names)}")


@contextmanager
def fallback_fonts(figure: Figure) -> Iterator[None]:
    """Add the fallbacks behind the font of each text. Save the figure within this block."""
    installed = [name for name in _FALLBACKS if name in get_font_names()]
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*text.get_fontfamily(), *installed])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if any(str(each.message).startswith("Glyph") for each in caught):
        warn(
            "Some letters are drawn as boxes, since the font lacks them. Give a2c-ppo plot a "
            "--font that has them, such as one of the Noto fonts."
        )
