"""Finds an installed font for each letter of a figure, or says which font is missing."""

import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn

_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "FULLWIDTH", "BOPOMOFO")
_PLACEHOLDERS = "Last Resort"  # Matplotlib's font of boxes, which has every letter


def require_font(name: str) -> None:
    names = {font.name for font in _installed()}
    if name not in names:
        raise UsageError(f"--font: {name!r} is not installed.{did_you_mean(name, names)}")


@contextmanager
def fitting_fonts(figure: Figure) -> Iterator[None]:
    """Save the figure within this block. Each text keeps its font, and gains others behind it."""
    missing: set[str] = set()
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            own = font_manager.findfont(text.get_fontproperties())
            letters = _lacked(own, {each for each in text.get_text() if each.isprintable()})
            families = list(text.get_fontfamily())
            for font in _installed() if letters else ():
                if letters and (rest := _lacked(font.fname, letters)) != letters:
                    families, letters = [*families, font.name], rest
            text.set_fontfamily(families)
            missing |= letters
    if missing:
        fonts = " and ".join(sorted(set(map(_font_for, missing))))
        warn(
            f"No installed font has {' '.join(sorted(missing)[:8])}, so boxes are drawn. "
            f"Install {fonts}, and draw the figure again."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _installed() -> list[font_manager.FontEntry]:
    """Upright fonts, sans serif first. Matplotlib's own list lacks those installed since."""
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError, NotImplementedError):  # such as a font of bitmaps
            manager.addfont(path)
    fonts = [
        font
        for font in manager.ttflist
        if font.style == "normal"
        and font.weight in (400, "normal")
        and not font.name.startswith(_PLACEHOLDERS)
    ]
    return sorted(fonts, key=lambda font: ("Mono" in font.name, "Sans" not in font.name, font.name))


def _lacked(path: str, letters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(path)
    except (OSError, RuntimeError):  # removed since it was listed
        return letters
    return {letter for letter in letters if not font.get_char_index(ord(letter))}


def _font_for(letter: str) -> str:
    script = unicodedata.name(letter, "?").replace("-", " ").split()[0]
    if script in _EAST_ASIAN:
        return "Noto Sans CJK (on Debian, fonts-noto-cjk)"
    if unicodedata.category(letter)[0] in "LM" and script != "?":
        return f"Noto Sans {script.title()} (on Debian, fonts-noto-core)"
    return "Symbola (on Debian, fonts-symbola)"
