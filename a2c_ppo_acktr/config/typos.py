"""Refuses two slips in a TOML or YAML file that its parser would misread, or would not name."""

import re
import unicodedata
from pathlib import Path

from a2c_ppo_acktr.core.errors import UsageError

# A string, a comment, or a character beyond ASCII that stands outside both.
_TOKEN = re.compile(r'''(?s)""".*?"""|'{3}.*?'{3}|"(?:\\.|[^"])*"|'[^']*'|#[^\n]*|[^\0-\x7f]''')
# A string whose backslashes stand alone. Whoever doubles one, after a server's name, means escapes.
_HAS_ESCAPES = re.compile(r'"(\\\\)?[^\\]*(\\(?!["\\]|u[0-9a-fA-F]{4})[^\\]*)+"')
_PATH = re.compile(r'"([A-Za-z]:|\.\.?)\\.*|.*\.[A-Za-z]\w{1,4}"')
_KEY_OF_A_PATH = re.compile(r"(dir|folder|file|path|from|experts|policy)\W*$")


def refuse_typos(path: Path, text: str) -> None:
    """Refuse an invisible character, and a Windows path whose backslashes would be escapes."""
    for found in _TOKEN.finditer(text):
        token, start = found[0], found.start()
        before = text[text.rfind("\n", 0, start) + 1 : start]
        if len(token) == 1 and not token.isprintable():
            name = unicodedata.name(token, f"character U+{ord(token):04X}").lower()
            problem = f"it has an invisible {name}, as copied text often has. Type it again"
        elif _HAS_ESCAPES.fullmatch(token) and (
            _PATH.fullmatch(token) or _KEY_OF_A_PATH.search(before)
        ):
            problem = (
                f"a backslash in double quotes starts an escape, such as \\n for a line break. "
                f"Write the path in single quotes: '{token[1:-1]}'"
            )
        else:
            continue
        line = text.count("\n", 0, start) + 1
        raise UsageError(f"{path}, line {line}: {problem}.")
