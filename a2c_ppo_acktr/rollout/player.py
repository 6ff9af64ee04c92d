"""The usual player: a policy acts for every slot, and the storage keeps every step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import (
    Episode,
    RolloutStats,
    State,
    Stateful,
)
from a2c_ppo_acktr.envs.infos import InfoReader
from a2c_ppo_acktr.maths.distributions import draw_noise
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.device import DeviceLink, HostLink
from a2c_ppo_acktr.transport.packet import Packet


class Player(Stateful, Protocol):
    """Answers the packets of one group, or of several that share a policy, with actions."""

    @property
    def device(self) -> torch.device: ...

    def begin(self) -> None:
        """Prepare for a rollout, for instance by drawing its noise."""

    def record(self, packet: Any, row: int, columns: slice) -> None:
        """Take in the packet that opens step ``row`` of these slots."""

    def act(self, step: int, columns: slice) -> Any:
        """Return the ``[slots, width]`` actions of these slots at this step."""

    def pop_stats(self) -> RolloutStats:
        """Return the steps and the episodes since the last call, and forget them."""

    def clear(self) -> None:
        """Forget the episodes under way, because the environments are about to be reset."""

    def recount(self, columns: slice) -> None:
        """Count again which of these slots are live, after their state has been loaded."""

    def close(self) -> None: ...


class TorchActor:
    """Reads a step's inputs from the storage, runs the policy, and stores what it chose."""

    _pad: Any = None  # pads the rows to one of a few sizes, where their number varies

    def __init__(
        self, policy: ActorCritic, storage: RolloutStorage, download: Callable[[Tensor], Any]
    ) -> None:
        self._policy, self._storage, self._download = policy, storage, download
        self.scale = ActionScale(storage.spec, policy.config.scale_actions, storage.device)
        jit = storage.engine.jit
        self.choose = jit(self._choose, "acting", policy, pad=self._pad)
        self._draw = jit(self._draw_noise, "the noise", is_private=True)
        self._observe = jit(
            self._add_observations, "the statistics", policy.scaler, is_private=True
        )
        self.chosen = torch.zeros_like(storage.actions[0])  # the latest, in the task's units
        # By a lane's first column: its rows at each step, its part of ``chosen``, and a host view.
        self._lanes: dict[int, tuple[tuple[Tensor, ...], Tensor, Any]] = {}

    def act(self, step: int, columns: slice) -> Any:
        """Choose and store the actions of these slots, and return them as ``send`` takes them."""
        if columns.start not in self._lanes:  # indexing at every step would take microseconds
            rows = self._storage.row_numbers[:, columns].unbind()
            chosen = self.chosen[columns]  # on the host, its download is a view that lasts
            view = self._download(chosen) if chosen.is_cpu else None
            self._lanes[columns.start] = rows, chosen, view
        rows, chosen, view = self._lanes[columns.start]
        self.choose(rows[step])
        return self._download(chosen) if view is None else view

    def draw_noise(self, generator: torch.Generator, *where: int) -> None:
        """Draw the ``[T, N, noise_width]`` noise of a whole rollout.

        With ``where``, draw one step's instead: ``(start column, stop column, step)``.
        """
        self._draw(generator, *where)

    def _draw_noise(self, generator: torch.Generator, *where: int) -> None:
        noise = self._storage.noise[0, where[0] : where[1]] if where else self._storage.noise
        draw_noise(noise, self._storage.spec.actions, generator, *where[2:])

    def refresh_statistics(self) -> None:
        """Add the rollout's observations to the policy's running statistics."""
        self._observe(self._policy.scaler)

    def _add_observations(self, _: object) -> None:
        frames = {name: part[1:] for name, part in self._storage.obs.items()}
        self._policy.scaler.observe(frames, self._storage.live[1:])

    @torch.no_grad()
    def _choose(self, rows: Tensor) -> None:
        """Act at ``[B]`` rows of the storage, and store the decisions there and in ``chosen``."""
        storage = self._storage
        noise = storage.noise.flatten(0, 1).index_select(0, rows)
        actions, log_probs, values, memory = self._policy.act(storage.inputs(rows), noise)
        storage.actions.flatten(0, 1).index_copy_(0, rows, actions)
        storage.log_probs.view(-1).index_copy_(0, rows, log_probs)
        storage.values.view(-1).index_copy_(0, rows, values)
        if memory.numel():
            storage.memory[1:].flatten(0, 1).index_copy_(0, rows, memory)
        self.chosen.index_copy_(0, rows % storage.slots, self.scale.to_env(actions))


@dataclass(eq=False)
class RolloutPlayer:
    """Stores every packet, and answers it with its actor's actions.

    Without a generator for the noise, it takes the deterministic actions.
    """

    storage: RolloutStorage
    link: HostLink | DeviceLink
    actor: TorchActor
    noise: torch.Generator | None
    _steps: int = field(default=0, init=False)
    _episodes: list[Episode] = field(default_factory=list, init=False)
    _live: dict[int, int] = field(default_factory=dict, init=False)  # by a lane's first column
    _infos: InfoReader | None = field(default=None, init=False)

    @property
    def device(self) -> torch.device:
        return self.storage.device

    def begin(self) -> None:
        if self.noise is not None:
            self.actor.draw_noise(self.noise)

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        storage = self.storage
        self.link.upload(packet, storage.history + row, columns)
        self._count(packet, columns)
        # Bytes answer these questions several times faster than numpy does.
        if 1 in packet.truncated.tobytes():
            cut = packet.truncated.nonzero()[0]
            storage.add_finals(row - 1, columns.start + cut, packet.final_records[cut])
        if 1 in packet.game_over.tobytes():
            reader = self._infos = self._infos or InfoReader(packet.info_keys)
            for slot in packet.game_over.nonzero()[0].tolist():
                score, length = packet.score.item(slot), packet.length.item(slot)
                infos = reader.read(packet.infos[slot])
                self._episodes.append(Episode(score, length, columns.start + slot, infos))

    def act(self, step: int, columns: slice) -> Any:
        return self.actor.act(step, columns)

    def pop_stats(self) -> RolloutStats:
        stats = RolloutStats(self._steps, self._episodes)
        self._steps, self._episodes = 0, []
        return stats

    def clear(self) -> None:
        self.link.wait()
        self.storage.clear()
        self._live.clear()

    def recount(self, columns: slice) -> None:
        self._live[columns.start] = int(self.storage.live[0, columns].sum())

    def state_dict(self) -> State:
        return self.storage.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.storage.load_state_dict(state)

    def close(self) -> None:
        self.link.close()
        if self._infos:
            self._infos.close()

    def _count(self, packet: Packet, columns: slice) -> None:
        """Count a step for each slot that was live in the packet before this one."""
        self._steps += self._live.get(columns.start, 0)
        self._live[columns.start] = packet.live.tobytes().count(1)
