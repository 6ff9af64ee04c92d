"""Fills the storages: for each step and lane in a fixed order, receive, record, act and send."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from a2c_ppo_acktr.core.types import RolloutStats
from a2c_ppo_acktr.engines.jit import unchanged
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.envs.tensor.batch import TensorBatch
from a2c_ppo_acktr.rollout.executor import GroupExecutor, Member
from a2c_ppo_acktr.rollout.on_device import DevicePlayer
from a2c_ppo_acktr.rollout.player import Player

_Result = TypeVar("_Result")
_Columns = dict[Player, list[tuple[str, slice]]]  # each player's groups, and their columns


class Collector:
    """Passes the environments' packets to the players, and their actions back.

    Nothing is in flight when ``collect`` returns, so no action comes from an old policy. Groups
    that are given the same player lie side by side in its storage.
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
        """Have the players count their live slots again, after their state has been loaded."""
        for columns_of in self._lanes:
            for player, groups in columns_of.items():
                for _, columns in groups:
                    player.recount(columns)

    @unchanged()
    def collect(self, steps: int) -> RolloutStats:
        """Play ``steps`` steps in every slot. Return the count of steps and the ended episodes."""
        for player in self._distinct:
            player.begin()
        first = self._distinct[0]
        if isinstance(first, DevicePlayer) and getattr(self.envs, "is_graphable", False):
            first.play_rollout(cast(TensorBatch, self.envs), steps)
        else:
            self._play(steps)
        stats = RolloutStats(rounds=self.envs.finished_rounds())
        for player in self._distinct:
            stats.add(player.pop_stats())
        return stats

    def _play(self, steps: int) -> None:
        envs, players, executor = self.envs, self._distinct, self._executor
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
    """Give a player its packets of one lane, and put its answers in ``actions``."""
    for name, columns in columns_of[player]:
        if packets is not None:
            player.record(packets[name], step, columns)
        if actions is not None:
            actions[name] = player.act(step, columns)
