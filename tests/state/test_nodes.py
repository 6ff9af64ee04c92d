"""Values that go into a checkpoint as JSON, and come back."""

import numpy as np
import pytest

from a2c_ppo_acktr.state.nodes import encode
from a2c_ppo_acktr.state.rebuild import decode


@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_goes_on_where_it_was_saved(kind, bits):
    generator = kind(getattr(np.random, bits)(3))
    generator.standard_normal(3)
    restored = decode(encode(generator))
    assert restored.standard_normal(5).tolist() == generator.standard_normal(5).tolist()
