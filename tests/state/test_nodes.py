"""Values that go into a checkpoint as JSON, and come back."""

import numpy as np
import pytest

from a2c_ppo_acktr.state.nodes import encode
from a2c_ppo_acktr.state.rebuild import NotRestored, decode


@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_goes_on_where_it_was_saved(kind, bits):
    generator = kind(getattr(np.random, bits)(3))
    generator.standard_normal(3)
    restored = decode(encode(generator))
    assert restored.standard_normal(5).tolist() == generator.standard_normal(5).tolist()


@pytest.mark.parametrize(
    "array",
    [
        np.array([(1, [2.5, 3])], [("step", "i4"), ("place", "f4", (2,))]),
        np.array([[[1], None], ["text", (2, 3)]], object),
        np.arange(6.0).reshape(2, 3).T,
    ],
    ids=["records", "objects", "transposed"],
)
def test_an_array_comes_back_with_its_type_and_layout(array):
    restored = decode(encode(array))
    assert (repr(restored), restored.strides) == (repr(array), array.strides)


@pytest.mark.parametrize(
    "node",
    [
        '["code", "mkdir"]',
        '["method", "touch", ["path", "ran"]]',
        '["object", "subprocess:Popen", {}]',
        '["enum", "pathlib", "Path", "ran"]',
        '["array", "|O", [1], "AAAAAAAAAAA="]',
    ],
)
def test_a_node_cannot_reach_code_that_the_run_does_not_have(node):
    with pytest.raises((NotRestored, LookupError, ValueError)):
        decode(node)
