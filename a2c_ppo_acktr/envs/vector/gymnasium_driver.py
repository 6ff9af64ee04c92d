"""Steps a Gymnasium ``VectorEnv``, in any of its three autoreset modes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import LIFE_LOST, layers
from a2c_ppo_acktr.envs.calls import NoSuchAttribute, Request
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.faults import env_error
from a2c_ppo_acktr.envs.instance.snapshot import EnvSnapshot, Replay, Restored
from a2c_ppo_acktr.envs.single.stepper import mask_method
from a2c_ppo_acktr.envs.vector.batch import LaneContext, VectorDriver
from a2c_ppo_acktr.envs.vector.codecs import ALL, Rows
from a2c_ppo_acktr.envs.vector.members import answer_in_workers, guard_members
from a2c_ppo_acktr.state.user_code import UserCode

_CLOSING_SECONDS = 5.0


def seeded_reset(env: Any, seeds: list[int]) -> tuple[Any, dict[str, Any]]:
    """Reset a batch. Gymnasium's own classes get a seed for each row, and others only one."""
    takes_list = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    result = env.reset(seed=seeds if takes_list else seeds[0])
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BadValue(f"must return (observations, infos) from reset, not {result!r:.80}")
    return result


def batch_mask_method(env: Any) -> Callable[[], Any] | None:
    """Return what gives every row's mask: the batch's ``action_masks``, or its members'."""
    if method := mask_method(env):
        return method
    inner = env.unwrapped
    has_members = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    if has_members and all(inner.call("has_wrapper_attr", "action_masks")):
        return partial(inner.call, "action_masks")
    return None


def close_vector(env: Any) -> None:
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        is_idle = inner._state.value == "default"
        if not (is_idle and all(process.is_alive() for process in inner.processes)):
            for process in inner.processes:  # its own close would wait for an answer
                process.kill()
                process.join(_CLOSING_SECONDS)
            inner.closed = True
    env.close()


class GymnasiumDriver(VectorDriver):
    code: UserCode | None = None  # the user's, if there is any in the batch

    def __init__(self, env: Any, name: str, context: LaneContext) -> None:
        self.env, self._name, self._context, self._codec = env, name, context, context.codec
        self._masked = bool(context.packet.action_mask.size)
        self._mask_method: Callable[[], Any] | None = None
        self.members = guard_members(env, name, context.slots, context.heartbeat)
        self._snapshots: list[EnvSnapshot] = []  # of the batch, and then of each member
        self.knows_slot = bool(self.members)
        self._overlaps = type(env) is AsyncVectorEnv  # a wrapper only has ``step``
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        # These two let us reset first, which saves the filler. Others may reset every row.
        if self._mode is AutoresetMode.NEXT_STEP and (
            type(env) is SyncVectorEnv or (self._overlaps and env.shared_memory)
        ):
            self._mode = AutoresetMode.DISABLED

    def reset(self) -> None:
        observations, info = seeded_reset(self.env, self._context.seeds)
        if not (self._snapshots or isinstance(self.env.unwrapped, AsyncVectorEnv)):
            self._snapshots = [EnvSnapshot(each, self.code) for each in (self.env, *self.members)]
        self._context.writer.begin()
        self._codec.observe(observations)
        if self._masked:
            self._mask_method = batch_mask_method(self.env)
            self._mask(info, ALL)

    def send(self) -> None:
        if self._overlaps:
            self.env.step_async(self._codec.actions())

    def recv(self) -> None:
        writer, codec = self._context.writer, self._codec
        observations, reward, terminated, truncated, info = self._step()
        same_step = self._mode is AutoresetMode.SAME_STEP
        life_lost = (info.get("final_info", {}) if same_step else info).get(LIFE_LOST)
        if life_lost is not None:
            life_lost = np.asarray(life_lost, np.bool_)
        outcome = codec.outcome(reward, terminated, truncated)
        ended = writer.outcome(*outcome, info, life_lost).nonzero()[0]
        codec.observe(observations)
        if self._masked:  # the mask of a final observation may allow nothing
            self._mask(info, ALL if same_step else np.delete(np.arange(len(reward)), ended))
        if not ended.size:
            return
        if same_step:
            self._read_finals(info)
            return
        writer.keep_finals()
        if self._mode is AutoresetMode.NEXT_STEP:
            writer.make_fillers(ended)
            return
        chosen = np.zeros(len(reward), np.bool_)
        chosen[ended] = True
        observations, info = self.env.reset(options={"reset_mask": chosen})
        codec.observe(observations, ended)
        if self._masked:
            self._mask(info, ended)

    def save(self) -> State:
        if isinstance(self.env.unwrapped, AsyncVectorEnv):
            return {"obstacle": "an AsyncVectorEnv keeps them in other processes"}
        return {"snapshots": [snapshot.save() for snapshot in self._snapshots]}

    def restore(self, state: State) -> Restored:
        if len(state["snapshots"]) != len(self._snapshots):
            return Restored("was built by other code when it was saved")
        restored = Restored()
        for snapshot, saved in zip(self._snapshots, state["snapshots"], strict=True):
            restored |= snapshot.restore(saved, Replay())
        return restored

    def answer(self, request: Request) -> list[Any]:
        """Return each row's answer: from the members if they have the name, else from the batch."""
        inner, chain = self.env.unwrapped, layers(self.env)
        if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", request.name)):
            return answer_in_workers(inner, request)
        if self.members:
            try:
                return [request.answer(layers(member)) for member in self.members]
            except NoSuchAttribute:
                if not any(hasattr(wrapper, request.name) for wrapper in chain[:-1]):
                    raise
        return [request.answer(chain)] * len(self._context.slots)

    def close(self) -> None:
        close_vector(self.env)

    def _step(self) -> Any:
        env = self.env
        try:
            if not self._overlaps:
                return env.step(self._codec.actions())
            for slot, pipe in zip(self._context.slots, env.parent_pipes, strict=True):
                self._context.heartbeat.enter(slot)  # so that a time-out names the one that hangs
                pipe.poll(None)
            return env.step_wait()
        except Exception as error:
            raise self._worker_error(error) from None

    def _worker_error(self, error: Exception) -> Exception:
        inner = self.env.unwrapped
        if isinstance(error, EnvError) or not hasattr(inner, "parent_pipes"):
            return error
        if None in inner.parent_pipes:  # it drops those that raised, and reports one's error
            return env_error(error, self._name, self._context.slots[inner.parent_pipes.index(None)])
        if isinstance(error, EOFError | ConnectionError):
            for slot, process in zip(self._context.slots, inner.processes, strict=True):
                process.join(0.1)
                if process.exitcode is not None:
                    died = BadValue(f"ended its process with exit code {process.exitcode}")
                    return env_error(died, self._name, slot)
        return error

    def _read_finals(self, info: dict[str, Any]) -> None:
        for row in self._context.packet.truncated.nonzero()[0].tolist():
            if (finals := info.get("final_obs")) is None:
                raise BadValue("reset in the same step, but gave no info['final_obs']")
            one_each = isinstance(finals, list) or getattr(finals, "dtype", None) == "O"
            final = finals[row] if one_each else self._codec.unbatch(finals, row)
            self._codec.observe_final(row, final)

    def _mask(self, info: dict[str, Any], rows: Rows) -> None:
        masks, given = info.get("action_mask"), info.get("_action_mask")
        count = len(self._context.slots)
        if masks is None:
            masks = self._mask_method() if self._mask_method else None
        elif isinstance(masks, dict) or (given is not None and not given[rows].all()):
            masks = [
                _info_row(masks, row) if given is None or given[row] else None
                for row in range(count)
            ]
        self._codec.mask(masks, rows)


def _info_row(entry: Any, row: int) -> Any:
    if isinstance(entry, dict):
        return {key: _info_row(value, row) for key, value in entry.items()}
    return entry[row]
