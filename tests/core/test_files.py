from pathlib import Path

import pytest

from a2c_ppo_acktr import UsageError, load_config
from a2c_ppo_acktr.core.files import read_text

WESTERN = ["é", "Müller", "Größe", "año", "1\xa0234", "€", "Ø", "ça", "µ", "°"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_short_file_with_one_foreign_word_is_read_rightly(encoding):
    path = Path("a.csv")
    for word in WESTERN + ["蛇", "робот", "Łódź"] * (encoding != "cp1252"):
        for padding in (b"", b"\0" * 64):
            path.write_bytes(f"name,low\r\n{word},0".encode(encoding) + padding)
            assert read_text(path) == f"name,low\n{word},0"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_half_a_character_at_the_end_is_dropped(encoding):
    Path("a.csv").write_bytes("Größe\n蛇".encode(encoding)[:-1])
    assert read_text(Path("a.csv")) == "Größe\n"


def test_settings_in_a_code_page_are_refused_and_not_misread(tmp_path):
    (tmp_path / "a.toml").write_bytes('log_dir = "робот"'.encode("cp1251"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        load_config(file="a.toml")


@pytest.mark.parametrize("name", ["plain", "é", "робот"])
def test_settings_in_utf8_are_read(tmp_path, name):
    (tmp_path / "a.toml").write_bytes(f'log_dir = "{name}"'.encode())
    assert load_config(file="a.toml").log_dir == name
