"""A run's totals: its recent episodes, and where its time went."""

import math
import time
from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.types import State, UpdateResult


class EpisodesSoFar(NamedTuple):
    """What a checkpoint knows of the episodes before it."""

    total: int
    recent: list[tuple[float, int]]  # returns and lengths
    seconds: float


NO_EPISODES = EpisodesSoFar(0, [], 0.0)


class History:
    def __init__(self) -> None:
        self._scores: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._lengths: deque[int] = deque(maxlen=RECENT_EPISODES)
        # The latest values of each further column: those of groups, and of infos.
        self._recent: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=RECENT_EPISODES))
        self._statistics: dict[str, float] | None = None  # kept until an episode ends
        self.at_checkpoint = NO_EPISODES
        self._totals = {"episodes": 0, "collect_seconds": 0.0, "update_seconds": 0.0}
        self._origin = time.perf_counter()
        # The speed counts from the end of this process's first update, which pays for warming up.
        self._speed_from: tuple[int, float] = (0, 0.0)
        self._updates = 0
        self._latest: tuple[int, float] = (0, 0.0)

    @property
    def wall_seconds(self) -> float:
        return time.perf_counter() - self._origin

    @property
    def mean_return(self) -> float | None:
        return math.fsum(self._scores) / len(self._scores) if self._scores else None

    @property
    def warmed_up(self) -> bool:
        return self._updates > 1

    @property
    def steps_per_second(self) -> float:
        steps, seconds = (
            now - then for now, then in zip(self._latest, self._speed_from, strict=True)
        )
        return steps / seconds if seconds > 0 else 0.0

    def add(self, report: UpdateResult) -> None:
        self._updates += 1
        if self._updates == 2:
            self._speed_from = self._latest
        self._latest = (report.env_steps, self.wall_seconds)
        for episode in report.episodes[-RECENT_EPISODES:]:
            self._scores.append(episode.score)
            self._lengths.append(episode.length)
        for episode in report.episodes:
            if episode.infos:
                for key, value in episode.infos.items():
                    self._recent[f"info/{key}"].append(value)
        if report.episodes or report.rounds:
            self._statistics = None
        for played in report.rounds:
            for group, score in played.returns.items():
                self._recent[f"{group}/mean_return"].append(score)
                self._recent[f"{group}/survivors"].append(played.survivors[group])
                self._recent[f"{group}/win_rate"].append(float(played.winner == group))
        self._totals["episodes"] += len(report.episodes)
        for phase in ("collect_seconds", "update_seconds"):
            self._totals[phase] += report.metrics[phase]

    def stop_clock(self) -> None:
        """Count the logging and saving that followed the last update."""
        self._latest = (self._latest[0], self.wall_seconds)

    def row(self) -> dict[str, float]:
        if self._statistics is None:
            self._statistics = self._summarise()
        clock = {"wall_seconds": self.wall_seconds, "steps_per_second": self.steps_per_second}
        return {**clock, **self._statistics, **self._totals}

    def _summarise(self) -> dict[str, float]:
        row: dict[str, float] = {}
        if (mean := self.mean_return) is not None:
            ordered, middle = sorted(self._scores), len(self._scores) // 2
            row = {
                "mean_return": mean,
                "median_return": (ordered[middle] + ordered[~middle]) / 2,
                "min_return": ordered[0],
                "max_return": ordered[-1],
                "mean_length": sum(self._lengths) / len(self._lengths),
            }
        means = {name: sum(recent) / len(recent) for name, recent in self._recent.items()}
        win_rates = [name for name in means if name.endswith("/win_rate") and "info/" not in name]
        if not any(means[name] for name in win_rates):  # nobody wins a cooperative game
            means = {name: mean for name, mean in means.items() if name not in win_rates}
        return row | means

    def state_dict(self) -> State:
        return {
            "scores": list(self._scores),
            "lengths": list(self._lengths),
            "groups": {name: list(recent) for name, recent in self._recent.items()},
            "totals": dict(self._totals),
            "env_steps": self._latest[0],
            "wall_seconds": self.wall_seconds,
        }

    def load_state_dict(self, state: State) -> None:
        self._scores.extend(state["scores"])
        self._lengths.extend(state["lengths"])
        for name, recent in state["groups"].items():
            self._recent[name].extend(recent)
        self._totals = dict(state["totals"])
        self._statistics = None
        episodes = list(zip(self._scores, self._lengths, strict=True))
        self.at_checkpoint = EpisodesSoFar(
            state["totals"]["episodes"], episodes, state["wall_seconds"]
        )
        self._origin = time.perf_counter() - state["wall_seconds"]
        self._speed_from = self._latest = (state["env_steps"], state["wall_seconds"])
