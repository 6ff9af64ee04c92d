"""Opens an ``EnvBatch``, plays it without a policy, and keeps a copy of what it wrote."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.transport.packet import RecordLayout, observation_views

VECTORS = "tests.support.vector_envs"
TENSORS = "tests.envs.tensor.envs"
SEED = 11


def open_batch(backend, name, slots=3, lanes=1, seed=SEED, settings=None, **kwargs):
    config = Config(
        env_backend=backend,
        env_name=name,
        env_kwargs=kwargs,
        num_processes=slots,
        num_workers=0,
        **settings or {},
    )
    return make_envs(env_view(config)).open(seed, lanes)


def played(backend, name, steps, choose=None, **options):
    with closing(open_batch(backend, name, **options)) as envs:
        return play(envs, steps, choose=choose)


def play(envs, steps, start=None, choose=None):
    """Return each field as ``[steps + 1, slots]``, from a reset or from the records ``start``.

    Actions are random but allowed, the same in every call, unless ``choose(fields)`` gives them.
    """
    spec = envs.groups[MAIN_GROUP]
    layout, codec = RecordLayout(spec), ActionCodec(spec.action_space, spec.actions.masked)
    records, finals = np.zeros((2, steps + 1, spec.slots, layout.size), np.uint8)
    actions = np.zeros((steps, spec.slots, spec.actions.width), np.float32)
    fields, generator = layout.views(records), np.random.default_rng(0)
    columns = [lane[MAIN_GROUP] for lane in envs.lanes]
    if start is None:
        start = np.concatenate([np.asarray(lane[MAIN_GROUP].records) for lane in envs.reset()])
    records[0] = start
    for step in range(steps):
        if choose:
            actions[step, :, 0] = choose({name: view[step] for name, view in fields.items()})
        else:
            actions[step] = [codec.random_row(generator, m) for m in fields["action_mask"][step]]
        for lane, slots in enumerate(columns):
            envs.send(lane, {MAIN_GROUP: actions[step, slots]})
        for lane, slots in enumerate(columns):
            packet = envs.recv(lane)[MAIN_GROUP]
            cut = np.asarray(packet.truncated)  # the fields may be tensors
            records[step + 1, slots] = np.asarray(packet.records)
            finals[step + 1, slots][cut] = np.asarray(packet.final_records)[cut]
    return SimpleNamespace(
        **fields,
        spec=spec,
        records=records,
        actions=actions,
        obs=observation_views(fields),
        final_obs=observation_views(layout.views(finals)),
    )


def same_play(one, other):
    return np.array_equal(one.records, other.records) and all(
        np.array_equal(part, other.final_obs[name]) for name, part in one.final_obs.items()
    )
