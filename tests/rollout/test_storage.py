from collections import deque

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from a2c_ppo_acktr.algo.rewards import ReturnScaling
from a2c_ppo_acktr.core.types import ActionLayout, GroupSpec, ObservationPart
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.device import link_to
from a2c_ppo_acktr.transport.packet import Packet

CPU = torch.device("cpu")
VECTOR = ObservationPart("vector", (2,))
IMAGE = ObservationPart("image", (3, 5, 2), "uint8", 255)
seeds = st.integers(0, 10**6)
fractions = st.sampled_from([0.0, 0.5, 0.9, 0.99, 1.0])


def spec_of(slots, *parts):
    return GroupSpec(slots, spaces.Discrete(1), spaces.Discrete(6), parts, ActionLayout((6,)))


def random_rollout(seed, steps, slots):
    generator = np.random.default_rng(seed)
    storage = RolloutStorage(spec_of(slots, VECTOR), steps, CPU)
    fate = torch.tensor(generator.random((steps, slots)))
    storage.live[:] = True
    storage.terminated[:], storage.truncated[:] = fate < 0.1, fate > 0.9
    for column in (storage.rewards, storage.values, storage.final_values):
        column[:] = torch.tensor(generator.normal(size=column.shape))
    storage.final_values *= storage.truncated
    return storage


def brute_force_return(storage, start, slot, gamma, gae_lambda):
    """The lambda-return as its definition has it: a weighted mean of n-step returns."""
    n_step_returns, rewards = [], 0.0
    for step in range(start, storage.steps):
        rewards += gamma ** (step - start) * storage.rewards[step, slot].item()
        ended = storage.terminated[step, slot] or storage.truncated[step, slot]
        value = storage.final_values[step, slot] if ended else storage.values[step + 1, slot]
        n_step_returns.append(rewards + gamma ** (step - start + 1) * value.item())
        if ended:
            break
    *shorter, longest = n_step_returns
    mixed = sum((1 - gae_lambda) * gae_lambda**n * value for n, value in enumerate(shorter))
    return mixed + gae_lambda ** len(shorter) * longest


@given(seeds, st.integers(1, 20), st.integers(1, 3), fractions, fractions)
def test_returns_match_a_brute_force_sum(seed, steps, slots, gamma, gae_lambda):
    storage = random_rollout(seed, steps, slots)
    storage.compute_returns(gamma, gae_lambda)
    expected = [
        [brute_force_return(storage, step, slot, gamma, gae_lambda) for slot in range(slots)]
        for step in range(steps)
    ]
    np.testing.assert_allclose(storage.returns[:-1], expected, atol=2e-5)
    np.testing.assert_allclose(
        storage.advantages, expected - storage.values[:-1].numpy(), atol=2e-5
    )


@given(seeds, st.integers(1, 12), st.integers(1, 5), st.data())
def test_minibatches_are_even_and_hold_every_row_once(seed, steps, slots, data):
    length = data.draw(st.integers(1, steps))
    count = data.draw(st.integers(1, -(-steps // length) * slots))
    storage = RolloutStorage(spec_of(slots, VECTOR), steps, CPU, memory_size=1)
    numbers = storage.row_numbers.float()
    storage.live[:] = True
    storage.obs["vector"][..., 1] = storage.memory[..., 0] = storage.returns[:] = numbers
    storage.actions[..., 0] = numbers[:-1]
    batches = list(storage.minibatches(count, torch.Generator().manual_seed(seed), length))

    sizes = [len(batch.weights) // length for batch in batches]
    assert len(batches) == count and max(sizes) - min(sizes) <= 1
    seen = torch.cat([batch.returns[batch.weights == 1] for batch in batches])
    assert seen.sort().values.tolist() == list(range(steps * slots))
    for batch in batches:
        assert batch.inputs.obs["vector"][:, 0, 1].equal(batch.returns)
        assert batch.actions[:, 0].equal(batch.returns)
        sequences = batch.returns.view(length, -1)
        assert batch.inputs.memory[:, 0].equal(sequences[0])
        assert (sequences.diff(dim=0)[batch.weights.view(length, -1)[1:] == 1] == slots).all()


def test_minibatches_are_shuffled_anew_each_time():
    storage, generator = random_rollout(0, 16, 4), torch.Generator().manual_seed(0)
    first, second = (next(storage.minibatches(1, generator)).values for _ in range(2))
    assert not first.equal(second) and not first.equal(storage.values[:-1].flatten())


@pytest.mark.parametrize("part", [VECTOR, IMAGE], ids=["vector", "image"])
@given(seeds, st.integers(1, 7), st.integers(1, 3), st.integers(1, 6), fractions)
def test_stacks_equal_those_of_a_full_stack_buffer(part, seed, steps, slots, depth, end_rate):
    generator, spec = np.random.default_rng(seed), spec_of(slots, part)
    storage, packet = RolloutStorage(spec, steps, CPU, depth), Packet.over(spec, slots)
    link, blank = link_to(storage.records), np.zeros(part.shape, part.dtype)
    naive = [deque(maxlen=depth) for _ in range(slots)]

    def arrive(row, first):
        packet.obs[part.name][:] = generator.integers(1, 256, (slots, *part.shape))
        packet.first[:] = first
        link.upload(packet, storage.history + row, slice(0, slots))
        for slot, stack in enumerate(naive):
            stack.extend([blank] * depth * bool(packet.first[slot]))
            stack.append(packet.obs[part.name][slot].copy())
        acted_on = storage.inputs(storage.row_numbers[row]).obs[part.name]
        assert acted_on.numpy().tobytes() == np.array(naive).tobytes()
        return np.array(naive)

    stacks = [arrive(0, True)]
    for _ in range(4):
        stacks, finals = stacks[-1:], []
        for step in range(steps):
            ended = generator.random(slots) < end_rate / 2
            cut = np.flatnonzero(ended & (generator.random(slots) < 0.5))
            packet.final_obs[part.name][:] = generator.integers(1, 256, (slots, *part.shape))
            finals += [[*list(naive[n])[1:], packet.final_obs[part.name][n].copy()] for n in cut]
            if len(cut):
                storage.add_finals(step, cut, packet.final_records[cut])
            stacks.append(arrive(step + 1, ended))
        rows = generator.permutation((steps + 1) * slots)
        sampled = storage.inputs(torch.tensor(rows)).obs[part.name]
        assert sampled.numpy().tobytes() == np.concatenate(stacks)[rows].tobytes()
        rebuilt = storage.final_inputs()
        assert (rebuilt[1].obs[part.name].numpy().tobytes() if rebuilt else b"") == np.array(
            finals
        ).tobytes()
        storage.after_update()


def test_atari_storage_is_a_fifteenth_of_float_stacks_and_a_quarter_of_byte_stacks():
    spec = spec_of(8, ObservationPart("image", (84, 84, 1), "uint8", 255))
    byte_stacks = 129 * 8 * 4 * 84 * 84
    ours = RolloutStorage(spec, 128, CPU, frame_stack=4).records.nbytes
    assert 4 * byte_stacks / ours >= 15 and byte_stacks / ours >= 3.8


def test_the_size_that_is_promised_is_the_size_that_is_allocated():
    spec = spec_of(3, VECTOR, IMAGE)
    tensors = vars(RolloutStorage(spec, 7, CPU, frame_stack=4, memory_size=5)).values()
    blocks = [each.untyped_storage() for each in tensors if isinstance(each, torch.Tensor)]
    allocated = sum({block.data_ptr(): block.nbytes() for block in blocks}.values())
    assert RolloutStorage.bytes_needed(spec, 7, 4, 5) == allocated


@given(seeds, st.integers(1, 9), fractions)
def test_rewards_are_divided_by_the_spread_of_every_discounted_sum_so_far(seed, steps, gamma):
    generator, slots = np.random.default_rng(seed), 30
    storage = RolloutStorage(spec_of(slots, VECTOR), steps, CPU)
    scaling, running, sums = ReturnScaling(storage, gamma), np.zeros(slots), []
    for _ in range(3):
        rewards, first = (
            generator.normal(1, 5, (steps, slots)),
            generator.random((steps, slots)) < 0.2,
        )
        storage.rewards[:], storage.first[:-1] = torch.tensor(rewards), torch.tensor(first)
        storage.live[:] = True
        for step in range(steps):
            running = running * gamma * ~first[step] + rewards[step]
            sums.append(running)
        scaling.apply()
        np.testing.assert_allclose(
            storage.rewards, np.clip(rewards / np.std(sums), -10, 10), rtol=1e-4
        )
