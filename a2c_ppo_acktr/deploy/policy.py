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

from a2c_ppo_acktr.config.algorithms import BUILT_IN_NETWORKS
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec, Leaf, PolicyInput
from a2c_ppo_acktr.deploy.acting import ActingNetwork
from a2c_ppo_acktr.deploy.numpy_calls import Compiled, on_torch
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

    stacks: Sequence[np.ndarray]  # [rows, frames, ...] for each part
    memory: np.ndarray  # [rows, size]
    started: np.ndarray  # [rows]
    blanks: np.ndarray  # [rows]: steps until a frame without the critic's keys has left the stack


class Policy:
    """Acts in one environment or in a batch of them, on the CPU. ``load_policy`` makes one."""

    run_dir: Path | None = None  # the folder that it came from; None for a file
    never_saved = ("_compiled",)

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
        # A network is compiled only while none of the user's code can reach it.
        self._is_sealed = saved.config.network in BUILT_IN_NETWORKS and not saved.config.encoder
        self._compiled: dict[int, Compiled] = {}  # by the width of the mask
        layout = self._network.module.noise_layout
        self._layout = dataclasses.replace(layout, hold=min(layout.hold, saved.config.num_steps))
        self._generator = None
        if not deterministic:
            self._generator = torch.Generator()
            self._generator.manual_seed(self._generator.seed() if seed is None else int(seed))
        self.reset()

    @property
    def module(self) -> ActorCritic:
        """The torch network itself. A change to its weights counts from the next call."""
        self._is_sealed = False
        return self._network.module

    def reset(self, rows: Any = None) -> None:
        """Forget the frame stacks and the recurrent state. Call it at every ``env.reset()``.

        In a batch, ``rows`` picks those whose episodes start: a flag for each, or their indices.
        """
        if rows is None:
            self._history: _History | None = None
            self._noise, self._steps = np.zeros(0, "f4"), 0
        elif self._history is not None and np.size(rows):
            stacks, *others = self._history
            try:
                chosen = np.arange(len(others[0]))[np.asarray(rows)]
            except IndexError as error:
                raise UsageError(f"reset takes a flag for each row, or indices: {error}.") from None
            for state in (*stacks, *others):
                state[chosen] = 0

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Return a member of the action space, for one observation as the environment gave it.

        The first call compiles a stock network. Once ``module`` has been read, it runs on torch.
        """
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
        values = self._network.module.value(self._critic_inputs(rows)).numpy()
        return values if is_batch else values.item()

    def _critic_inputs(self, rows: Sequence[Any]) -> PolicyInput:
        frames, mask, _ = self._encode(rows, None, for_critic=True)
        stacks, memory, started, blanks = self._history_of(len(rows))
        if (blanks > 1).any():
            raise UsageError(
                "The critic's frame stack holds observations that came without the entries of "
                "--critic-keys. To get values, act on whole observations."
            )
        return self._inputs(*map(torch.from_numpy, (mask, memory, started, *frames, *stacks)))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the machine code, which works on this object's memory and not on a copy's."""
        return vars(self) | {"_compiled": {}}

    def _act(self, observations: Sequence[Any], masks: Sequence[Any] | None) -> np.ndarray:
        """Return ``[rows, width]`` actions in the environment's units, and remember the step."""
        if masks is None and self._layout.masked and not self._saved.spec.observed_mask:
            raise UsageError(
                "This policy was trained with action masks, and would choose forbidden actions "
                'without one. Call policy(observation, info["action_mask"]).'
            )
        frames, mask, is_whole = self._encode(observations, masks, for_critic=False)
        count = len(observations)
        stacks, memory, started, blanks = self._history_of(count)
        if len(self._noise) != count:
            self._noise, self._steps = np.zeros((count, self._layout.noise_width), "f4"), 0
        if self._generator is not None:
            draw_noise(torch.from_numpy(self._noise), self._layout, self._generator, self._steps)
        arrays = self._noise, mask, memory, started, *frames, *stacks
        if self._is_sealed and count == 1:
            if mask.size not in self._compiled:
                self._compiled[mask.size] = Compiled(self._step, arrays)
            actions, memory, started, *stacks = self._compiled[mask.size](arrays)
        else:
            actions, memory, started, *stacks = on_torch(self._step, arrays)
        if not is_whole or any(blanks.tolist()):
            depth = self._network.module.frame_stack
            blanks = (blanks - 1).clip(min=0) if is_whole else np.full(count, depth)
        self._history = _History(stacks, memory, started, blanks)
        self._steps += 1
        return actions

    @torch.no_grad()
    def _step(self, noise: Tensor, *state: Tensor) -> list[Tensor]:
        """Return the actions, and then the next memory, ``started`` flags and stacks."""
        inputs = self._inputs(*state)
        actions, _, _, memory = self._network.module.act(inputs, noise)
        started = torch.ones_like(inputs.first)
        return [self._scale.to_env(actions), memory, started, *inputs.obs.values()]

    def _inputs(self, mask: Tensor, memory: Tensor, started: Tensor, *parts: Tensor) -> PolicyInput:
        """Return what the network sees. ``parts`` has every new frame, and then every stack."""
        names, count = self._network.parts, len(parts) // 2
        frames, stacks = (dict(zip(names, x, strict=True)) for x in (parts[:count], parts[count:]))
        return PolicyInput(self._network.push(stacks, frames), ~started, mask, memory)

    def _encode(
        self, observations: Sequence[Any], masks: Sequence[Any] | None, for_critic: bool
    ) -> tuple[list[np.ndarray], np.ndarray, bool]:
        """Return each part's frames, the mask, and whether the critic's own keys were there."""
        if not observations:
            raise UsageError("The batch is empty.")
        try:
            padded = list(map(self._network.codec.pad, observations))
            frames, is_whole = self._read(padded, for_critic)
            if masks is None and not for_critic:
                masks = self._saved.spec.mask_in(frames)
            mask = self._flat_masks(masks, len(observations))
        except BadValue as error:
            verb = "give a value" if for_critic else "act"
            raise UsageError(f"The policy cannot {verb}: the environment {error}.") from None
        return list(frames.values()), mask, is_whole

    def _history_of(self, count: int) -> _History:
        history = self._history
        if history is not None and len(history.memory) == count:
            return history
        module = self._network.module
        if history is not None and (module.memory_size or module.frame_stack > 1):
            raise UsageError(
                f"The policy remembers {len(history.memory)} episode(s), and got {count} "
                "observation(s). Keep the rows of a batch, or call reset() first."
            )
        return _History(
            [each.numpy() for each in self._network.empty_stacks(count).values()],
            np.zeros((count, module.memory_size), "f4"),
            np.zeros(count, bool),
            np.zeros(count, int),
        )

    def _read(
        self, observations: Sequence[Any], for_critic: bool
    ) -> tuple[dict[str, np.ndarray], bool]:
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
        return frames, is_whole

    def _flat_masks(self, masks: Sequence[Any] | None, count: int) -> np.ndarray:
        """Return ``[rows, options]`` flags, or no columns where no masks were given."""
        if masks is None:
            return np.zeros((count, 0), bool)
        if not self._layout.choices:
            raise UsageError(f"{self.action_space} has no options to mask. Leave out action_mask.")
        if len(masks) != count:
            raise BadValue(f"gave {len(masks)} action masks for {count} observations")
        return np.array([self._actions.flat_mask(mask) for mask in masks])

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
    policy = Policy(saved._replace(config=config), deterministic, seed)
    path = Path(run).expanduser()
    policy.run_dir = path if path.is_dir() else None
    return policy
