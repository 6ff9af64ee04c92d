"""What a simulator must offer to be trained on with ``--env-backend tensor``."""

from typing import Any, Protocol

import gymnasium
from torch import Tensor

Info = dict[str, Any]


class TensorEnv(Protocol):
    """``num_envs`` environments, made by ``factory(num_envs=N, device="cuda", **env_kwargs)``.

    Every tensor lies on that device and has one row for each environment. An observation is a
    tensor, or a dict of tensors. Tensors may be reused: each is copied before the next call.

    These methods are optional:

    - ``state_dict()`` and ``load_state_dict(state)``, of tensors and plain data, for an exact
      resume. The tensors come back on the CPU.
    - ``counters()``, a dict of running totals for ``progress.csv``, always with the same names.
    - ``close()``.

    ``graphable = True`` promises that ``step`` reads no value on the host, and keeps all its state
    in tensors and generators that are its attributes. On a GPU it is then replayed as a CUDA graph.
    """

    num_envs: int
    single_observation_space: gymnasium.Space[Any]
    single_action_space: gymnasium.Space[Any]

    def reset(self, *, seed: int) -> tuple[Any, Info]:
        """Start every row again. What follows depends only on the seed and the actions."""

    def step(self, actions: Any) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
        """Return the observation, the reward, ``terminated``, ``truncated`` and an info.

        Actions have the space's shape and dtype, and lie within its bounds. A row that ends is
        reset at once, and its observation opens the next episode. ``info["final_obs"]`` has every
        row's observation from before that; only truncated rows are read. ``info["action_mask"]``,
        if ``reset`` gave one, has a flag for each option of each discrete choice.
        A key that is logged has a number for each row, from before any reset, or one for all.
        """
