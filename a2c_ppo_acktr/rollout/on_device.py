"""Stores device packets unread, and reads what the host needs once for a whole rollout."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import Episode, RolloutStats
from a2c_ppo_acktr.engines.jit import Jit
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.faults import env_error
from a2c_ppo_acktr.envs.infos import ABSENT, InfoReader
from a2c_ppo_acktr.envs.observations import find_non_finite
from a2c_ppo_acktr.envs.tensor.batch import TensorBatch
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.player import RolloutPlayer, TorchActor
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.device import DevicePacket, link_to
from a2c_ppo_acktr.transport.packet import Packet, observation_views

_NO_FINALS = (
    'truncates episodes without info["final_obs"], so their returns are bootstrapped from the '
    "observation one step earlier. That is a small bias; provide it to be rid of it."
)


class DeviceEpisodeLog:
    """Stores a rollout's packets on the device, and finds its episodes when it is over.

    Finding the truncated rows would mean waiting, so every row's final observation is kept.
    """

    def __init__(self, storage: RolloutStorage) -> None:
        self._storage = storage
        self._records = storage.records[storage.history :]
        self._finals = torch.zeros_like(self._records[1:])
        self._arrays: Any = [each.numpy() for each in (self._records, self._finals) if each.is_cpu]
        self._has_finals = np.ones(storage.steps, bool)
        self._env_name = ""
        self._infos = storage.scores.new_zeros(storage.steps, storage.slots, 0)
        self._reader: InfoReader | None = None
        self.lacked_finals = False

    def add(self, packet: DevicePacket, row: int) -> None:
        """Store the packet that opens step ``row``, without waiting for the device."""
        is_numpy = packet.numpy_view is not packet
        targets: Any = self._arrays if is_numpy else (self._records, self._finals)
        records, finals = targets
        self._env_name = packet.env_name
        records[row] = packet.numpy_view.records
        if row and packet.is_cut:
            finals[row - 1] = packet.numpy_view.final_records
            self._has_finals[row - 1] = packet.has_finals
        if row and packet.has_infos:
            self._kept_infos(packet)[row - 1] = cast(Any, packet.infos)

    def add_step(self, packet: Any, step: Tensor) -> None:
        """Store the packet that ends a step, in plain tensor code. ``step`` is ``[1]``."""
        self._env_name, self._has_finals[:] = packet.env_name, packet.has_finals
        self._records[1:].index_copy_(0, step, packet.records[None])
        self._finals.index_copy_(0, step, packet.final_records[None])
        if packet.has_infos:
            self._kept_infos(packet).index_copy_(0, step, packet.infos[None])

    def _kept_infos(self, packet: DevicePacket) -> Tensor:
        if self._reader is None:
            self._reader = InfoReader(packet.info_keys)
            self._infos = self._infos.new_full((len(self._finals), *packet.infos.shape), ABSENT)
        return self._infos

    def settle(self, steps: int) -> list[Episode]:
        """Check the first ``steps`` steps, give the storage their finals, and return the episodes.

        This waits once, for three numbers. Only if episodes ended does a download follow.
        """
        storage = self._storage
        truncated = storage.truncated[:steps].flatten()
        ended = truncated | storage.terminated[:steps].flatten()
        # A sum that is not finite is the cheapest sign of a value that is not.
        totals = torch.stack([values.sum() for values in self._floats(steps)])
        suspect = ~totals.isfinite().all()
        for allowed in self._allowed(steps):
            suspect |= ~allowed.all()
        counts = torch.stack([suspect.long(), ended.count_nonzero(), truncated.count_nonzero()])
        is_suspect, ended_count, truncated_count = _download(counts).tolist()
        if is_suspect:
            self._raise_first_fault(steps)
        if not ended_count:
            return []
        rows = ended.nonzero_static(size=ended_count)[:, 0]  # a known size needs no wait
        cut = truncated.nonzero_static(size=truncated_count)[:, 0]
        pieces = (
            rows,
            storage.scores[1:].flatten()[rows],
            storage.lengths[1:].flatten()[rows].long(),
            self._infos.flatten(0, 1)[rows].flatten(),
            cut,
            self._finals.flatten(0, 1)[cut].view(torch.int64).flatten(),
        )
        packed = _download(torch.cat([piece.view(torch.int64) for piece in pieces]))
        edges = np.cumsum(
            [ended_count, ended_count, ended_count, pieces[3].numel(), truncated_count]
        )
        where, scores, lengths, infos, where_cut, finals = np.split(packed, edges)
        if truncated_count:
            self._hand_over(where_cut, finals.view(np.uint8).reshape(truncated_count, -1))
        columns = [each.tolist() for each in (scores.view(float), lengths, where % storage.slots)]
        if self._reader:
            columns.append(map(self._reader.read, infos.view(float).reshape(ended_count, -1)))
        return list(map(Episode, *columns))

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _hand_over(self, rows: np.ndarray, finals: np.ndarray) -> None:
        """Check the final observations of these rows, and give them to the storage."""
        storage = self._storage
        steps, slots = np.divmod(rows, storage.slots)
        if found := find_non_finite(observation_views(storage.layout.views(finals))):
            row, fault = found
            raise self._env_error(slots[row], f'{fault}, in info["final_obs"]')
        if not (self.lacked_finals or self._has_finals[steps].all()):
            self.lacked_finals = True
            warn(f"{self._env_name} {_NO_FINALS}")
        for step in np.unique(steps).tolist():
            storage.add_finals(step, slots[steps == step], finals[steps == step])

    def _floats(self, steps: int) -> Iterator[Tensor]:
        yield self._storage.rewards[:steps]
        for part in self._storage.obs.values():
            if part.is_floating_point():
                yield part[: steps + 1]

    def _allowed(self, steps: int) -> list[Tensor]:
        """Return ``[steps + 1, N]`` flags for each masked choice: whether it allows an option."""
        actions, masks = self._storage.spec.actions, self._storage.action_mask[: steps + 1]
        return [mask.any(2) for mask in masks.split(actions.choices, 2)] if actions.masked else []

    def _raise_first_fault(self, steps: int) -> None:
        """Raise an error for the earliest bad value, since a NaN spreads to later steps.

        There is none if finite values overflowed the sum that raised the suspicion.
        """
        allowed = [rows.cpu().numpy() for rows in self._allowed(steps)]
        for row in range(steps + 1):
            fields = self._storage.layout.views(self._records[row].cpu().numpy())
            if found := find_non_finite(observation_views(fields)):
                raise self._env_error(*found)
            if row and not (finite := np.isfinite(fields["reward"])).all():
                value = fields["reward"][slot := finite.argmin()]
                raise self._env_error(slot, f"returned a NaN or infinite reward: {value}")
            for choice, rows in enumerate(allowed):
                if not rows[row].all():
                    raise self._env_error(
                        rows[row].argmin(),
                        f"gave a mask that allows no option of choice {choice} of the action. "
                        "Allow one, or end the episode",
                    )

    def _env_error(self, slot: Any, fault: str) -> Exception:
        return env_error(BadValue(fault), self._env_name, int(slot))


def _download(tensor: Tensor) -> np.ndarray:
    return torch.zeros(tensor.shape, dtype=tensor.dtype).copy_(tensor).numpy()


class DevicePlayer(RolloutPlayer):
    """Plays environments that run on the device. They have one lane, and every slot is live."""

    def __init__(
        self, policy: ActorCritic, storage: RolloutStorage, noise: torch.Generator | None
    ) -> None:
        actor = TorchActor(policy, storage, download=lambda actions: actions)
        super().__init__(storage, link_to(storage.records), actor, noise)
        self._episode_log = DeviceEpisodeLog(storage)
        self._policy, self._unread_steps = policy, 0
        self._whole_steps: dict[TensorBatch, Jit] = {}

    def play_rollout(self, envs: TensorBatch, steps: int) -> None:
        """Act, step a graphable environment and store its packets, in one call of the engine."""
        storage = self.storage
        if envs not in self._whole_steps:

            def whole_step(rows: Tensor) -> None:
                self.actor.choose(rows)
                self._episode_log.add_step(
                    envs.advance(self.actor.chosen), rows[:1] // storage.slots
                )

            name = "acting with the environment's step"
            self._whole_steps = {envs: storage.engine.jit(whole_step, name, self._policy, envs.env)}
        envs.with_generators(self._whole_steps[envs].each, storage.row_numbers[:steps])
        self._unread_steps = steps

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self._episode_log.add(cast(DevicePacket, packet), row)
        self._unread_steps = row

    def close(self) -> None:
        super().close()
        self._episode_log.close()

    def pop_stats(self) -> RolloutStats:
        steps, self._unread_steps = self._unread_steps, 0
        return RolloutStats(
            steps * self.storage.slots, self._episode_log.settle(steps) if steps else []
        )
