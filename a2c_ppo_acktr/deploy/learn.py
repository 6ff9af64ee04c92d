"""``learn``: from an environment to a policy, in one call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from a2c_ppo_acktr.config.files import env_setting, load_config
from a2c_ppo_acktr.deploy.policy import Policy
from a2c_ppo_acktr.runs.policies import read_policies, saved_policy
from a2c_ppo_acktr.training.run import EnvMaker, train

# A run stores these by name, which cannot bring back a closure, a local class or an object.
_MAY_HOLD_OBJECTS = {"env_name", "env_kwargs", "wrapper", "encoder", "network", "network_kwargs"}


def learn(
    env: str | EnvMaker, steps: int, *, callbacks: Sequence[Any] = (), **settings: Any
) -> Policy:
    """Train for ``steps`` steps, and return the policy. Its ``run_dir`` is the run's folder.

    ``env`` is an id, a class or a function that builds one environment. ``settings`` are those of
    ``load_config``. Among several groups of agents, the policy is the first learner's.
    """
    config = load_config(**env_setting(env), num_env_steps=steps, **settings)
    run_dir = train(config, callbacks=callbacks).run_dir
    state = read_policies(run_dir)
    saved = saved_policy(state, str(run_dir), next(iter(state["policies"])), config.trust)
    objects = {name: getattr(config, name) for name in _MAY_HOLD_OBJECTS & config.given}
    saved = saved._replace(config=dataclasses.replace(saved.config, **objects))
    policy = Policy(saved, deterministic=True, seed=None)
    policy.run_dir = run_dir
    return policy
