"""Writes docs/flags.md from the configuration. ``make docs`` runs this."""

import dataclasses
from pathlib import Path

from a2c_ppo_acktr.cli.flags import default_text, how_to_parse
from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.sections import SECTIONS


def flags_page() -> str:
    """Return the manual's table of every flag, as Markdown."""
    lines = [
        "# Flags",
        "",
        "Generated from the code by `make docs`. A switch such as `--use-gae` is turned off by",
        "`--no-use-gae`. [Training](training.md#settings) covers defaults, presets and files.",
    ]
    for section in SECTIONS:
        lines += ["", f"## {section.__doc__}", "", "| Flag | Meaning |", "|---|---|"]
        for field in dataclasses.fields(section):
            value = how_to_parse(field).get("metavar", "")
            names = (field.name, *field.metadata["aliases"])
            usage = ", ".join(f"`{flag(name)} {value}".strip() + "`" for name in names)
            meaning = field.metadata["help"] + default_text(field)
            lines.append(
                "| {} | {} |".format(usage.replace("|", "\\|"), meaning.replace("<", "\\<"))
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "flags.md").write_text(flags_page())
