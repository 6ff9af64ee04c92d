import copy

import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from a2c_ppo_acktr import UsageError, load_policy
from a2c_ppo_acktr.runs.checkpoints import read_checkpoint, serialise
from tests.deploy.policies import KINDS, flat, save_policy
from tests.support.runs import ENVS, tiny_run


@pytest.mark.parametrize("kind", KINDS)
def test_it_acts_as_the_collector_did(saved, kind):
    path, tape = saved(kind)
    policy = load_policy(path)
    space = policy.action_space
    assert sum(moment.first for moment in tape) > 2
    assert len({flat(space, moment.action).tobytes() for moment in tape}) > 1
    for moment in tape:
        if moment.first:
            policy.reset()
        action = policy(moment.observation, moment.mask)
        assert space.contains(action)
        np.testing.assert_allclose(flat(space, action), flat(space, moment.action), 1e-5, 1e-5)


@pytest.mark.parametrize("kind", ["lstm-stack", "cnn-stack", "nested", "beta"])
def test_each_row_of_a_batch_acts_as_it_would_alone(saved, kind):
    path, tape = saved(kind)
    policy = load_policy(path)
    seen, space = policy.observation_space, policy.action_space
    starts = [index for index, moment in enumerate(tape) if moment.first][:3]
    for step, moments in enumerate(zip(*(tape[start:] for start in starts), strict=False)):
        flags, batch = [each.first for each in moments], [each.observation for each in moments]
        if step % 2:  # as a vector environment gives it, or else as a list
            batch = concatenate(seen, batch, create_empty_array(seen, 3))
        policy.reset(flags if step % 2 else np.flatnonzero(flags))
        masks = None if tape[0].mask is None else np.array([each.mask for each in moments])
        assert policy.value(batch).shape == (3,)
        actions = iterate(batch_space(space, 3), policy.act(batch, masks))
        for action, moment in zip(actions, moments, strict=True):
            np.testing.assert_allclose(flat(space, action), flat(space, moment.action), atol=1e-5)


def test_values_are_the_collectors_and_need_what_the_critic_sees(tmp_path):
    settings = {"critic_keys": ["secret"], "frame_stack": 2, "recurrent_policy": True}
    tape = save_policy(tmp_path / "p.pt", env_name=f"{ENVS}:nested", **settings)
    policy = load_policy("p.pt")
    for moment in tape:
        if moment.first:
            policy.reset()
        assert policy.value(moment.observation) == pytest.approx(moment.value, abs=1e-5)
        policy(moment.observation)
    public = {key: each for key, each in tape[0].observation.items() if key != "secret"}
    with pytest.raises(UsageError, match=r"cannot give a value.*'secret'"):
        policy.value(public)
    policy(public)
    with pytest.raises(UsageError, match="came without the entries of --critic-keys"):
        policy.value(tape[0].observation)


def test_a_bad_batch_is_named(saved):
    policy, plain = load_policy(saved("gru")[0]), load_policy(saved("masks")[0])
    policy.act(np.zeros((3, 5)))
    for call, message in [
        (lambda: policy.act(np.zeros((2, 5))), "remembers 3 episode"),
        (lambda: policy.reset([True, False]), "a flag for each row"),
        (lambda: policy.act([]), "empty"),
        (lambda: policy.act(3), "For a single observation"),
        (lambda: plain.act(np.zeros((2, 5)), np.ones((3, 4))), "3 action masks for 2"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    assert [len(plain.act(np.zeros((n, 5)), np.ones((n, 4)))) for n in (2, 5)] == [2, 5]


def test_a_change_to_the_module_counts(saved):
    policy = load_policy(saved("discrete")[0])
    for option in range(4):
        with torch.no_grad():
            policy.module.actor[-1].bias[option] = 100 * (option + 1)
        assert policy(np.zeros(5)) == option - 1
    policy.module.actor.register_forward_hook(lambda _, inputs, outputs: -outputs)
    assert policy(np.zeros(5)) == -1


def test_it_needs_neither_critic_keys_nor_text(saved):
    path, tape = saved("nested")
    observation = tape[0].observation | {
        "secret": {"dials": tape[0].observation["secret"]["dials"]}
    }
    np.testing.assert_equal(load_policy(path)(observation), load_policy(path)(tape[0].observation))
    path, tape = saved("cameras")
    observation = {key: value for key, value in tape[0].observation.items() if key != "mission"}
    assert load_policy(path)(observation)[1] == tape[0].action[1]


def test_sampling_follows_the_seed_and_the_policy(saved, tmp_path):
    state = read_checkpoint(saved("discrete")[0])
    weights = state["policies"]["agent"]["weights"]
    weights["actor.4.weight"].zero_()
    weights["actor.4.bias"] = torch.tensor([0.1, 0.2, 0.6, 0.1]).log()
    (tmp_path / "p.pt").write_bytes(serialise(state))

    def draws(count, seed):
        policy = load_policy("p.pt", deterministic=False, seed=seed)
        return [policy(np.zeros(5)) for _ in range(count)]

    assert draws(40, 1) == draws(40, 1) != draws(40, 2)
    shares = np.bincount(np.add(draws(1000, 1), 1)) / 1000
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.6, 0.1], atol=0.04)


def test_masks_are_required_if_trained_with_and_always_obeyed(saved):
    masked, plain, box = (load_policy(saved(kind)[0]) for kind in ("masks", "discrete", "box"))
    with pytest.raises(UsageError, match="trained with action masks"):
        masked(np.zeros(5))
    with pytest.raises(UsageError, match="allows no value"):
        masked(np.zeros(5), [0, 0, 0, 0])
    with pytest.raises(UsageError, match="no options to mask"):
        box(np.zeros(5), [1, 1, 1])
    for policy in (masked, plain):
        assert [policy(np.zeros(5), mask) for mask in np.eye(4)] == [-1, 0, 1, 2]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros((1, 5)), r"shape \(1, 5\), but its space has shape \(5,\)"),
        ((np.zeros(5), {}), "a tuple as observation"),
        (np.full(5, np.nan), "NaN"),
    ],
)
def test_a_bad_observation_is_named_and_leaves_the_state_alone(saved, observation, message):
    path, tape = saved("lstm-stack")
    policy = load_policy(path)
    with pytest.raises(UsageError, match=message):
        policy(observation)
    np.testing.assert_allclose(policy(tape[0].observation), tape[0].action, atol=1e-6)


def test_a_run_folder_gives_its_latest_or_its_best(saved, tmp_path):
    tiny_run("run", engine="torch")
    (tmp_path / "run/checkpoints/best.pt").write_bytes(saved("box")[0].read_bytes())
    assert load_policy("run")([0, 0, 0, 0]) in (0, 1)
    assert load_policy("run", best=True).action_space.shape == (3,)
    with pytest.raises(UsageError, match="no run folder"):
        load_policy("elsewhere")


def test_a_copy_of_a_compiled_policy_acts_on_its_own(saved):
    path, tape = saved("state-std")
    policy, observation = load_policy(path), tape[0].observation
    action = flat(policy.action_space, policy(observation))
    twin = copy.deepcopy(policy)
    policy.module.actor[-1].bias.data += 1
    assert (flat(policy.action_space, twin(observation)) == action).all()
    assert (flat(policy.action_space, policy(observation)) != action).any()


def test_it_follows_weights_that_move_to_other_memory(saved):
    policy = load_policy(saved("discrete")[0])
    network = policy._network.module  # ``policy.module`` would end the use of machine code
    policy(np.zeros(5))
    network.share_memory()  # as multiprocessing does when it is asked to pickle them
    for option in range(4):
        network.actor[-1].bias.data[option] = 100 * (option + 1)
        assert policy(np.zeros(5)) == option - 1
