"""From ``--env-backend`` and ``--env-name`` to a task on a simulator."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from a2c_ppo_acktr.batched.physics import Plan, Task
from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, missing_extra
from a2c_ppo_acktr.core.plugins import load_reference
from a2c_ppo_acktr.envs.physics.simulator import Simulator
from a2c_ppo_acktr.envs.physics.tasks import TASKS

if TYPE_CHECKING:
    from a2c_ppo_acktr.envs.physics.env import PhysicsEnv
    from a2c_ppo_acktr.envs.physics.model import Model


def physics_entry_point(config: EnvConfig) -> tuple[str, Callable[..., "PhysicsEnv"]]:
    """Return the task's name, and ``make(num_envs=, device=)``."""
    kind = _find_simulator(config.env_backend)
    name, task_class = _find_task(config)
    _require_arguments(name, task_class, config.env_kwargs)

    def make(task_class: Callable[..., Task], *, num_envs: int, device: Any) -> "PhysicsEnv":
        from a2c_ppo_acktr.envs.physics.bridge import Bridge
        from a2c_ppo_acktr.envs.physics.env import PhysicsEnv

        task = task_class(**config.env_kwargs)
        if not isinstance(task, Task):
            raise _not_a_task(config)
        model = _load_model(name, task)
        if lacking := sorted(model.needs - kind.supports):
            raise UsageError(
                f"{name} needs {', '.join(lacking)}, and --env-backend {kind.name} supports only "
                f"{', '.join(sorted(kind.supports))}. Use --env-backend mujoco-batch."
            )
        simulator = kind(model, num_envs, config.num_workers)
        with_infos = bool(config.log_info or config.step_info) or type(task) not in TASKS.values()
        return PhysicsEnv(task, Bridge(model, simulator, num_envs, device), with_infos)

    return name, partial(make, task_class)  # where a look for the user's code can find it


def _find_simulator(backend: str) -> type[Simulator]:
    if backend == "motrix":
        if not (find_spec("mujoco") and find_spec("motrixsim")):
            raise missing_extra("--env-backend motrix", "motrix")
        from a2c_ppo_acktr.envs.physics.motrix import Motrix

        return Motrix
    if not (find_spec("mujoco") and find_spec("mujoco.batch")):
        raise missing_extra("--env-backend mujoco-batch", "mujoco")
    from a2c_ppo_acktr.envs.physics.mujoco_batch import MujocoBatch

    return MujocoBatch


def _find_task(config: EnvConfig) -> tuple[str, Callable[..., Task]]:
    name = config.env_name
    if ":" in name:
        found = load_reference(name, "--env-name")
        if isinstance(found, type) and not issubclass(found, Task):
            raise _not_a_task(config)
        if inspect.isabstract(found):
            raise UsageError(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}.")
        return name, found
    for env_id, task_class in TASKS.items():
        if name in (env_id, env_id.rpartition("-v")[0]):
            return env_id, task_class
    raise UsageError(
        f"--env-name: --env-backend {config.env_backend} has {', '.join(TASKS)}, but no "
        f"{name!r}.{did_you_mean(name, TASKS)} For your own, write module:Class."
    )


def _not_a_task(config: EnvConfig) -> UsageError:
    return UsageError(
        f"--env-name: --env-backend {config.env_backend} needs a subclass of "
        f"a2c_ppo_acktr.batched.physics.Task, and {config.env_name} is not one, nor makes one."
    )


def _require_arguments(name: str, task_class: Callable[..., Task], given: dict[str, Any]) -> None:
    signature = inspect.signature(task_class)
    try:
        signature.bind(**given)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "no arguments"
        raise UsageError(f"--env-kwargs do not fit {name}: {error}. It takes {known}.") from None


def _load_model(name: str, task: Task) -> "Model":
    from a2c_ppo_acktr.envs.physics.model import Model

    if not isinstance(getattr(task, "xml_file", None), str | os.PathLike):
        raise UsageError(f"{name} needs an xml_file: the path of its MJCF file.")
    if not isinstance(task.plan, Plan):
        raise UsageError(f"The plan of {name} must be a Plan, not {task.plan!r}.")
    for count in ("frame_skip", "max_episode_steps"):
        if type(value := getattr(task, count)) is not int or value < 1:
            raise UsageError(f"{name}: {count} must be a whole number above 0, not {value!r}.")
    return Model(task.xml_file, task.plan, task.frame_skip)
