"""The robot simulators whose tasks are named ``LIBRARY/TASK``."""

from typing import NamedTuple


class Library(NamedTuple):
    module: str
    distribution: str
    adapter: str  # in envs/tensor/robots


ROBOT_SIMULATORS = {
    "mjlab": Library("mjlab", "mjlab", "mjlab_env.Mjlab"),
    "maniskill": Library("mani_skill", "mani-skill", "maniskill_env.ManiSkill"),
    "brax": Library("brax", "brax", "jax_env.make_brax"),
    "playground": Library("mujoco_playground", "playground", "jax_env.make_playground"),
}
