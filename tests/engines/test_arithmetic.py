"""Torch's global settings for a GPU run, as far as a CPU can show them."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from a2c_ppo_acktr.training.arithmetic import repeatable_arithmetic
from tests.support.runs import tiny_config

OWNERS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)


@pytest.fixture
def current(monkeypatch):
    devices = []

    @contextmanager
    def device(name):
        devices.append(name)
        yield
        devices.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    return devices


def precisions():
    return [each.fp32_precision for each in OWNERS]


@pytest.mark.parametrize(("precision", "expected"), [("float32", "ieee"), ("tf32", "tf32")])
def test_a_simulator_may_have_set_tf32_in_the_new_way(current, request, precision, expected):
    for owner, theirs in zip(OWNERS, ("tf32", "ieee", "tf32"), strict=True):
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = theirs
    before = precisions()
    with repeatable_arithmetic(tiny_config(device="cuda", precision=precision)):
        assert [each.replace("none", "ieee") for each in precisions()] == [expected] * 3
    assert precisions() == before


def test_the_named_gpu_is_current_and_the_old_flags_are_readable_afterwards(current):
    with repeatable_arithmetic(tiny_config(device="cuda:1", precision="tf32")):
        assert current == ["cuda:1"] and torch.backends.cudnn.benchmark
    assert not current and not torch.backends.cudnn.benchmark
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_callback_can_use_the_older_flags_as_torch_export_does(current, precision):
    with repeatable_arithmetic(tiny_config(device="cuda", precision=precision)):
        assert torch.backends.cudnn.allow_tf32 == (precision == "tf32")
        with torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cudnn.enabled
