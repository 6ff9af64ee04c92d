"""Fills the storages: for each step and lane in a fixed order, receive, record, act and send."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from a2c_ppo_acktr.core.types import Harvest
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.rollout.player import Participant

_Result = TypeVar("_Result")
_Seats = dict[Participant, list[tuple[str, slice]]]  # each player's groups, and their columns


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


Member = TypeVar("Member", bound=_OnDevice)


class Crew:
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
        if device.type != "cuda":
            return task(member)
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
        self, envs: EnvBatch, players: Mapping[str, Participant], crew: Crew | None = None
    ) -> None:
        self.envs, self.players, self._crew = envs, players, crew
        self._distinct = list(dict.fromkeys(players.values()))
        self._lanes: list[_Seats] = [{each: [] for each in self._distinct} for _ in envs.lanes]
        taken = dict.fromkeys(self._distinct, 0)
        for name, player in players.items():
            for seats, lane in zip(self._lanes, envs.lanes, strict=True):
                columns = slice(lane[name].start + taken[player], lane[name].stop + taken[player])
                seats[player].append((name, columns))
            taken[player] += envs.groups[name].slots

    def reset(self) -> None:
        """Start every slot from its seed."""
        for player in self._distinct:
            player.clear()
        for seats, packets in zip(self._lanes, self.envs.reset(), strict=True):
            self.together(partial(_serve, seats, packets, 0, None), self._distinct)

    def recount(self) -> None:
        """Call after loading the players' state."""
        for seats in self._lanes:
            for player, groups in seats.items():
                for _, columns in groups:
                    player.recount(columns)

    def collect(self, steps: int) -> Harvest:
        envs, players, crew = self.envs, self._distinct, self._crew
        for player in players:
            player.begin()
        for step in range(steps + 1):
            for lane, seats in enumerate(self._lanes):
                packets = envs.recv(lane) if step > 0 else None
                actions: dict[str, Any] | None = {} if step < steps else None
                if crew:
                    crew.map(partial(_serve, seats, packets, step, actions), players)
                else:
                    for player in players:
                        _serve(seats, packets, step, actions, player)
                if actions:
                    envs.send(lane, actions)
        harvest = Harvest(rounds=envs.finished_rounds())
        for player in players:
            harvest.add(player.harvest())
        return harvest

    def together(
        self, task: Callable[[Member], _Result], members: Sequence[Member]
    ) -> list[_Result]:
        """Run a task for each member: at the same time, where there is a crew."""
        return self._crew.map(task, members) if self._crew else [task(each) for each in members]

    def close(self) -> None:
        for player in self._distinct:  # first, since they may have pinned the packets
            player.close()
        self.envs.close()


def _serve(
    seats: _Seats,
    packets: Mapping[str, Any] | None,
    step: int,
    actions: dict[str, Any] | None,
    player: Participant,
) -> None:
    for name, columns in seats[player]:
        if packets is not None:
            player.record(packets[name], step, columns)
        if actions is not None:
            actions[name] = player.act(step, columns)
