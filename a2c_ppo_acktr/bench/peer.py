"""Times another library with the network and settings of one of our runs.

``python -P peer.py KIND SETTINGS.json SECONDS``. It imports nothing of this package, so it runs as
that library would alone, and under any interpreter that has it.
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_WORTH_THREADS = 10_000_000  # a minibatch's rows times the weights of an MLP's hidden layers


def build_peer(config: Any, library: str = "stable_baselines3") -> Any:
    """Its fastest set-up on few cores: in-process environments, and threads for large products.

    It has no batched backend, so it always steps Gymnasium's own environment of that name.
    """
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    rows = config.num_processes * config.num_steps // config.num_mini_batch
    arguments: dict[str, Any] = {
        "learning_rate": config.lr,
        "n_steps": config.num_steps,
        "gamma": config.gamma,
        "gae_lambda": config.gae_lambda,
        "ent_coef": config.entropy_coef,
        "vf_coef": config.value_loss_coef,
        "max_grad_norm": config.max_grad_norm,
        "seed": config.seed,
        "device": config.device,
    }
    if "NoFrameskip" in config.env_name:
        envs = make_atari_env(f"ale_py:{config.env_name}", config.num_processes, config.seed)
        arguments |= {"policy": "CnnPolicy", "env": VecFrameStack(envs, 4)}
        torch.set_num_threads(config.cores)
    else:
        envs = make_vec_env(config.env_name, config.num_processes, config.seed)
        arguments |= {"policy": "MlpPolicy", "env": VecNormalize(envs, gamma=config.gamma)}
        arguments["policy_kwargs"] = {"net_arch": (widths := list(config.hidden_sizes))}
        weights = 2 * sum(map(int.__mul__, widths, widths[1:]))
        torch.set_num_threads(config.cores if rows * weights >= _WORTH_THREADS else 1)
    if config.algo == "a2c":
        return import_module(library).A2C(**arguments, rms_prop_eps=config.eps)
    arguments |= {
        "batch_size": rows,
        "n_epochs": config.ppo_epoch,
        "clip_range": config.clip_param,
        "clip_range_vf": config.clip_param if config.clip_value_loss else None,
    }
    if not config.recurrent_policy:
        return import_module(library).PPO(**arguments)
    memory = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
    arguments["policy_kwargs"] |= memory
    return import_module("sb3_contrib").RecurrentPPO(**arguments | {"policy": "MlpLstmPolicy"})


def sb3(config: Any, seconds: float, library: str = "stable_baselines3", untimed: int = 1) -> float:
    """Steps per second over whole iterations, after the first."""
    from stable_baselines3.common.callbacks import BaseCallback

    starts: list[float] = []

    class Clock(BaseCallback):
        going = True

        def _on_rollout_start(self) -> None:
            starts.append(time.perf_counter())
            self.going = len(starts) <= untimed + 1 or starts[-1] - starts[untimed] < seconds

        def _on_step(self) -> bool:
            return self.going

    build_peer(config, library).learn(config.num_env_steps, callback=Clock())
    steps = (len(starts) - 1 - untimed) * config.num_processes * config.num_steps
    return steps / (starts[-1] - starts[untimed])


def sbx(config: Any, seconds: float) -> float:
    return sb3(config, seconds, "sbx", untimed=2)  # JAX may compile in the second too


def rejax(config: Any, seconds: float) -> float:
    """Its training iterations in one compiled loop, without its evaluations or compilation."""
    import gymnax
    import jax
    import numpy as np
    from rejax import PPO

    env, parameters = gymnax.make(config.env_name)
    agent = PPO.create(
        env=_FiveValues(env),
        env_params=parameters,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": config.hidden_sizes},
        num_envs=config.num_processes,
        num_steps=config.num_steps,
        num_epochs=config.ppo_epoch,
        num_minibatches=config.num_mini_batch,
        learning_rate=config.lr,
        max_grad_norm=config.max_grad_norm,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_eps=config.clip_param,
        ent_coef=config.entropy_coef,
        vf_coef=config.value_loss_coef,
        normalize_observations=True,
        normalize_rewards=True,
    )
    rollout = config.num_processes * config.num_steps
    count = -(-50_000 // rollout)  # iterations a call, so that the calls cost nothing

    @jax.jit
    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, each: agent.train_iteration(each), state)

    state = agent.init_state(jax.random.PRNGKey(config.seed))
    # Python's numbers come back as arrays, for which it would be compiled a second time.
    later = jax.eval_shape(agent.train_iteration, state)
    state = jax.tree.map(lambda now, then: np.asarray(now, then.dtype), state, later)
    state = jax.block_until_ready(train(train(state)))
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < seconds:
        state, calls = jax.block_until_ready(train(state)), calls + 1
    return calls * count * rollout / (time.perf_counter() - start)


class _FiveValues:
    """From 1.1, gymnax tells termination from truncation, and rejax wants them as one flag."""

    def __init__(self, env: Any) -> None:
        self.reset, self._step = env.reset, env.step
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.default_params = env.default_params

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        observation, state, reward, *ends, info = self._step(*arguments)
        return observation, state, reward, ends[0] | ends[-1], info


if __name__ == "__main__":
    kind = {each.__name__: each for each in (sb3, sbx, rejax)}[sys.argv[1]]
    settings = SimpleNamespace(**json.loads(Path(sys.argv[2]).read_text()))
    print(json.dumps({"rate": kind(settings, float(sys.argv[3]))}))
