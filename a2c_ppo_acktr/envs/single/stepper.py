"""Steps a few environments in turn and writes their records: the inner loop of every process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec, State
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.base import LIFE_LOST, Env, layers
from a2c_ppo_acktr.envs.faults import (
    LARGEST_REWARD,
    Heartbeat,
    checked_reward,
    close_env,
    env_error,
    not_five_values,
)
from a2c_ppo_acktr.envs.infos import InfoTotals
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec, find_non_finite
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.snapshot import GameLog, finish_restoring, physics_fingerprint, save_game
from a2c_ppo_acktr.transport.packet import HEADER, Packet


def mask_method(env: Env) -> Callable[[], Any] | None:
    """Return the ``action_masks`` method of the environment or of one of its wrappers."""
    methods = (getattr(layer, "action_masks", None) for layer in layers(env))
    return next(filter(callable, methods), None)


class BaseStepper(ABC):
    """Owns some consecutive environments, and says which of them failed."""

    noun = "Environment"

    def __init__(
        self,
        factory: EnvFactory,
        slots: range,
        seed: int,
        heartbeat: Heartbeat,
        envs: list[Env] | None,
        place: str,
    ) -> None:
        self._factory, self._slots, self._heartbeat, self._place = factory, slots, heartbeat, place
        self._seeds = [derive_seed(seed, Stream.ENVIRONMENT, slot) for slot in slots]
        self._envs = envs or []

    def build(self) -> None:
        with self._guarded():
            for slot in self._slots:
                self._heartbeat.enter(slot)
                self._envs.append(self._factory.make())

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    def save(self) -> dict[int, State]:
        with self._guarded():
            return {slot: self._save_slot(row) for row, slot in enumerate(self._slots)}

    def restore(self, states: dict[int, State]) -> str | None:
        """Bring back each environment's state, or return why one cannot be."""
        with self._guarded():
            for row, slot in enumerate(self._slots):
                self._heartbeat.enter(slot)
                if reason := self._restore_slot(row, states[slot]):
                    return f"{self.noun.lower()} {slot} {reason}"
        return None

    def close(self) -> None:
        while self._envs:
            close_env(self._envs.pop(), self._factory.name)

    @abstractmethod
    def _save_slot(self, row: int) -> State: ...

    @abstractmethod
    def _restore_slot(self, row: int, state: State) -> str | None: ...

    def _env_error(self, error: BaseException) -> EnvError:
        slot = self._slots.start if self._heartbeat.slot is None else self._heartbeat.slot
        return env_error(error, self._factory.name, slot, self._place, self.noun)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._env_error(error) from None
        finally:
            self._heartbeat.leave()


class Stepper(BaseStepper):
    """Gymnasium environments, one for each slot; ``packet`` holds just their rows."""

    def __init__(
        self,
        factory: EnvFactory,
        spec: GroupSpec,
        packet: Packet,
        slots: range,
        seed: int,
        heartbeat: Heartbeat,
        envs: list[Env] | None = None,
        place: str = "",
    ) -> None:
        super().__init__(factory, slots, seed, heartbeat, envs, place)
        self._packet = packet
        observations = ObservationCodec(spec.observation_space, factory.critic_keys)
        self._write = observations.writer(packet.obs)
        self._write_final = observations.writer(packet.final_obs)
        self._actions = ActionCodec(spec.action_space, spec.actions.masked)
        self._masked = spec.actions.masked
        self._bytes = packet.records.reshape(-1).data
        self._scores = [0.0] * len(slots)
        self._lengths = [0] * len(slots)
        self._logs = [GameLog() for _ in slots]
        self._infos = [InfoTotals(spec.info_keys) for _ in slots]
        self._sums_infos = self._infos[0].is_running
        self._mask_methods: list[Callable[[], Any] | None] = []

    def reset(self) -> None:
        with self._guarded():
            for row, slot in enumerate(self._slots):
                self._heartbeat.enter(slot)
                self._restart(row)
            self._check_finite(self._packet.obs)

    def step(self) -> None:
        """Take the packet's actions. This is the hot path, so ``_guarded`` is spelled out."""
        try:
            self._step_rows(self._packet.actions, 0)
            self._check_finite(self._packet.obs)
        except (Exception, SystemExit) as error:
            raise self._env_error(error) from None
        finally:
            self._heartbeat.leave()

    def _step_rows(self, action_rows: np.ndarray, first_row: int) -> None:
        actions = self._actions.decode(action_rows)
        action_bytes, width = action_rows.tobytes(), action_rows.strides[0]
        envs, scores, lengths, logs = self._envs, self._scores, self._lengths, self._logs
        write, memory, record_size = self._write, self._bytes, self._packet.layout.size
        heartbeat, slot_mark = self._heartbeat.cells, self._slots.start + 1
        for index in range(len(action_rows)):
            row = first_row + index
            heartbeat[0] = slot_mark + row
            result = envs[row].step(actions[index])
            try:
                observation, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise not_five_values(result) from None
            logs[row].actions += action_bytes[index * width : (index + 1) * width]
            if type(reward) is not float or not abs(reward) <= LARGEST_REWARD:
                reward = checked_reward(reward)
            score = scores[row] = scores[row] + reward
            length = lengths[row] = lengths[row] + 1
            if self._sums_infos:
                self._infos[row].add(info)
            ended = game_over = False
            if terminated or truncated:
                ended, game_over = True, bool(truncated or not info.get(LIFE_LOST))
                truncated = not terminated
                observation, info = self._next_episode(row, observation, info, game_over)
            write(row, observation)
            if self._masked:
                self._write_mask(row, info)
            HEADER.pack_into(
                memory, row * record_size,
                score, length, reward, terminated, truncated, game_over, ended, True,
            )  # fmt: skip

    def _next_episode(self, row: int, final_observation: Any, info: Any, game_over: bool) -> Any:
        self._write_final(row, final_observation)
        self._check_finite(self._packet.final_obs)
        if game_over:
            self._scores[row], self._lengths[row] = 0.0, 0
            self._packet.infos[row] = self._infos[row].values(info)
            self._infos[row].clear()
            self._logs[row].begin()
        return self._envs[row].reset()

    def _restart(self, row: int, origin: str | None = None) -> None:
        """Start from the slot's seed, or from the generator state that began a later game."""
        env = self._envs[row]
        observation, info = env.reset(seed=self._seeds[row])
        if self._logs[row].rewind(env, origin):
            observation, info = env.reset()
        self._scores[row], self._lengths[row] = 0.0, 0
        self._infos[row].clear()
        self._write(row, observation)
        if self._masked:
            self._mask_methods = list(map(mask_method, self._envs))
            self._write_mask(row, info)
        start = row * self._packet.layout.size
        HEADER.pack_into(self._bytes, start, 0.0, 0, 0.0, False, False, False, True, True)

    def _write_mask(self, row: int, info: Any) -> None:
        mask, method = info.get("action_mask"), self._mask_methods[row]
        if mask is None and method is not None:
            mask = method()
        self._packet.action_mask[row] = self._actions.flat_mask(mask)

    def _check_finite(self, arrays: dict[str, np.ndarray]) -> None:
        if found := find_non_finite(arrays):
            self._heartbeat.enter(self._slots[found[0]])
            raise BadValue(found[1])

    def _save_slot(self, row: int) -> State:
        env = self._envs[row]
        return save_game(env, self._logs[row]) | {
            "physics": physics_fingerprint(env),
            "record": self._packet.records[row].tobytes(),
            "score": self._scores[row],
            "length": self._lengths[row],
            "infos": self._infos[row].state_dict(),
        }

    def _restore_slot(self, row: int, state: State) -> str | None:
        """Playing the game again restores a simulator; attributes restore what outlasts games."""
        record = np.frombuffer(state["record"], np.uint8)
        self._restart(row, state["origin"])
        repeated = state["actions"] is not None and self._replay(row, state, record)
        if reason := finish_restoring(self._envs[row], state, repeated):
            return reason
        self._logs[row].load(state)
        self._packet.records[row] = record
        self._scores[row], self._lengths[row] = state["score"], state["length"]
        self._infos[row].load_state_dict(state.get("infos", {}))
        return None

    def _replay(self, row: int, state: State, record: np.ndarray) -> bool:
        width = self._packet.actions.shape[1]
        actions = np.frombuffer(bytes.fromhex(state["actions"]), np.float32)
        for action in actions.reshape(-1, 1, width):
            if self._masked and not self._actions.allows(self._packet.action_mask[row], action[0]):
                return False
            self._step_rows(action, row)
            self._heartbeat.leave()
        if state["physics"]:
            return bool(state["physics"] == physics_fingerprint(self._envs[row]))
        same_view = np.array_equal(self._packet.records[row, HEADER.size :], record[HEADER.size :])
        return same_view and self._scores[row] == state["score"]
