"""The packet: one fixed-size record per slot, the same in shared memory and in the storage."""

import math
import mmap
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.core.types import GroupSpec, InfoKey

# The start of every record. One ``pack_into`` writes it several times faster than numpy can.
HEADER = struct.Struct("=dif?????")
_HEADER_FIELDS = {
    "score": "float64",  # the raw score of the game so far
    "length": "int32",  # its steps so far
    "reward": "float32",  # the outcome of the step just taken...
    "terminated": "bool",
    "truncated": "bool",  # never together with terminated
    "game_over": "bool",  # score and length are final; a lost life only terminates
    "first": "bool",  # the observation starts an episode
    "live": "bool",  # the next action counts; false for a filler row
}
_ALIGNMENT = 8
OBSERVATION_PREFIX = "obs/"


class Field(NamedTuple):
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + np.dtype(self.dtype).itemsize * math.prod(self.shape)


class RecordLayout:
    """Where each field lies in a slot's record."""

    def __init__(self, spec: GroupSpec) -> None:
        self.fields: dict[str, Field] = {}
        self.step_info_keys = spec.step_info
        end = 0
        for name, dtype, shape in self._declare(spec):
            self.fields[name] = Field(round_up(end, np.dtype(dtype).itemsize), dtype, shape)
            end = self.fields[name].end
        self.size = round_up(end, _ALIGNMENT)

    @staticmethod
    def _declare(spec: GroupSpec) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        for name, dtype in _HEADER_FIELDS.items():
            yield name, dtype, ()
        yield "action_mask", "bool", (spec.actions.logits if spec.actions.masked else 0,)
        for part in spec.parts:
            yield OBSERVATION_PREFIX + part.name, part.dtype, part.shape
        yield "step_info", "float32", (len(spec.step_info),)  # like the reward, of the last step

    def views(self, records: np.ndarray) -> dict[str, np.ndarray]:
        """Return each field of ``[..., size]`` bytes as a typed view, ``[..., *shape]``."""
        return {
            name: records[..., field.offset : field.end]
            .view(field.dtype)
            .reshape(records.shape[:-1] + field.shape)
            for name, field in self.fields.items()
        }


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def observation_views(views: dict[str, Any]) -> dict[str, Any]:
    """Pick the observation's parts, by their own names, out of a record's fields."""
    return {
        name.removeprefix(OBSERVATION_PREFIX): view
        for name, view in views.items()
        if name.startswith(OBSERVATION_PREFIX)
    }


class Packet:
    """Typed views of some slots' records, of their final observations and of their actions.

    ``records`` is what crosses to the device at every step. ``final_records`` has the same
    layout, but only its observations mean anything, and only in truncated rows. ``infos`` has a
    float64 for each of ``info_keys``, which means something only in rows whose game is over.
    """

    def __init__(
        self,
        layout: RecordLayout,
        records: np.ndarray,
        final_records: np.ndarray,
        actions: np.ndarray,
        infos: np.ndarray | None = None,
        info_keys: tuple[InfoKey, ...] = (),
    ) -> None:
        self.layout = layout
        self.records = records
        self.final_records = final_records
        self.actions = actions
        self.infos = np.zeros((len(actions), 0)) if infos is None else infos
        self.info_keys = info_keys
        views = layout.views(records)
        self.score = views["score"]
        self.length = views["length"]
        self.reward = views["reward"]
        self.terminated = views["terminated"]
        self.truncated = views["truncated"]
        self.game_over = views["game_over"]
        self.first = views["first"]
        self.live = views["live"]
        self.action_mask = views["action_mask"]
        self.step_info = views["step_info"]
        self.obs: dict[str, np.ndarray] = observation_views(views)
        self.final_obs: dict[str, np.ndarray] = observation_views(layout.views(final_records))

    @staticmethod
    def bytes_needed(spec: GroupSpec, slots: int) -> int:
        """Whole pages, so that each packet can be pinned on its own."""
        each = 2 * RecordLayout(spec).size + 8 * len(spec.info_keys) + 4 * spec.actions.width
        return round_up(slots * each, mmap.PAGESIZE)

    @classmethod
    def over(cls, spec: GroupSpec, slots: int, memory: Any = None, offset: int = 0) -> "Packet":
        """Lay a packet over a buffer, or over new private memory."""
        if memory is None:
            memory = mmap.mmap(-1, cls.bytes_needed(spec, slots))
        layout = RecordLayout(spec)
        both = np.ndarray((2, slots, layout.size), np.uint8, memory, offset)
        offset += both.nbytes
        infos = np.ndarray((slots, len(spec.info_keys)), np.float64, memory, offset)
        actions = np.ndarray((slots, spec.actions.width), np.float32, memory, offset + infos.nbytes)
        return cls(layout, both[0], both[1], actions, infos, spec.info_keys)

    def rows(self, rows: slice) -> "Packet":
        records, finals = self.records[rows], self.final_records[rows]
        return Packet(
            self.layout, records, finals, self.actions[rows], self.infos[rows], self.info_keys
        )
