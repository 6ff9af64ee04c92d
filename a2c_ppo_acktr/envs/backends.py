"""Opens the environments that a configuration names, on the backend that it names."""

from functools import partial

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.plugins import is_local
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.base import EnvBatch, EnvSource
from a2c_ppo_acktr.envs.infos import with_infos
from a2c_ppo_acktr.envs.pool.layout import plan_workers
from a2c_ppo_acktr.envs.pool.pool import EnvPool
from a2c_ppo_acktr.envs.single.factory import make_factory
from a2c_ppo_acktr.envs.single.probe import examine
from a2c_ppo_acktr.envs.vector.ale import make_ale
from a2c_ppo_acktr.envs.vector.batch import VectorBatch
from a2c_ppo_acktr.envs.vector.envpool import make_envpool
from a2c_ppo_acktr.envs.vector.gymnasium_backend import make_vector

_VECTOR = {"vector": make_vector, "ale": make_ale, "envpool": make_envpool}


def make_envs(config: EnvConfig, device: str = "cpu") -> EnvSource:
    """``device`` is where the environments live, for the backends that can choose."""
    if config.on_device:
        from a2c_ppo_acktr.envs.physics.backend import physics_entry_point
        from a2c_ppo_acktr.envs.tensor.backend import make_batched, tensor_entry_point

        is_tensor = config.env_backend == "tensor"
        return make_batched(
            config, device, tensor_entry_point if is_tensor else physics_entry_point
        )
    if config.env_backend == "magent":
        from a2c_ppo_acktr.envs.magent.backend import make_magent

        return make_magent(config)
    if config.env_backend == "pettingzoo":
        from a2c_ppo_acktr.envs.pettingzoo.backend import make_pettingzoo

        return make_pettingzoo(config)
    if config.env_backend not in _VECTOR:
        return _make_pool(config)
    backend = _VECTOR[config.env_backend](config)
    open_batch = partial(VectorBatch, backend, timeout=config.env_timeout)
    return EnvSource(backend.factory.name, {MAIN_GROUP: backend.spec}, open_batch)


def _make_pool(config: EnvConfig) -> EnvSource:
    examination = examine(make_factory(config), config.num_processes, config.env_timeout)
    layout = plan_workers(examination, config)
    factory = examination.factory
    spec = with_infos(examination.spec, config)

    def open_pool(seed: int, lanes: int) -> EnvBatch:
        return EnvPool(
            factory, spec, seed=seed, layout=layout, lanes=lanes, timeout=config.env_timeout
        )

    built = examination.env_id if is_local(factory.name) else None  # a closure's name says little
    return EnvSource(built or factory.name, {MAIN_GROUP: spec}, open_pool)
