"""The bridge: what its views hold, what crosses it, and what it refuses."""

import math

import mujoco
import numpy as np
import pytest
import torch

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.envs.physics.simulator import BridgeError, Diverged
from tests.envs.physics.support import (
    CRANE,
    CRATE_SPEED,
    RAIL_SPEED,
    Crane,
    both,
    make,
    play,
    random_actions,
)
from tests.transport.test_device_path import Border

STILL = torch.zeros(4, 2)


def step(bridge, controls=STILL):
    bridge.write_controls(controls)
    return bridge.step()


def snapshot(bridge):
    return [*bridge.state_dict()["arrays"].values(), bridge._packets[bridge._current].clone()]


def same(first, second):
    return all(a.equal(b) for a, b in zip(first, second, strict=True))


@both
def test_views_hold_what_plain_mujoco_computes_from_the_same_state(backend):
    env = make(backend)
    model = mujoco.MjModel.from_xml_path(str(Crane.xml_file))
    data, velocity = mujoco.MjData(model), np.zeros(6)

    def check(state):
        for row in range(4):
            data.qpos[:], data.qvel[:] = state.qpos[row], state.qvel[row]
            mujoco.mj_forward(model, data)
            names = ("gyro", "turn", "tip")
            pairs = [(state.sensor(name), data.sensor(name).data) for name in names]
            for name in ("crate", "hand"):
                body = data.body(name)
                mujoco.mj_objectVelocity(
                    model, data, mujoco.mjtObj.mjOBJ_XBODY, body.id, velocity, 0
                )
                wanted = (body.xpos, body.xquat, velocity[3:].copy(), velocity[:3].copy())
                pairs += zip(state.body(name), wanted, strict=True)
            for view, expected in pairs:
                np.testing.assert_allclose(view[row], expected, atol=1e-5)

    env.reset(seed=0)
    check(env.bridge.state)
    for controls in random_actions(env, 5):
        check(state := step(env.bridge, controls))
    assert state.ctrl.equal(controls.double())
    assert state.steps.tolist() == [5] * 4
    assert env.single_action_space.high.tolist() == [1, math.inf]


@both
def test_a_touch_sensor_feels_the_weight_of_its_row(backend):
    bridge = make(backend).bridge
    start = bridge.rest(4)
    start.mass[:, 1] = masses = torch.tensor([10.0, 16, 20, 30])
    bridge.reset(np.arange(4), start)
    for _ in range(20):
        state = step(bridge)
    assert state.sensor("touch")[:, 0].numpy() == pytest.approx(9.81 * masses.numpy(), rel=0.02)


@both
def test_each_row_has_its_own_mass_and_friction(backend):
    bridge = make(backend).bridge
    start = bridge.rest(4)
    assert (start.mass[0, 0], start.friction[0, 0]) == (2, 1)
    start.mass[:, 0] = masses = torch.tensor([1.0, 2, 4, 8])
    start.friction[:, 0] = torch.tensor([0.05, 0.1, 0.2, 0.4])
    start.qvel[:, CRATE_SPEED] = 2
    bridge.reset(np.arange(4), start)
    for _ in range(10):
        state = step(bridge, torch.tensor([[0.0, 5]]).repeat(4, 1))
    assert state.qvel[:, RAIL_SPEED].numpy() == pytest.approx(5 * 0.2 / masses.numpy(), rel=1e-4)
    slowing = 2 - state.qvel[:, CRATE_SPEED]
    assert (slowing[1:] / slowing[:-1]).numpy() == pytest.approx(2, rel=0.25)


@both
def test_a_reset_touches_and_uploads_only_its_rows(backend):
    bridge, untouched = make(backend).bridge, make(backend).bridge
    for each in (bridge, untouched):
        step(each)
    start = bridge.rest(2)
    start.goal[:, 0] = torch.tensor([10, 30])
    start.qvel[:, RAIL_SPEED] = start.goal[:, 0]
    start.qpos[:, 1:5] *= 2
    before = dict(bridge.transfers.totals)
    state = bridge.reset(np.array([1, 3]), start)
    spent = {name: total - before[name] for name, total in bridge.transfers.totals.items()}
    assert (spent["downloads"], spent["uploads"], spent["syncs"]) == (1, 1, 1)
    assert spent["upload_bytes"] == 2 * 8 * (bridge.model.width + 1)
    assert state.qpos[1, 1:5].tolist() == [1, 0, 0, 0]
    assert state.steps.tolist() == [1, 0, 1, 0]
    state = step(bridge)
    assert state.goal[:, 0].tolist() == state.qvel[:, RAIL_SPEED].tolist() == [0, 10, 0, 30]
    assert state.qpos[::2].equal(step(untouched).qpos[::2])


@both
@pytest.mark.parametrize(("name", "flags"), [("HalfCheetah-v5", 0), ("Hopper-v5", 1), (CRANE, 1)])
def test_a_step_is_one_pair_of_transfers_and_a_reset_one_more(backend, name, flags):
    env = make(backend, name, max_episode_steps=25)
    env.reset(seed=0)
    seen = set()
    for actions in random_actions(env, 30):
        before = env.counters()
        _, _, terminated, truncated, _ = env.step(actions)
        spent = {name: total - before[name] for name, total in env.counters().items()}
        seen.add(resets := bool((terminated | truncated).any()))
        assert spent["uploads"] == 1 + resets
        assert spent["downloads"] == spent["syncs"] == 1 + flags + resets
        assert resets or spent["download_bytes"] == actions.nbytes + 4 * flags
        assert min(spent.values()) > 0
    assert seen == {False, True}


@both
@pytest.mark.parametrize(
    ("name", "flags"),
    [("HalfCheetah-v5", 0), ("InvertedPendulum-v5", 1), ("Hopper-v5", 1), ("Walker2d-v5", 1)],
)
def test_nothing_else_crosses_to_the_device_or_waits_for_it(backend, name, flags):
    env = make(backend, name, device="meta", max_episode_steps=3)
    actions = random_actions(env, 1)[0].to("meta")
    with Border() as border:
        env.reset(seed=0)
    assert (border.uploads, border.downloads) == (1, 1)
    for resets in (0, 0, 1, 0):
        with Border() as border:
            *tensors, info = env.step(actions)
        assert (border.uploads, border.downloads) == (1 + resets, 1 + flags + resets)
        assert all(each.is_meta for each in (*tensors, info["final_obs"]))


def changed(bridge, name, column, value):
    start = bridge.rest(2)
    getattr(start, name)[1, column] = value
    return bridge.reset(np.array([0, 2]), start)


def replaced(bridge, change):
    start = bridge.rest(2)
    return bridge.reset(np.array([0, 2]), start._replace(qvel=change(start.qvel)))


MISTAKES = [
    (lambda b: b.write_controls(STILL[:3]), r"shape \(4, 2\), not \(3, 2\)"),
    (lambda b: b.write_controls(STILL.long()), "dtype torch.float32 or torch.float64, not"),
    (lambda b: b.write_controls(STILL.to("meta")), "device cpu, not meta"),
    (lambda b: b.write_controls(STILL.numpy()), "a tensor, not ndarray"),
    (lambda b: b.write_controls(STILL / 0), "environments 0, 1, 2, 3 are NaN"),
    (lambda b: b.write_controls(STILL + 1e20), "huge"),
    (lambda b: b.step(), "came before its controls"),
    (lambda b: b.read_flags("Flags", torch.zeros(4)), "dtype torch.bool"),
    (lambda b: b.state.sensor("unread"), "not among the sensors"),
    (lambda b: b.state.body("crat"), "Did you mean crate"),
    (lambda b: b.state.act, "not among the fields"),
    (lambda b: b.reset(np.array([0]), tuple(b.rest(1))), "needs a Start"),
    (lambda b: replaced(b, lambda qvel: qvel[:, 1:]), "qvel must have the shape"),
    (lambda b: replaced(b, torch.Tensor.half), "qvel must have the dtype"),
    (lambda b: replaced(b, lambda qvel: qvel.to("meta")), "qvel must be on the device"),
    (lambda b: changed(b, "qpos", 0, math.nan), "environment 2 has a NaN.* in qpos"),
    (lambda b: changed(b, "qvel", 0, -math.inf), "infinite.* in qvel"),
    (lambda b: changed(b, "qpos", 1, 0), r"zero quaternion in qpos\[1:5\]"),
    (lambda b: changed(b, "mass", 0, 0), "mass that is not positive"),
    (lambda b: changed(b, "friction", 0, -1), "negative friction"),
]


@both
def test_each_mistake_has_its_error_and_leaves_the_simulator_as_it_was(backend):
    env, twin = make(backend), make(backend)
    for each in (env, twin):
        each.reset(seed=0)
        each.step(STILL)
    for mistake, message in MISTAKES:
        with pytest.raises(EnvError, match=message):
            mistake(env.bridge)
        assert same(snapshot(env.bridge), snapshot(twin.bridge)), message
    actions = random_actions(env, 10)
    assert play(env, actions).equal(play(twin, actions))


@both
def test_nothing_works_after_close_but_close(backend):
    env = make(backend)
    bridge, state = env.bridge, env.state_dict()
    bridge.write_controls(STILL)
    env.close()
    env.close()
    for use in (
        bridge.step,
        env.state_dict,
        lambda: bridge.write_controls(STILL),
        lambda: env.step(STILL),
        lambda: env.reset(seed=0),
        lambda: env.load_state_dict(state),
    ):
        with pytest.raises(BridgeError, match="has been closed"):
            use()


@both
def test_a_row_that_diverges_is_reported_until_it_is_reset(backend):
    bridge = make(backend).bridge
    changed(bridge, "qvel", slice(4), 1e9)
    for use in (lambda: step(bridge), lambda: step(bridge), bridge.state_dict):
        with pytest.raises(Diverged, match="diverged in environment 2:") as caught:
            use()
        assert caught.value.rows == [2]
    bridge.reset(np.array([2]), bridge.rest(1))
    assert step(bridge).steps.tolist() == [2, 2, 1, 2]


@pytest.mark.cuda
@both
def test_cuda_gets_the_same_states_through_pinned_buffers(backend):
    bridges = [make(backend, device=device).bridge for device in ("cpu", "cuda")]
    on_gpu = bridges[1]
    buffers = (on_gpu._packet, on_gpu._flags, on_gpu._starts, on_gpu._started)
    assert all(each.is_pinned() for each in (*buffers, *on_gpu._controls.values()))
    for turn, controls in enumerate(torch.linspace(-1, 1, 160).view(20, 4, 2)):
        packets = []
        for bridge in bridges:
            step(bridge, controls.to(bridge.device))
            bridge.reset(np.array([turn % 4]), bridge.rest(1))
            packets.append(bridge._packets[bridge._current].cpu())
        assert packets[0].equal(packets[1])


@pytest.mark.cuda
@both
def test_cuda_resumes_exactly(backend):
    env, other = make(backend, device="cuda"), make(backend, device="cuda")
    actions = random_actions(env, 20)
    env.reset(seed=0)
    play(env, actions)
    other.load_state_dict(env.state_dict())
    assert play(other, actions).equal(play(env, actions))
