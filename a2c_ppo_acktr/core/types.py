"""What the parts promise one another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, SupportsFloat

if TYPE_CHECKING:
    import gymnasium
    from torch import Tensor


State = dict[str, Any]  # tensors and plain data only
Metrics = Mapping[str, SupportsFloat]  # tensors may stay on the device until they are read

MAIN_GROUP = "agent"  # the one group of a single-agent task
ACTION_MASK = "action_mask"  # a key of an info, or of an observation
SMALLEST_SCREEN = 36  # pixels a side that the Atari networks need


class Reading(NamedTuple):
    """The settings that decide how an observation is read."""

    critic_keys: tuple[str, ...] = ()
    image_keys: tuple[str, ...] = ()
    vector_keys: tuple[str, ...] = ()
    max_items: int = 32
    by_shape: bool = False


class Leaf(NamedTuple):
    """One array or number of the raw observation, and where it is stored."""

    path: tuple[str | int, ...]
    space: Any
    part: str
    columns: slice | None  # its place in a vector; None for an image
    axes: tuple[int, ...] = ()  # an image's axes, in the order height, width, frames, channels

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def options(self) -> list[int]:
        """The width of each of its one-hot codes. Only a Discrete or a MultiDiscrete has any."""
        if hasattr(self.space, "nvec"):
            return list(map(int, self.space.nvec.flat))
        return [int(self.space.n)] if hasattr(self.space, "start") else []

    @property
    def is_binary(self) -> bool:
        """Whether all its stored numbers are 0 or 1."""
        box = self.space
        if not hasattr(box, "low"):
            return True
        return bool(box.dtype.kind != "f" and (box.low >= 0).all() and (box.high <= 1).all())

    @property
    def is_stack(self) -> bool:
        """Whether it is an image whose first axis holds several frames."""
        is_grey_stack = self.axes == (1, 2, 0) and self.space.shape[0] not in (1, 3)
        return is_grey_stack or len(self.axes) == 4

    def view_of(self, array: Any) -> Any:
        """Return its place in its part's ``[rows, ...]`` array, in the environment's shape."""
        shape, axes = self.space.shape, self.axes
        if self.columns is not None:
            return array[:, self.columns].reshape(array.shape[0], *shape)
        split = array.reshape(array.shape[0], *(shape[axis] for axis in axes))
        return permuted(split, [axes.index(axis) for axis in range(len(axes))])


def permuted(batch: Any, axes: Sequence[int]) -> Any:
    """Reorder the axes of each row of a numpy array or a tensor."""
    order = (0, *(axis + 1 for axis in axes))
    return batch.permute(order) if hasattr(batch, "permute") else batch.transpose(order)


@dataclass(frozen=True)
class ObservationPart:
    """One array of a flattened observation: a float32 vector, or one channels-last image."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    scale: float | None = None  # a fixed divisor; None asks for running statistics
    critic_only: bool = False
    leaves: tuple[Leaf, ...] = field(default=(), compare=False)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_screen(self) -> bool:
        return self.is_image and min(self.shape[:2]) >= SMALLEST_SCREEN


@dataclass(frozen=True)
class ActionLayout:
    """Any action as one float32 row: an index for each choice, then the continuous values."""

    choices: tuple[int, ...] = ()  # the number of options in each
    continuous: int = 0
    masked: bool = False
    # What a policy's distribution asks of the noise. An environment leaves them as they are.
    normals: int | None = field(default=None, compare=False)  # None: one for each continuous value
    hold: int = field(default=1, compare=False)  # steps for which the normals stay the same

    @property
    def width(self) -> int:
        return len(self.choices) + self.continuous

    @property
    def logits(self) -> int:
        return sum(self.choices)

    @property
    def outputs(self) -> int:
        """The actor's output width: the logits, then one number for each continuous value."""
        return self.logits + self.continuous

    @property
    def noise_width(self) -> int:
        """The noise per step: a Gumbel number for each logit, then the standard normal ones."""
        return self.logits + (self.continuous if self.normals is None else self.normals)


class InfoKey(NamedTuple):
    """A key of the infos that is logged."""

    name: str
    reduction: str  # how an episode's values become one: last, sum, mean or max
    asked: bool  # by --log-info, so that its absence is worth a notice


@dataclass(frozen=True)
class GroupSpec:
    """Slots that share their spaces, and so a policy, a storage and an updater."""

    slots: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    parts: tuple[ObservationPart, ...]
    actions: ActionLayout
    atari: bool = False
    sparse_live: bool = False  # many slots may be empty, so work skips those that are not live
    may_wait: bool = False  # a step's outcome may come several packets after its action
    still_action: tuple[float, ...] | None = None  # the row that does nothing, if there is one
    info_keys: tuple[InfoKey, ...] = field(default=(), compare=False)  # of ``Packet.infos``
    step_info: tuple[str, ...] = field(default=(), compare=False)  # keys of ``Packet.step_info``
    reading: Reading = field(default=Reading(), compare=False)

    @cached_property
    def observed_mask(self) -> tuple[str, slice] | None:
        """The part and the columns that hold ``observation["action_mask"]``, if it is obeyed."""
        for part in self.parts if self.actions.masked and not self.reading.by_shape else ():
            places = [x.columns for x in part.leaves if x.path[:1] == (ACTION_MASK,) and x.columns]
            if places and places[-1].stop - places[0].start == self.actions.logits:
                return part.name, slice(places[0].start, places[-1].stop)
        return None

    def mask_in(self, obs: Mapping[str, Any]) -> Any:
        """Return the ``[rows, logits]`` flags that these stored observations hold, if they do."""
        place = self.observed_mask
        return obs[place[0]][:, place[1]] != 0 if place else None

    @property
    def has_images(self) -> bool:
        return any(part.is_image for part in self.parts)

    @property
    def has_screens(self) -> bool:
        return any(part.is_screen for part in self.parts)


class PolicyInput(NamedTuple):
    """``L * B`` rows, time-major: B sequences of L steps. L is 1 unless there is a memory."""

    obs: dict[str, Tensor]  # raw stacks, [L * B, frames, *shape]
    first: Tensor  # [L * B]; the memory is cleared before these rows
    action_mask: Tensor  # [L * B, logits], or no columns
    memory: Tensor  # [B, size], from before each sequence; no columns if there is none

    @property
    def raw(self) -> Any:
        """In a network's ``forward``: the newest observation, as the environment gave it."""
        return self.obs.raw  # type: ignore[attr-defined]


class Episode(NamedTuple):
    """A finished game, with its raw score."""

    score: float
    length: int
    slot: int
    infos: Mapping[str, float] = {}  # the logged keys that it had


class MultiAgentEpisode(NamedTuple):
    """A finished round in one world of agents. The dictionaries are keyed by group."""

    world: int
    length: int
    returns: dict[str, float]  # the group's raw rewards, over the agents that took part
    survivors: dict[str, int]  # alive at the end
    steps: dict[str, int]  # of live agents
    winner: str | None  # None for a draw
    infos: Mapping[str, float] = {}  # each a mean over the agents that had the key

    def of_group(self, group: str) -> Episode:
        return Episode(self.returns[group], self.length, self.world, self.infos)

    def as_episode(self, learning: Sequence[str]) -> Episode:
        """Return the round as an episode: the first group's return, and the learners' steps."""
        steps = sum(self.steps[group] for group in learning)
        return Episode(self.returns[learning[0]], steps, self.world, self.infos)


@dataclass
class RolloutStats:
    """What a collection yielded, beside its storage."""

    steps: int = 0  # of live slots that learn
    episodes: list[Episode] = field(default_factory=list)
    rounds: list[MultiAgentEpisode] = field(default_factory=list)

    def add(self, other: RolloutStats) -> None:
        self.steps += other.steps
        self.episodes += other.episodes
        self.rounds += other.rounds


class Trajectory(NamedTuple):
    """One demonstrated game, in the storage's form. Every tensor starts with its steps."""

    frames: dict[str, Tensor]
    first: Tensor
    actions: Tensor
    rewards: Tensor


class UpdateResult(NamedTuple):
    """What one update did."""

    update: int  # counted from 1
    env_steps: int
    is_last: bool
    episodes: list[Episode]
    metrics: dict[str, float]
    rounds: list[MultiAgentEpisode]


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...
