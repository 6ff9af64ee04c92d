"""A saved policy as a Python function from observations to actions and values."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec, Leaf, PolicyInput
from a2c_ppo_acktr.deploy.acting import ActingNetwork
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.observations import find_non_finite
from a2c_ppo_acktr.envs.spaces import pick
from a2c_ppo_acktr.maths.distributions import draw_noise
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.runs.policies import SavedPolicy, read_policy


class _History(NamedTuple):
    """What each row remembers of its episode. All of it is zeros at the start."""

    stacks: dict[str, Tensor]
    memory: Tensor
    started: Tensor
    blanks: Tensor  # [rows, frames]: those that came without what only the critic sees


class Policy:
    """Acts in one environment or in a batch of them, on the CPU. ``load_policy`` makes one."""

    run_dir: Path | None = None  # the folder that it came from; None for a file

    def __init__(
        self,
        saved: SavedPolicy,
        deterministic: bool,
        seed: int | None,
        task: GroupSpec | None = None,
    ) -> None:
        """Wrap a saved policy. ``task`` is the spec of another environment with like spaces."""
        task = task or saved.spec
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self._scale = ActionScale(task, saved.config.scale_actions)
        # The network keeps the bounds that it was trained with, and the task's clip its actions.
        saved = saved._replace(spec=dataclasses.replace(task, action_space=saved.spec.action_space))
        self._saved, self._network = saved, ActingNetwork(saved)
        self._actions = ActionCodec(self.action_space, saved.spec.actions.masked)
        layout = self.module.noise_layout
        self._layout = dataclasses.replace(layout, hold=min(layout.hold, saved.config.num_steps))
        self._generator = None
        if not deterministic:
            self._generator = torch.Generator()
            self._generator.manual_seed(self._generator.seed() if seed is None else int(seed))
        self.reset()

    @property
    def module(self) -> ActorCritic:
        """The torch network itself. A change to its weights counts from the next call."""
        return self._network.module

    def reset(self, rows: Any = None) -> None:
        """Forget the frame stacks and the recurrent state. Call it at every ``env.reset()``.

        In a batch, ``rows`` picks those whose episodes start: a flag for each, or their indices.
        """
        if rows is None:
            self._history: _History | None = None
            self._noise, self._steps = torch.zeros(0), 0
        elif self._history is not None and np.size(rows):
            stacks, *others = self._history
            try:
                chosen = np.arange(len(others[0]))[np.asarray(rows)]
            except IndexError as error:
                raise UsageError(f"reset takes a flag for each row, or indices: {error}.") from None
            for state in (*stacks.values(), *others):
                state[torch.as_tensor(chosen)] = 0

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Return a member of the action space, for one observation as the environment gave it."""
        masks = None if action_mask is None else [action_mask]
        return self._actions.decode(self._act([observation], masks))[0]

    def act(self, batch: Any, action_masks: Any = None) -> Any:
        """Return actions as a Gymnasium vector environment takes them, one for each row.

        ``batch`` is what such an environment gives, or a list of single observations.
        """
        masks = None if action_masks is None else _rows(self.action_space, action_masks)
        return self._actions.decode_batch(self._act(_rows(self.observation_space, batch), masks))

    @torch.no_grad()
    def value(self, observation: Any) -> Any:
        """Return the critic's value of the next observation, or an array of them for a batch.

        It changes no state, so ask before acting on that observation.
        """
        is_batch = self._is_batch(observation)
        rows = _rows(self.observation_space, observation) if is_batch else [observation]
        inputs, blanks = self._inputs(rows, None, for_critic=True)
        if blanks.any():
            raise UsageError(
                "The critic's frame stack holds observations that came without the entries of "
                "--critic-keys. To get values, act on whole observations."
            )
        values = self.module.value(inputs).numpy()
        return values if is_batch else values.item()

    @torch.no_grad()
    def _act(self, observations: Sequence[Any], masks: Sequence[Any] | None) -> np.ndarray:
        if masks is None and self._layout.masked and not self._saved.spec.observed_mask:
            raise UsageError(
                "This policy was trained with action masks, and would choose forbidden actions "
                'without one. Call policy(observation, info["action_mask"]).'
            )
        inputs, blanks = self._inputs(observations, masks, for_critic=False)
        if len(self._noise) != len(observations):
            self._noise, self._steps = torch.zeros(len(observations), self._layout.noise_width), 0
        if self._generator is not None:
            draw_noise(self._noise, self._layout, self._generator, self._steps)
        step = self.module.act(inputs, self._noise)
        self._history = _History(inputs.obs, step.memory, torch.ones_like(inputs.first), blanks)
        self._steps += 1
        return self._scale.to_env(step.actions).numpy()

    def _inputs(
        self, observations: Sequence[Any], masks: Sequence[Any] | None, for_critic: bool
    ) -> tuple[PolicyInput, Tensor]:
        """Return what the network sees one step on, and the blanks of its stacks."""
        network, count = self._network, len(observations)
        if not count:
            raise UsageError("The batch is empty.")
        try:
            frames, is_whole = self._read(list(map(network.codec.pad, observations)), for_critic)
            if masks is None and not for_critic:
                masks = self._saved.spec.mask_in({k: v.numpy() for k, v in frames.items()})
            mask = self._flat_masks(masks, count)
        except BadValue as error:
            verb = "give a value" if for_critic else "act"
            raise UsageError(f"The policy cannot {verb}: the environment {error}.") from None
        history = self._history_of(count)
        blanks = torch.cat([history.blanks[:, 1:], torch.full((count, 1), not is_whole)], 1)
        stacks = network.push(history.stacks, frames)
        return network.inputs(stacks, history.memory, ~history.started, mask), blanks

    def _history_of(self, count: int) -> _History:
        module, history = self.module, self._history
        if history is not None and len(history.memory) == count:
            return history
        if history is not None and (module.memory_size or module.frame_stack > 1):
            raise UsageError(
                f"The policy remembers {len(history.memory)} episode(s), and got {count} "
                "observation(s). Keep the rows of a batch, or call reset() first."
            )
        return _History(
            self._network.empty_stacks(count),
            torch.zeros(count, module.memory_size),
            torch.zeros(count, dtype=torch.bool),
            torch.zeros(count, module.frame_stack, dtype=torch.bool),
        )

    def _read(
        self, observations: Sequence[Any], for_critic: bool
    ) -> tuple[dict[str, Tensor], bool]:
        """Encode the observations, and say whether they had the keys that only the critic sees."""
        parts, is_whole = self._network.parts, True
        frames = {
            name: np.zeros((len(observations), *part.shape), part.dtype)
            for name, part in parts.items()
        }
        for leaf, write in self._network.codec.leaf_writers(frames):
            try:
                for row, observation in enumerate(observations):
                    write(row, _entry(observation, leaf))
                if found := find_non_finite({leaf.part: frames[leaf.part]}):
                    raise BadValue(found[1])
            except BadValue:
                if for_critic or not parts[leaf.part].critic_only:
                    raise
                is_whole = False
        return {name: torch.from_numpy(frame) for name, frame in frames.items()}, is_whole

    def _flat_masks(self, masks: Sequence[Any] | None, count: int) -> Tensor | None:
        if masks is None:
            return None
        if not self._layout.choices:
            raise UsageError(f"{self.action_space} has no options to mask. Leave out action_mask.")
        if len(masks) != count:
            raise BadValue(f"gave {len(masks)} action masks for {count} observations")
        return torch.from_numpy(np.stack([self._actions.flat_mask(mask) for mask in masks]))

    def _is_batch(self, observation: Any) -> bool:
        leaf = self._network.actor_leaves[0]
        if leaf.path and isinstance(observation, list):
            return isinstance(next(iter(observation), None), Mapping | tuple)
        try:
            return bool(np.ndim(_entry(observation, leaf)) > len(leaf.space.shape))
        except ValueError:
            return False  # reading it will name the fault


def _entry(observation: Any, leaf: Leaf) -> Any:
    try:
        return pick(observation, leaf.path)
    except (KeyError, IndexError, TypeError):
        raise BadValue(f"returned no {leaf.name}, which its space declares") from None


def _rows(space: spaces.Space[Any], batch: Any) -> list[Any]:
    """Split a batch, which may be nested like the space, into its rows."""
    try:
        if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
            columns = {key: _rows(space[key], batch[key]) for key in space if key in batch}
            rows = zip(*columns.values(), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in rows]
        if isinstance(space, spaces.Tuple) and isinstance(batch, tuple):
            return list(zip(*map(_rows, space, batch), strict=True))
        return list(batch)
    except (TypeError, ValueError):
        raise UsageError(
            "Every entry of a batch must have the same number of rows, as its first axis. "
            "For a single observation, call policy(observation)."
        ) from None


def load_policy(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    deterministic: bool = True,
    seed: int | None = None,
    group: str | None = None,
    trust: bool = False,
    network: type[ActorCritic] | None = None,
    network_kwargs: dict[str, Any] | None = None,
    encoder: type[nn.Module] | None = None,
) -> Policy:
    """Load a run folder's latest or ``best`` policy, or a checkpoint or policy file.

    It takes the deterministic action. With ``deterministic=False`` it samples, from ``seed``.
    If the run trained several groups of agents, ``group`` names one.
    With ``trust`` it imports a network or an encoder that somebody else's run names.
    The last three give again what the run could not store: a local class, or objects.
    """
    saved = read_policy(run, best, group, trust=trust)
    given: dict[str, Any] = {
        "network": network,
        "network_kwargs": network_kwargs,
        "encoder": encoder,
    }
    config = dataclasses.replace(saved.config, **{k: v for k, v in given.items() if v is not None})
    policy, path = (
        Policy(saved._replace(config=config), deterministic, seed),
        Path(run).expanduser(),
    )
    policy.run_dir = path if path.is_dir() else None
    return policy
