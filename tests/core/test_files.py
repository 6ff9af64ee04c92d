from pathlib import Path

import pytest

from a2c_ppo_acktr import UsageError, load_config
from a2c_ppo_acktr.core.files import read_text

WESTERN = ["é", "Müller", "Größe", "año", "1\xa0234", "€", "Ø", "ça", "µ", "°"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_short_file_with_one_foreign_word_is_read_rightly(encoding):
    path = Path("a.csv")
    for word in WESTERN + ["蛇", "робот", "Łódź"] * (encoding != "cp1252"):
        path.write_bytes(f"name,low\r\n{word},0".encode(encoding))
        assert read_text(path) == f"name,low\n{word},0"


def test_settings_in_a_code_page_are_refused_and_not_misread(tmp_path):
    (tmp_path / "a.toml").write_bytes('log_dir = "робот"'.encode("cp1251"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        load_config(file="a.toml")


@pytest.mark.parametrize("name", ["plain", "é", "робот"])
def test_settings_in_utf8_are_read(tmp_path, name):
    (tmp_path / "a.toml").write_bytes(f'log_dir = "{name}"'.encode())
    assert load_config(file="a.toml").log_dir == name


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (r'log_dir = "runs\new"', r"single quotes: 'runs\new'"),
        (r'init-from = "C:\Users\me"', r"single quotes: 'C:\Users\me'"),
        (r'env_kwargs = { model = "models\robot.xml" }', "single quotes"),
        ("lr\xa0= 0.1", "invisible no-break space"),
        ("\u200blr = 0.1", "invisible zero width space"),
    ],
)
def test_a_slip_that_toml_would_misread_is_named_with_its_line(line, said):
    Path("a.toml").write_text(f"# Don't\xa0edit\n{line}\n", "utf-8")
    with pytest.raises(UsageError, match="a.toml, line 2") as refusal:
        load_config(file="a.toml")
    assert said in str(refusal.value)


def test_escapes_that_are_meant_are_read():
    lines = [
        r"log_dir = 'runs\new'",
        r'save_dir = "a\\t\u00e9"',
        r'env_kwargs.maze = "S.\n.G' + '\xa0"',
    ]
    Path("a.toml").write_text("\n".join(lines), "utf-8")
    config = load_config(file="a.toml")
    assert (config.log_dir, config.save_dir) == (r"runs\new", r"a\té")
    assert config.env_kwargs == {"maze": "S.\n.G\xa0"}
