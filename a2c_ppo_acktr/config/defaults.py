"""The values of the settings that nobody chose, by the algorithm and the kind of task.

They lie over the defaults of ``sections.py``, which are upstream's. A preset and a Zoo entry are
whole recipes that build on upstream's values, so these tables do not apply to them.
"""

from itertools import pairwise
from typing import Any, Literal

from a2c_ppo_acktr.config.algorithms import TRAITS, Traits
from a2c_ppo_acktr.config.sections import Settings
from a2c_ppo_acktr.core.types import GroupSpec

# The first is for discrete actions. With any continuous one, a task of vectors is "control".
TaskKind = Literal["vectors", "control", "grids", "screens"]

# The size of a rollout is needed before the environment is built, so it is the same for all tasks.
_ROLLOUTS = {"ppo": (8, 128), "a2c": (16, 5), "acktr": (16, 32)}
_SHORTEST_ROLLOUT = 32  # steps per environment, when there are more environments than above
_LARGE_NETWORK = 250_000  # weights between hidden layers

_SMALL_TASKS = {"use_gae": True, "lr_schedule": "linear", "entropy_coef": 0.0, "log_std_init": -0.5}
_PPO = _SMALL_TASKS | {"lr": 1e-3, "num_mini_batch": 8, "ppo_epoch": 10}
_A2C = _SMALL_TASKS | {"lr": 2e-3}
_ACKTR = _SMALL_TASKS | {
    "advantage_norm": "rollout",
    "kfac_kl_clip": 0.02,
    "kfac_damping": 0.1,
    "kfac_momentum": 0.5,
    "kfac_decay": 0.95,
}
_PPO_ON_IMAGES = _PPO | {"entropy_coef": 0.01, "ppo_epoch": 4}
# Walkers fall when the policy moves fast, and a clipped value is slow to follow growing returns.
_PPO_ON_CONTROL = _PPO | {
    "lr": 3e-4,
    "num_mini_batch": 16,
    "clip_value_loss": False,
    "recompute_advantages": True,
}
_BY_TASK: dict[tuple[str, TaskKind], dict[str, Any]] = {
    ("ppo", "vectors"): _PPO,
    ("ppo", "control"): _PPO_ON_CONTROL,
    ("ppo", "grids"): _PPO_ON_IMAGES,
    ("ppo", "screens"): _PPO_ON_IMAGES | {"lr": 2.5e-4, "num_mini_batch": 4, "clip_param": 0.1},
    ("a2c", "vectors"): _A2C,
    ("a2c", "control"): _A2C,
    ("acktr", "vectors"): _ACKTR,
    ("acktr", "control"): _ACKTR,
}
_WITH_GAIL = {"gail_subsample": 1, "gail_epoch": 1, "gail_warmup_epoch": 1}
_BY_ALGORITHM = {
    name
    for traits in TRAITS.values()
    for name in traits.defaults
    if getattr(Settings, name) is not None
}

BY_KIND_OF_TASK = frozenset({"num_processes", "num_steps", "use_linear_lr_decay"}).union(
    _WITH_GAIL, *_BY_TASK.values()
)
BY_TASK = BY_KIND_OF_TASK | _BY_ALGORITHM
# A stored run keeps its own value of each of these, unless another is asked for.
AUTOMATIC = BY_TASK | {"scale_actions", "robust_stats", "read_by_shape", "gail_reward"}


def asks_for_default(name: str, value: Any) -> bool:
    """Return whether this is ``None`` or ``"auto"``, for a setting that must have a value."""
    is_unset = value is None or (isinstance(value, str) and value == "auto")
    return is_unset and name in AUTOMATIC and getattr(Settings, name) is not None


def task_defaults(traits: type[Traits], kind: TaskKind, gail: bool) -> dict[str, Any]:
    """Return the values that differ from upstream's. An algorithm's own ``defaults`` win."""
    values = _BY_TASK.get((traits.family or "ppo", kind), {}) | (_WITH_GAIL if gail else {})
    if traits.defaults is TRAITS.get(traits.family or "", Traits).defaults:
        return {**traits.defaults, **values}
    return {**values, **traits.defaults}


def task_kind(spec: GroupSpec) -> TaskKind:
    if spec.has_images:
        return "screens" if spec.has_screens else "grids"
    return "control" if spec.actions.continuous else "vectors"


def suits_a_gpu(config: Settings, has_screens: bool) -> bool:
    """Return whether ``--device auto`` should take a GPU. A small network is faster on the CPU."""
    actor = config.hidden_sizes or ()
    chains = actor, config.critic_hidden_sizes or actor, [config.recurrent_size or 0] * 4
    weights = sum(before * after for chain in chains for before, after in pairwise(chain))
    is_faster = has_screens or config.env_backend == "tensor" or weights >= _LARGE_NETWORK
    return config.cuda and is_faster


def default_rollout(
    traits: type[Traits], num_processes: int | None, num_env_steps: int
) -> dict[str, int]:
    """Return ``num_processes`` and ``num_steps``, for a rollout of the usual number of rows."""
    usual, steps = _ROLLOUTS.get(traits.family or "", _ROLLOUTS["ppo"])
    usual = traits.defaults.get("num_processes", usual)
    steps = traits.defaults.get("num_steps", steps)
    count = num_processes or usual
    steps = max(usual * steps // count, min(steps, _SHORTEST_ROLLOUT))
    return {"num_processes": count, "num_steps": max(min(steps, num_env_steps // count), 1)}
