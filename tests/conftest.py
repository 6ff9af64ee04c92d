import gc
import os
import tempfile
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

from a2c_ppo_acktr.cli.main import main
from tests.support.runs import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
# The tests follow the GPU path on the meta device, for which torch lacks this one kernel.
_META_KERNELS = torch.library.Library("aten", "IMPL")
_META_KERNELS.impl("_fused_adam_.tensor_lr", lambda *_, **__: None, "Meta")
# The key that signs this user's runs is made here, and not in the real home folder.
_HOME = tempfile.TemporaryDirectory(prefix="a2c-ppo-tests-")
os.environ["XDG_CONFIG_HOME"] = _HOME.name


def pytest_ignore_collect(collection_path, config):
    """``make gpu-check`` may run where only some simulators are installed."""
    needs = {"test_many_agents.py": "pettingzoo", "physics": "mujoco"}.get(collection_path.name)
    if needs and config.option.markexpr == "cuda" and not find_spec(needs):
        return True
    is_test = collection_path.name.startswith("test_") and collection_path.suffix == ".py"
    if is_test and config.option.markexpr == "cuda":
        return "mark.cuda" not in collection_path.read_text() or None
    return None


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, from which its children can import ``tests``."""
    monkeypatch.chdir(tmp_path)
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


@pytest.fixture(autouse=True)
def _no_curve(request, monkeypatch):
    """Drawing takes half of a tiny run's time, so only the tests of the run folder do it."""
    if request.path.parent.name != "runs":
        monkeypatch.setattr("a2c_ppo_acktr.training.summary.draw_learning_curve", lambda *_: None)


@pytest.fixture
def cli(capsys):
    """Run a verb in this process; returns its status, stdout and stderr."""

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run
