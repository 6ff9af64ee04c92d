import os
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2c_ppo_acktr.core import machine
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import even_slices
from a2c_ppo_acktr.envs.pool.layout import WorkerLayout, share_out
from tests.support.runs import ENVS, episodes, tiny_config, tiny_run, wait_until


@pytest.mark.parametrize(
    "settings",
    [{"env_name": "Hopper-v5"}, {"engine": "torch", "num_lanes": 2, "algo": "a2c"}],
    ids=["compiled", "torch"],
)
def test_the_worker_count_changes_no_bit(settings):
    def outcome(workers, seed=1):
        folder = f"{workers}-{seed}"
        sizes = {"num_processes": 7, "num_env_steps": 560, "num_workers": workers}
        return tiny_run(folder, seed=seed, **sizes, **settings).weights_sha256, episodes(folder)

    first, *others = (outcome(workers) for workers in (0, 1, 2, 3, None))
    assert first[1] and others == [first] * 4
    assert outcome(0, seed=2)[0] != first[0]


def test_workers_step_while_the_caller_is_free_and_never_load_torch(tmp_path):
    kwargs = {"fault": "hang", "after": 1, "notes": str(tmp_path)}
    config = tiny_config(env_name=f"{ENVS}:Faulty", env_kwargs=kwargs, num_workers=1)
    with closing(make_envs(config).open(0, 2)) as pool:
        pool.reset()
        for lane in (0, 1):  # neither would return if it waited for the step
            pool.send(lane, {MAIN_GROUP: np.zeros((2, 2), np.float32)})
        wait_until(lambda: (tmp_path / "hung").exists() and (tmp_path / "hung").read_text())
        worker = int((tmp_path / "hung").read_text())
        with open(f"/proc/{worker}/maps") as maps:  # noqa: PTH123
            assert worker != os.getpid() and "libtorch" not in maps.read()


@pytest.mark.parametrize(
    ("slots", "seconds", "cores", "expected"),
    [
        (1, 1e-3, 8, (0, True)),
        (4, 10e-6, 8, (0, True)),  # a few CartPoles are not worth the hand-over
        (16, 55e-6, 1, (0, True)),
        (16, 55e-6, 2, (1, True)),
        (16, 55e-6, 16, (8, False)),
        (16, 55e-6, 64, (16, False)),
        (16, 10e-6, 64, (4, False)),
    ],
)
def test_the_automatic_worker_count(slots, seconds, cores, expected):
    assert WorkerLayout.automatic(slots, seconds, cores) == expected


@given(st.integers(2, 40), st.integers(1, 2), st.data())
def test_slots_are_shared_out_evenly_and_once(slots, lanes, data):
    shares = share_out(even_slices(slots, lanes), data.draw(st.integers(1, slots)))
    assert sorted(slot for share in shares for owned in share for slot in owned) == list(
        range(slots)
    )
    loads = [sum(map(len, share)) for share in shares]
    assert min(loads) >= 1 and max(loads) - min(loads) <= 1


@pytest.mark.parametrize(
    ("cgroups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 6),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_cores_respect_affinity_and_cgroups(tmp_path, monkeypatch, cgroups, files, cores):
    for name, text in (files | {"own": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    assert machine.usable_cores() == cores


def test_neighbouring_seeds_share_no_environment():
    seeds = {derive_seed(seed, Stream.ENVIRONMENT, slot) for seed in range(8) for slot in range(32)}
    assert len(seeds) == 8 * 32
