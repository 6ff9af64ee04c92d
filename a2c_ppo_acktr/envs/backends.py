"""Opens the environments that a configuration names, on the backend that it names."""

from functools import partial

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.base import EnvBatch, EnvSource
from a2c_ppo_acktr.envs.pool.pool import EnvPool, Staffing
from a2c_ppo_acktr.envs.single.factory import find_recipe
from a2c_ppo_acktr.envs.single.probe import probe
from a2c_ppo_acktr.envs.vector.ale import find_ale
from a2c_ppo_acktr.envs.vector.batch import NativeBatch
from a2c_ppo_acktr.envs.vector.envpool import find_envpool
from a2c_ppo_acktr.envs.vector.gymnasium_backend import find_vector

_NATIVE = {"vector": find_vector, "ale": find_ale, "envpool": find_envpool}


def find_envs(config: Config, device: str = "cpu") -> EnvSource:
    """``device`` is where the environments live, for the backends that can choose."""
    if config.on_device:
        from a2c_ppo_acktr.envs.physics.backend import physics_entry_point
        from a2c_ppo_acktr.envs.tensor.backend import find_batched, tensor_entry_point

        is_tensor = config.env_backend == "tensor"
        return find_batched(
            config, device, tensor_entry_point if is_tensor else physics_entry_point
        )
    if config.env_backend == "magent":
        from a2c_ppo_acktr.envs.magent.backend import find_magent

        return find_magent(config)
    if config.env_backend == "pettingzoo":
        from a2c_ppo_acktr.envs.pettingzoo.backend import find_zoo

        return find_zoo(config)
    if config.env_backend not in _NATIVE:
        return _find_pool(config)
    backend = _NATIVE[config.env_backend](config)
    open_batch = partial(NativeBatch, backend, timeout=config.env_timeout)
    return EnvSource(backend.recipe.name, {MAIN_GROUP: backend.spec}, open_batch)


def _find_pool(config: Config) -> EnvSource:
    recipe = find_recipe(config)
    automatic = config.num_workers is None and config.num_processes > 1
    spec, step_seconds = probe(recipe, config.num_processes, config.env_timeout, timed=automatic)
    if step_seconds is None:
        staffing = Staffing.exactly(config.num_workers or 0)
    else:
        staffing = Staffing.automatic(spec.slots, step_seconds, usable_cores())

    def open_pool(seed: int, lanes: int) -> EnvBatch:
        return EnvPool(
            recipe, spec, seed=seed, staffing=staffing, lanes=lanes, timeout=config.env_timeout
        )

    return EnvSource(recipe.name, {MAIN_GROUP: spec}, open_pool)
