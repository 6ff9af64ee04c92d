"""Steps a few environments in turn and writes their records: the inner loop of every process."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.types import GroupSpec, State
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.base import LIFE_LOST, Env, layers
from a2c_ppo_acktr.envs.faults import (
    LARGEST_REWARD,
    Heartbeat,
    checked_reward,
    not_five_values,
)
from a2c_ppo_acktr.envs.infos import InfoTotals, recorded_score, step_numbers
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.instance.snapshot import Replay, Restored
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec, find_non_finite
from a2c_ppo_acktr.envs.single.base_stepper import BaseStepper, Calls
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.transport.packet import HEADER, Packet


def mask_method(env: Env) -> Callable[[], Any] | None:
    """Return the ``action_masks`` method of the environment or of one of its wrappers."""
    methods = (getattr(layer, "action_masks", None) for layer in layers(env))
    return next(filter(callable, methods), None)


class _QuickDiscrete(spaces.Discrete[Any]):
    """Many environments check each action, and Gymnasium's way takes a third of CartPole's step."""

    def contains(self, x: Any) -> bool:
        is_in_range = type(x) is self.dtype.type and self.start <= x < self.start + self.n
        return bool(is_in_range) or super().contains(x)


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
        instances: list[Instance] | None = None,
        place: str = "",
    ) -> None:
        super().__init__(factory, slots, seed, heartbeat, instances, place)
        self._packet, self._spec = packet, spec
        observations = ObservationCodec(spec.observation_space, spec.reading)
        self._write = observations.writer(packet.obs)
        self._write_final = observations.writer(packet.final_obs)
        self._actions = ActionCodec(spec.action_space, spec.actions.masked)
        self._masked = spec.actions.masked
        self._bytes = packet.records.reshape(-1).data
        self._scores = [0.0] * len(slots)
        self._lengths = [0] * len(slots)
        self._infos = [InfoTotals(spec.info_keys) for _ in slots]
        self._sums_infos = self._infos[0].is_running
        self._step_info = spec.step_info
        self._has_extras = self._masked or self._sums_infos or bool(spec.step_info)
        # A lone Box of floats, the usual case, is written without a call.
        leaf, array = observations.leaves[0], packet.obs[observations.leaves[0].part]
        is_plain = not leaf.path and isinstance(leaf.space, spaces.Box) and array.dtype.kind == "f"
        self._plain_shape = leaf.space.shape if is_plain and leaf.space.shape else None
        self._plain_targets = list(leaf.view_of(array)) if self._plain_shape else []
        self._mask_methods: dict[int, Callable[[], Any] | None] = {}

    def build(self) -> None:
        super().build()
        for env in self._envs if self._factory.repeatability.is_stock else ():
            own = getattr(layers(env)[-1], "__dict__", {})
            if type(own.get("action_space")) is spaces.Discrete:
                own["action_space"] = copy.copy(own["action_space"])  # others may share it
                own["action_space"].__class__ = _QuickDiscrete

    def reset(self) -> None:
        with self._guarded():
            for row, slot in enumerate(self._slots):
                self._heartbeat.enter(slot)
                self._restart(row, {})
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
        action_bytes, width = action_rows.tobytes(), action_rows.strides[0]
        instances, scores, lengths = self._instances, self._scores, self._lengths
        memory, record_size, pack = self._bytes, self._packet.layout.size, HEADER.pack_into
        heartbeat, slot_mark = self._heartbeat.cells, self._slots.start + 1
        shape, targets, has_extras = self._plain_shape, self._plain_targets, self._has_extras
        actions, start = self._actions.decode(action_rows), 0
        for row in range(first_row, first_row + len(action_rows)):
            heartbeat[0] = slot_mark + row
            instance = instances[row]
            result = instance.step(actions[row - first_row])
            try:
                observation, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise not_five_values(result) from None
            instance.log.actions += action_bytes[start : (start := start + width)]
            if type(reward) is not float or not -LARGEST_REWARD <= reward <= LARGEST_REWARD:
                reward = checked_reward(reward)
            score = scores[row] = scores[row] + reward
            length = lengths[row] = lengths[row] + 1
            if has_extras:
                self._note_info(row, info)
            ended = game_over = False
            if terminated or truncated:
                ended, game_over = True, bool(truncated or not info.get(LIFE_LOST))
                truncated = not terminated
                score = recorded_score(info, score) if game_over else score
                observation, info = self._next_episode(row, observation, info, game_over)
            if type(observation) is np.ndarray and observation.shape == shape:
                targets[row][...] = observation
            else:
                self._write(row, observation)
            if has_extras and self._masked:
                self._write_mask(row, info)
            pack(
                memory, row * record_size,
                score, length, reward, terminated, truncated, game_over, ended, True,
            )  # fmt: skip

    def _note_info(self, row: int, info: Any) -> None:
        """Take what is wanted from a step's info, before a reset replaces it."""
        if self._sums_infos:
            self._infos[row].add(info)
        if self._step_info:
            self._packet.step_info[row] = step_numbers(info, self._step_info)

    def _next_episode(self, row: int, final_observation: Any, info: Any, game_over: bool) -> Any:
        self._write_final(row, final_observation)
        self._check_finite(self._packet.final_obs)
        if game_over:
            self._scores[row], self._lengths[row] = 0.0, 0
            self._packet.infos[row] = self._infos[row].values(info)
            self._infos[row].clear()
            self._instances[row].begin_game()
        return self._instances[row].reset()

    def _restart(self, row: int, saved: State) -> None:
        """Start from the slot's seed, or from the generators' states that began a saved game."""
        instance = self._instances[row]
        observation, info = instance.reset(self._seeds[row])
        if instance.rewind(saved):
            observation, info = instance.reset()
        self._scores[row], self._lengths[row] = 0.0, 0
        self._infos[row].clear()
        self._write(row, observation)
        if self._masked:
            method = mask_method(instance.env)
            self._mask_methods[row] = method and instance.isolated(method)
            self._write_mask(row, info)
        start = row * self._packet.layout.size
        HEADER.pack_into(self._bytes, start, 0.0, 0, 0.0, False, False, False, True, True)

    def _write_mask(self, row: int, info: Any) -> None:
        mask, method = info.get("action_mask"), self._mask_methods[row]
        if mask is None and method is not None:
            mask = method()
        elif mask is None and (place := self._spec.observed_mask):
            mask = self._packet.obs[place[0]][row, place[1]]
        self._packet.action_mask[row] = self._actions.flat_mask(mask)

    def _check_finite(self, arrays: dict[str, np.ndarray]) -> None:
        if found := find_non_finite(arrays):
            self._heartbeat.enter(self._slots[found[0]])
            raise BadValue(found[1])

    def _steps_played(self, row: int) -> int:
        return self._lengths[row]

    def _save_game(self, row: int) -> State:
        return self._instances[row].save() | {
            "record": self._packet.records[row].tobytes(),
            "score": self._scores[row],
            "length": self._lengths[row],
            "infos": self._infos[row].state_dict(),
        }

    def _restore_slot(self, row: int, state: State, calls: Calls) -> Restored:
        """Play the episode again, which restores a simulator. The table restores the rest."""
        instance, record = self._instances[row], np.frombuffer(state["record"], np.uint8)
        instance.prepare(state, calls, self._seeds[row])
        self._restart(row, state)
        replay = Replay() if state["actions"] is None else self._replay(row, state, record)
        self._packet.records[row] = record
        self._scores[row], self._lengths[row] = state["score"], state["length"]
        self._infos[row].load_state_dict(state["infos"])
        return instance.restore(state, replay)

    def _replay(self, row: int, state: State, record: np.ndarray) -> Replay:
        instance = self._instances[row]
        width = self._packet.actions.shape[1]
        actions = np.frombuffer(state["actions"], np.float32)
        for step, action in enumerate(actions.reshape(-1, 1, width)):
            instance.repeat_calls(step)
            if self._masked and not self._actions.allows(self._packet.action_mask[row], action[0]):
                return Replay()
            self._step_rows(action, row)
            self._heartbeat.leave()
        instance.repeat_calls(len(actions))
        view = slice(HEADER.size, self._packet.layout.fields["step_info"].offset)
        same_view = np.array_equal(self._packet.records[row, view], record[view])
        return Replay(same_view, self._scores[row] == state["score"])
