"""The fused kernels' cache: never stale, and never missed without cause."""

import ast
import importlib
import shutil
from pathlib import Path

import pytest

from a2c_ppo_acktr.engines.fused import constants, jit
from a2c_ppo_acktr.maths import moments

FUSED = "a2c_ppo_acktr.engines.fused"
folder_now = jit.cache_folder.__wrapped__


def test_kernels_take_nothing_from_the_package_but_through_constants():
    allowed = {f"{FUSED}.{each.stem}" for each in jit.kernel_sources()} | {f"{FUSED}.constants"}
    imported = set()
    for source in jit.kernel_sources():
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module != FUSED:
                imported.add(node.module)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{FUSED}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + each.name for each in node.names}
    assert {name for name in imported if name.startswith("a2c_ppo_acktr")} <= allowed
    others = set(Path(jit.__file__).parent.glob("*.py")) - set(jit.kernel_sources())
    assert not [each for each in others if "kernel\ndef " in each.read_text()]


def test_the_key_follows_the_value_of_a_constant(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(moments, "NORMALISED_LIMIT", 5.0)
        importlib.reload(constants)
    edited = folder_now()
    importlib.reload(constants)
    assert edited != folder_now() == jit.cache_folder()


@pytest.mark.parametrize(("edited", "same"), [("mlp", False), ("arrays", False), ("engine", True)])
def test_a_copy_shares_the_cache_until_a_kernel_is_edited(edited, same, monkeypatch):
    copy = shutil.copytree(Path(jit.__file__).parent, Path("copy"))
    monkeypatch.setattr(jit, "__file__", str(copy / "jit.py"))
    with (copy / f"{edited}.py").open("a") as file:
        file.write("BLOCK = 128\n")
    assert (folder_now() == jit.cache_folder()) == same
