"""``EnvBatch``, the base class of every backend. The package's docstring says how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, MultiAgentEpisode, State
from a2c_ppo_acktr.envs.calls import Request, RequestLog
from a2c_ppo_acktr.transport.packet import Packet

# In the info of a terminated step: the episode is over, but ``reset`` goes on with the same game.
LIFE_LOST = "life_lost"
Env = gymnasium.Env[Any, Any]


class EnvSource(NamedTuple):
    """Environments that have been checked but not started, so that a refusal costs little."""

    name: str  # the id that really runs
    groups: dict[str, GroupSpec]
    open: Callable[[int, int], "EnvBatch"]  # from a seed and a number of lanes

    @property
    def spec(self) -> GroupSpec:
        """The spec of a single-agent task's one group."""
        return self.groups[MAIN_GROUP]


def layers(env: Any) -> list[Any]:
    """Return the wrappers, outermost first, and then the environment."""
    found = [env]
    while True:
        attributes = getattr(found[-1], "__dict__", {})
        inner = attributes.get("env", attributes.get("aec_env"))  # the second is PettingZoo's
        is_env = hasattr(inner, "step") and hasattr(inner, "reset")
        if not is_env or any(inner is layer for layer in found):
            return found
        found.append(inner)


def even_slices(total: int, count: int) -> list[slice]:
    """Cut ``range(total)`` into pieces whose sizes differ by at most one, larger first."""
    size, extra = divmod(total, count)
    edges = [index * size + min(index, extra) for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


class EnvBatch(ABC):
    """A fixed set of slots that fills one packet per group and lane at every step.

    Packets are reused: each is valid until the next ``send`` or ``reset`` of its lane. Where the
    environments live on the training device, packets and actions are tensors there.

    A subclass passes ``{group: spec}`` and each lane's ``{group: packet}``; for a single-agent
    task, one spec and each lane's one packet will do. It then writes the methods at the end.
    """

    workers = 0
    spec: GroupSpec  # these two exist where the one group is ``MAIN_GROUP``
    packets: list[Packet]

    def __init__(self, groups: GroupSpec | dict[str, GroupSpec], packets: list[Any]) -> None:
        if isinstance(groups, GroupSpec):
            groups, packets = {MAIN_GROUP: groups}, [{MAIN_GROUP: packet} for packet in packets]
        self.groups = groups
        self.lane_packets: list[dict[str, Packet]] = packets
        if list(groups) == [MAIN_GROUP]:
            self.spec, self.packets = groups[MAIN_GROUP], [lane[MAIN_GROUP] for lane in packets]
        # For each lane, the storage columns that it owns in each group.
        self.lanes: list[dict[str, slice]] = [{} for _ in packets]
        for name in groups:
            edges = accumulate((len(lane[name].actions) for lane in packets), initial=0)
            for columns, (start, stop) in zip(self.lanes, pairwise(edges), strict=True):
                columns[name] = slice(start, stop)
        self._targets = [[(name, lane[name].actions) for name in groups] for lane in packets]
        self._in_flight = dict.fromkeys(range(len(packets)), False)
        self._not_ready: str | None = "The environments must be reset before they are stepped."
        self._closed = False
        self.calls = RequestLog()
        self.doubts: tuple[str, ...] = ()  # for ``why_inexact``; ``_restore`` may set them

    def reset(self) -> list[dict[str, Packet]]:
        """Start every slot again from its seed, and return the packets of each lane."""
        self._require_idle("reset")
        self._reset()
        self._not_ready = None
        return self.lane_packets

    def send(self, lane: int, actions: Mapping[str, Any]) -> None:
        """Start a step from float32 ``[slots, width]`` arrays of actions, and return at once."""
        if self._is_in_flight(lane):
            raise RuntimeError(f"Lane {lane} is already stepping. Call recv before sending again.")
        targets = self._targets[lane]
        for name, target in targets:
            rows = actions.get(name)
            if rows is None or len(actions) != len(targets):
                wanted = " and ".join(f"the group {name!r}" for name in self.groups)
                raise ValueError(f"Expected actions for {wanted}, not {list(actions)}.")
            self._put_actions(lane, rows, target)
        self._in_flight[lane] = True
        self._start_step(lane)

    def recv(self, lane: int) -> dict[str, Packet]:
        """Wait for the step that ``send`` started."""
        if not self._is_in_flight(lane):
            raise RuntimeError(f"Lane {lane} is not stepping. Call send before recv.")
        self._finish_step(lane)
        self._in_flight[lane] = False
        return self.lane_packets[lane]

    def state_dict(self) -> State:
        self._require_idle("state_dict")
        state = self._save()
        return (
            state | {"calls": list(map(list, self.calls.entries))} if self.calls.entries else state
        )

    def load_state_dict(self, state: State) -> str | None:
        """Restore the slots. If that cannot be done exactly, return why; then ``reset``."""
        self._require_idle("load_state_dict")
        self.calls = RequestLog(state.get("calls", ()))  # for ``_restore`` to repeat
        reason = self._restore(state)
        if reason is None:
            self._not_ready = None
        return reason

    def why_inexact(self) -> str | None:
        """Return why a run that was restored may still differ from an unbroken one."""
        return "; ".join(filter(None, [self.calls.why_incomplete(), *self.doubts])) or None

    def why_unrepeatable(self) -> str | None:
        """Return why one seed may not give one result, from what has been seen so far."""
        return None

    def get_attr(self, name: str) -> list[Any]:
        """Return each environment's value, from the outermost layer that has the name."""
        self._require_idle("get_attr")
        return self._ask(Request("get", name))

    def set_attr(self, name: str, value: Any) -> None:
        self._change(Request("set", name, (value,)))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if name in ("reset", "step", "close"):
            raise UsageError(f"call({name!r}) would break into the episodes that the run plays.")
        return self._change(Request("call", name, args, kwargs))

    def repeat_calls(self, calls: RequestLog) -> None:
        """Give new environments the ``set_attr`` and ``call`` of those that they replace."""
        if calls.entries:
            self.reset()  # which may be what makes the attributes
        for request in filter(None, calls.requests()):
            with suppress(UsageError, EnvError):  # the caller heard of it the first time
                self._change(request)

    def finished_rounds(self) -> list[MultiAgentEpisode]:
        """Hand over the rounds that have ended since the last call, by step and then by world."""
        return []

    def counters(self) -> dict[str, float]:
        """Return running totals for ``progress.csv``, always under the same names."""
        return {}

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._not_ready = "The environments are closed."
            self._close()

    def _put_actions(self, lane: int, rows: Any, target: Any) -> None:
        if not isinstance(rows, np.ndarray) or rows.dtype != target.dtype:
            found = getattr(rows, "dtype", type(rows).__name__)
            raise TypeError(f"Actions must be a numpy array of float32, not {found}.")
        if rows.shape != target.shape:
            raise ValueError(
                f"Lane {lane} takes actions of shape {target.shape}, not {rows.shape}."
            )
        target[...] = rows

    def _change(self, request: Request) -> list[Any]:
        self._require_idle(str(request))
        self._check(request)  # so that none is changed unless all can be
        self.calls.record(request)
        return self._ask(request)

    def _check(self, request: Request) -> None:
        self._ask(Request("check", request.name))

    def _repeat_logged_calls(self) -> None:
        """Make the restored run's ``set_attr`` and ``call`` again, without logging them twice."""
        for request in filter(None, self.calls.requests()):
            with suppress(UsageError, EnvError):  # the caller heard of it the first time
                self._ask(request)

    def _is_in_flight(self, lane: int) -> bool:
        if self._not_ready:
            raise RuntimeError(self._not_ready)
        if lane not in self._in_flight:
            raise ValueError(f"There is no lane {lane!r}; the lanes are {list(self._in_flight)}.")
        return self._in_flight[lane]

    def _require_idle(self, method: str) -> None:
        if self._closed:
            raise RuntimeError(self._not_ready)
        if any(self._in_flight.values()):
            raise RuntimeError(f"A lane is stepping. Call recv before {method}.")

    # What a backend must write.

    @abstractmethod
    def _reset(self) -> None:
        """Start every slot from its seed, and write the first observations into the packets."""

    @abstractmethod
    def _finish_step(self, lane: int) -> None:
        """Take the actions that lie in the lane's packets, and write the results there."""

    # What it may write.

    def _start_step(self, lane: int) -> None:  # noqa: B027
        """Begin the step without waiting for it, so that the policy can act for another lane."""

    def _save(self) -> State:
        """Return the environments' state, as plain data."""
        return {}

    def _restore(self, state: State) -> str | None:
        """Restore what ``_save`` returned, or return why that cannot be done exactly."""
        return "this backend cannot save its environments"

    def _ask(self, request: Request) -> list[Any]:
        """Return each environment's ``request.answer``."""
        raise UsageError(
            "This --env-backend steps its environments where get_attr, set_attr and call cannot "
            "reach them. Use --env-backend gymnasium."
        )

    def _close(self) -> None:  # noqa: B027
        """Release the environments. It is called once."""
