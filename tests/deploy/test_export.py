import functools
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from a2c_ppo_acktr import load_policy
from a2c_ppo_acktr.runs.outputs import Output
from tests.deploy.policies import KINDS, OURS, flat, save_policy
from tests.support.runs import ROOT

PATHS = {
    "nested": {
        "observation_arm_0": ("arm", 0),
        "observation_arm_1": ("arm", 1),
        "observation_secret_dials": ("secret", "dials"),
        "observation_switches": ("switches",),
    },
    "cameras": {
        "observation_a_b": ("a b",),
        "observation_a_b_": ("a-b",),
        "observation_grey": ("grey",),
        "observation_turn": ("turn",),
    },
}


@pytest.fixture(scope="module", autouse=True)
def _one_registry():
    """The exporter would spend a third of its time building the same table of operators."""
    build_once = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    with patch.object(ONNXRegistry, "from_torchlib", build_once):
        yield


def raw_inputs(kind, moment):
    inputs = {} if moment.mask is None else {"action_mask": moment.mask[None]}
    for name, path in PATHS.get(kind, {"observation": ()}).items():
        value = moment.observation
        for key in path:
            value = value[key]
        inputs[name] = np.asarray(value)[None]
    return inputs


def printed_state(printed):
    """Zeros for each state input, made from what the command printed."""
    state = {}
    for line in printed.splitlines():
        role, name, *rest = line.split(maxsplit=3)
        if role == "input" and f"next_{name}" in printed:
            state[name] = np.zeros([1, *map(int, rest[1].strip("[]").split(",")[1:])], rest[0])
    return state


def open_exported(path):
    if path.endswith(".pt2"):
        program = torch.export.load(path).module()
        return lambda feed: {
            name: value.numpy()
            for name, value in program(**{k: torch.tensor(feed[k]) for k in sorted(feed)}).items()
        }
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    assert {each.shape[0] for each in session.get_inputs() + session.get_outputs()} == {"batch"}
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def action_rows(outputs):
    actions = [value for name, value in outputs.items() if name.startswith("action")]
    return np.concatenate([value.reshape(len(value), -1) for value in actions], 1)


@pytest.mark.parametrize(
    ("kind", "out"),
    [(kind, "p.onnx") for kind in KINDS]
    + [(kind, "p.pt2") for kind in ("lstm-stack", "masks", "nested", "cameras")],
)
def test_the_file_acts_as_the_collector_did(cli, saved, kind, out, record_property):
    path, tape = saved(kind)
    status, printed, noise = cli("export", path, "--out", out)
    assert (status, noise) == (0, "")
    assert [file.name for file in Path().iterdir() if file.is_file()] == [out]
    assert str(ROOT).encode() not in Path(out).read_bytes()
    run, zeros, space = open_exported(out), printed_state(printed), load_policy(path).action_space
    feeds, rows, state = [], [], zeros
    for moment in tape:
        feeds.append(raw_inputs(kind, moment) | (zeros if moment.first else state))
        outputs = run(feeds[-1])
        state = {name: outputs[f"next_{name}"] for name in zeros}
        rows.append(action_rows(outputs)[0])
    at_once = run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    expected = np.array([flat(space, moment.action) for moment in tape])
    error = max(np.abs(found - expected).max() for found in (rows, action_rows(at_once)))
    record_property("largest_error", float(error))
    assert error <= 1e-5 * (50 if kind == "impala" else 1)  # whose actions run to 50
    if kind == "nested":
        assert {name: (value.dtype, value.shape[1:]) for name, value in at_once.items()} == {
            "action_force": (np.float32, (1, 2)),
            "action_gear": (np.int64, (1, 2)),
            "action_more_0": (np.int8, (2,)),
            "action_more_1": (np.int32, (1,)),
        }


@pytest.mark.parametrize(
    ("out", "message"),
    [("p.pt", "must end in .onnx or .pt2"), ("d.onnx", "is a folder"), ("f/p.onnx", "f is not a")],
)
def test_a_bad_destination_is_refused(cli, saved, out, message):
    Path("d.onnx").mkdir()
    Path("f").touch()
    status, _, error = cli("export", saved("box")[0], "--out", out)
    assert status == 2 and message in error


def test_the_missing_extra_is_named(cli, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, error = cli("export", saved("box")[0], "--out", "p.onnx")
    assert status == 2 and 'pip install ".[onnx]"' in error


class Branching(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()

    def forward(self, inputs):
        return inputs["vector"] if inputs["vector"].sum() > 0 else -inputs["vector"]


def test_an_encoder_that_cannot_be_traced_leaves_the_old_file(cli):
    save_policy(Path("p.pt"), env_name=f"{OURS}:forces", encoder=f"{__name__}:Branching")
    Output(Path("p.pt2"), "export").write(b"old")
    status, _, error = cli("export", "p.pt", "--out", "p.pt2")
    assert status == 2 and error.startswith(f"error: --encoder {__name__}:Branching cannot be")
    assert Path("p.pt2").read_text() == "old"
