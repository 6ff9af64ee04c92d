import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from a2c_ppo_acktr.core.types import ObservationPart
from a2c_ppo_acktr.rollout.frames import FrameRing

PART = ObservationPart("image", (2, 3, 1), "uint8", 255)


@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.integers(0, 7),
    st.integers(1, 3),
    st.integers(1, 5),
)
def test_the_ring_agrees_with_a_naive_buffer_across_wrap_around(seed, steps, spare, slots, depth):
    generator, capacity, history = np.random.default_rng(seed), steps + spare, depth - 1
    total = 8 * steps
    frames = generator.integers(1, 256, (history + total + 1, slots, *PART.shape), np.uint8)
    first = generator.random((history + total + 1, slots)) < 0.25
    first[history] = True
    usable = generator.random((total, slots)) < 0.8
    usable[:, 0] = True
    names = np.arange(total * slots, dtype=np.float32).reshape(total, slots, 1)  # as the actions
    naive = np.zeros((total + 1, slots, depth, *PART.shape), np.uint8)
    for step in range(total + 1):
        goes_on = ~first[history + step]
        naive[step, goes_on, :-1] = naive[step - 1, goes_on, 1:]
        naive[step, :, -1] = frames[history + step]

    ring = FrameRing([PART], 1, capacity, slots, depth, torch.device("cpu"))
    sampler = torch.Generator().manual_seed(seed)
    for start in range(0, total, steps):
        stop = start + steps
        framed = slice(start, stop + depth)
        pieces = map(torch.tensor, (first[framed], names[start:stop], usable[start:stop]))
        ring.add({"image": torch.tensor(frames[framed])}, *pieces)

        rows = ring.sample(6000, sampler)
        drawn = ring.actions[rows, 0].long().numpy()
        held = slice(max(0, stop - capacity), stop)
        found, counts = np.unique(drawn, return_counts=True)
        assert found.tolist() == names[held][usable[held]].ravel().tolist()
        assert np.abs(counts - counts.mean()).max() <= 5.5 * counts.mean() ** 0.5  # uniform
        rows, (step, slot) = rows[:300], np.divmod(drawn[:300], slots)
        np.testing.assert_array_equal(ring.stacks(rows)["image"], naive[step, slot])
        expected = naive[step + 1, slot]
        expected[first[history + step + 1, slot]] = 0
        np.testing.assert_array_equal(ring.next_stacks(rows)["image"], expected)


def test_steps_whose_frames_a_restart_replaced_are_no_longer_drawn():
    ring = FrameRing([PART], 1, 8, 1, 3, torch.device("cpu"))
    first, usable = torch.zeros(7, 1, dtype=torch.bool), torch.ones(4, 1, dtype=torch.bool)
    for value in (1, 2):
        frames = torch.full((7, 1, *PART.shape), value, dtype=torch.uint8)
        ring.add({"image": frames}, first, torch.zeros(4, 1, 1), usable)
    assert ring.sample(500, torch.Generator()).unique().tolist() == [0, 1, 4, 5, 6, 7]
