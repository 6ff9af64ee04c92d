"""What the parts promise one another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, SupportsFloat

if TYPE_CHECKING:
    import gymnasium
    import torch
    from torch import Tensor

    from a2c_ppo_acktr.transport.packet import Packet

State = dict[str, Any]  # tensors and plain data only
Metrics = Mapping[str, SupportsFloat]  # tensors may stay on the device until they are read

FORMAT_VERSION = 1  # of run folders, checkpoints and demonstrations
MAIN_GROUP = "agent"  # the one group of a single-agent task
SMALLEST_SCREEN = 36  # pixels a side that the Atari networks need


@dataclass(frozen=True)
class ObservationPart:
    """One array of a flattened observation: a float32 vector, or one channels-last image."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    scale: float | None = None  # a fixed divisor; None asks for running statistics
    critic_only: bool = False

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

    @property
    def width(self) -> int:
        return len(self.choices) + self.continuous

    @property
    def logits(self) -> int:
        return sum(self.choices)

    @property
    def outputs(self) -> int:
        """Width of the actor's output, and of the noise: logits, then means."""
        return self.logits + self.continuous


@dataclass(frozen=True)
class GroupSpec:
    """Slots that share their spaces, and so a policy, a storage and an updater."""

    slots: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    parts: tuple[ObservationPart, ...]
    actions: ActionLayout
    atari: bool = False
    mortal: bool = False  # many slots may be empty for long, so work skips those that are not live
    still_action: tuple[float, ...] | None = None  # the row that does nothing, if there is one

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


class Episode(NamedTuple):
    """A finished game, with its raw score."""

    score: float
    length: int
    slot: int


class Round(NamedTuple):
    """A finished round in one world of agents. The dictionaries are keyed by group."""

    world: int
    length: int
    returns: dict[str, float]  # the group's raw rewards, over the agents that took part
    survivors: dict[str, int]  # alive at the end
    steps: dict[str, int]  # of live agents
    winner: str | None  # None for a draw

    def of_group(self, group: str) -> Episode:
        return Episode(self.returns[group], self.length, self.world)

    def as_episode(self, learning: Sequence[str]) -> Episode:
        """The first group's return, and the steps that the round added to the run's count."""
        steps = sum(self.steps[group] for group in learning)
        return Episode(self.returns[learning[0]], steps, self.world)


@dataclass
class Harvest:
    """What a collection yielded, beside its storage."""

    steps: int = 0  # of live slots that learn
    episodes: list[Episode] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)

    def add(self, other: Harvest) -> None:
        self.steps += other.steps
        self.episodes += other.episodes
        self.rounds += other.rounds


class Trajectory(NamedTuple):
    """One demonstrated game, in the storage's form. Every tensor starts with its steps."""

    frames: dict[str, Tensor]
    first: Tensor
    actions: Tensor
    rewards: Tensor


class Report(NamedTuple):
    """What one update did."""

    update: int  # counted from 1
    env_steps: int
    is_last: bool
    episodes: list[Episode]
    metrics: dict[str, float]
    rounds: list[Round]


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class EnvBatch(Protocol):
    """A fixed set of slots that fills one packet per group and lane at every step.

    Packets are reused: each is valid until the next ``send`` or ``reset`` of its lane.
    Where the environments live on the training device, packets and actions are tensors there.
    """

    groups: dict[str, GroupSpec]
    lanes: list[dict[str, slice]]  # for each lane, the storage columns it owns in each group
    workers: int

    def reset(self) -> list[dict[str, Packet]]:
        """Start every slot again from its seed, and return the packets of each lane."""

    def send(self, lane: int, actions: Mapping[str, Any]) -> None:
        """Start a step from float32 ``[slots, width]`` arrays of actions, and return at once."""

    def recv(self, lane: int) -> dict[str, Packet]:
        """Wait for the step that ``send`` started."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> str | None:
        """Restore the slots. If that cannot be done exactly, return why; then ``reset``."""

    def finished_rounds(self) -> list[Round]:
        """Hand over the rounds that have ended since the last call, by step and then by world."""

    def counters(self) -> dict[str, float]:
        """Running totals for ``progress.csv``; always the same names."""

    def close(self) -> None: ...


class EnvSource(NamedTuple):
    """Environments that have been checked but not started, so that a refusal costs little."""

    name: str  # the id that really runs
    groups: dict[str, GroupSpec]
    open: Callable[[int, int], EnvBatch]  # from a seed and a number of lanes

    @property
    def spec(self) -> GroupSpec:
        """That of a single-agent task."""
        return self.groups[MAIN_GROUP]


class Actor(Protocol):
    """Runs one policy over one storage."""

    def act(self, step: int, columns: slice) -> Any:
        """Choose and store the actions of these slots, and return them as ``send`` takes them."""

    def refresh_statistics(self) -> None:
        """Add the rollout's observations to the policy's running statistics."""


class Participant(Stateful, Protocol):
    """Answers the packets of one group, or of several that share a policy, with actions."""

    @property
    def device(self) -> torch.device: ...

    def begin(self) -> None:
        """A rollout is about to start."""

    def record(self, packet: Any, row: int, columns: slice) -> None:
        """Take in the packet that opens step ``row`` of these slots."""

    def act(self, step: int, columns: slice) -> Any: ...

    def harvest(self) -> Harvest:
        """The rollout is over."""

    def clear(self) -> None:
        """The environments are about to be reset."""

    def recount(self, columns: slice) -> None:
        """The state of these slots has been loaded."""

    def close(self) -> None: ...


class RewardTransform(Stateful, Protocol):
    def apply(self) -> Metrics:
        """Rewrite the rewards of its storage in place."""


class Descender(Stateful, Protocol):
    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Descend the loss, and return the norm of its gradient."""


class Updater(Stateful, Protocol):
    def update(self, progress: float) -> Metrics:
        """Learn from its full storage. ``progress`` runs from 0 to 1 over the run."""
