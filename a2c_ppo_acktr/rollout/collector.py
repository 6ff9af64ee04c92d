"""Fills the storages: for each step and lane in a fixed order, receive, record, act and send."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from a2c_ppo_acktr.core.types import RolloutStats
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.rollout.player import Player

_Result = TypeVar("_Result")
_Columns = dict[Player, list[tuple[str, slice]]]  # each player's groups, and their columns


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


Member = TypeVar("Member", bound=_OnDevice)


class _Floor:
    """Groups work side by side, until one needs the whole process to itself."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()  # threads
        self._is_taken = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_taken)
            self._working.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(threading.get_ident())
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait until every other group is done, or is waiting here too."""
        with self._changed:
            own = self._working & {threading.get_ident()}
            self._working -= own
            self._changed.wait_for(lambda: not (self._working or self._is_taken))
            self._is_taken = True
        try:
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._working |= own
                self._changed.notify_all()


_FLOOR = _Floor()
alone = _FLOOR.alone  # a CUDA capture changes settings that every thread shares


class GroupExecutor:
    """Its members share no tensor and no generator, so their timing cannot change a result."""

    def __init__(self, size: int, torch_threads: int) -> None:
        self._pool = ThreadPoolExecutor(size, "group", torch.set_num_threads, (torch_threads,))
        self._streams: dict[tuple[int, torch.device], torch.cuda.Stream] = {}

    def map(self, task: Callable[[Member], _Result], members: Sequence[Member]) -> list[_Result]:
        """Return when every member is done, on its device too."""
        jobs = [
            self._pool.submit(self._do, task, index, each) for index, each in enumerate(members)
        ]
        wait(jobs)
        return [job.result() for job in jobs]

    def close(self) -> None:
        self._pool.shutdown()

    def _do(self, task: Callable[[Member], _Result], index: int, member: Member) -> _Result:
        device = member.device
        with _FLOOR.shared():
            return self._do_on_gpu(task, index, member) if device.type == "cuda" else task(member)

    def _do_on_gpu(self, task: Callable[[Member], _Result], index: int, member: Member) -> _Result:
        device = member.device
        torch.cuda.set_device(device)  # each thread has its own, and starts on GPU 0
        if (index, device) not in self._streams:
            self._streams[index, device] = torch.cuda.Stream(device)
        stream = self._streams[index, device]
        stream.wait_stream(torch.cuda.default_stream(device))
        with torch.cuda.stream(stream):
            result = task(member)
        stream.synchronize()
        return result


class Collector:
    """Nothing is in flight when ``collect`` returns, so no action comes from an old policy.

    Groups that are given the same player lie side by side in its storage.
    """

    def __init__(
        self, envs: EnvBatch, players: Mapping[str, Player], executor: GroupExecutor | None = None
    ) -> None:
        self.envs, self.players, self._executor = envs, players, executor
        self._distinct = list(dict.fromkeys(players.values()))
        self._lanes: list[_Columns] = [{each: [] for each in self._distinct} for _ in envs.lanes]
        taken = dict.fromkeys(self._distinct, 0)
        for name, player in players.items():
            for columns_of, lane in zip(self._lanes, envs.lanes, strict=True):
                columns = slice(lane[name].start + taken[player], lane[name].stop + taken[player])
                columns_of[player].append((name, columns))
            taken[player] += envs.groups[name].slots

    def reset(self) -> None:
        """Start every slot from its seed."""
        for player in self._distinct:
            player.clear()
        for columns_of, packets in zip(self._lanes, self.envs.reset(), strict=True):
            self.map_groups(partial(_serve, columns_of, packets, 0, None), self._distinct)

    def recount(self) -> None:
        """Call after loading the players' state."""
        for columns_of in self._lanes:
            for player, groups in columns_of.items():
                for _, columns in groups:
                    player.recount(columns)

    def collect(self, steps: int) -> RolloutStats:
        envs, players, executor = self.envs, self._distinct, self._executor
        for player in players:
            player.begin()
        for step in range(steps + 1):
            for lane, columns_of in enumerate(self._lanes):
                packets = envs.recv(lane) if step > 0 else None
                actions: dict[str, Any] | None = {} if step < steps else None
                if executor:
                    executor.map(partial(_serve, columns_of, packets, step, actions), players)
                else:
                    for player in players:
                        _serve(columns_of, packets, step, actions, player)
                if actions:
                    envs.send(lane, actions)
        stats = RolloutStats(rounds=envs.finished_rounds())
        for player in players:
            stats.add(player.pop_stats())
        return stats

    def map_groups(
        self, task: Callable[[Member], _Result], members: Sequence[Member]
    ) -> list[_Result]:
        """Run a task for each member: at the same time, where there is an executor."""
        return (
            self._executor.map(task, members)
            if self._executor
            else [task(each) for each in members]
        )

    def close(self) -> None:
        for player in self._distinct:  # first, since they may have pinned the packets
            player.close()
        self.envs.close()


def _serve(
    columns_of: _Columns,
    packets: Mapping[str, Any] | None,
    step: int,
    actions: dict[str, Any] | None,
    player: Player,
) -> None:
    for name, columns in columns_of[player]:
        if packets is not None:
            player.record(packets[name], step, columns)
        if actions is not None:
            actions[name] = player.act(step, columns)
