"""Batched CPU simulators behind a packed bridge. ``__all__`` is what a task of your own needs."""

from a2c_ppo_acktr.envs.physics.plan import Plan
from a2c_ppo_acktr.envs.physics.task import Start, State, Task, jitter

__all__ = ["Plan", "Start", "State", "Task", "jitter"]
