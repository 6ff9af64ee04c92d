"""A run's totals: its recent episodes, and where its time went."""

import math
import statistics
import time
from collections import defaultdict, deque
from functools import partial

from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.types import State, UpdateResult


class History:
    def __init__(self) -> None:
        self._scores: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._lengths: deque[int] = deque(maxlen=RECENT_EPISODES)
        self._of_groups: dict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=RECENT_EPISODES)
        )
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
        for played in report.rounds:
            for group, score in played.returns.items():
                self._of_groups[f"{group}/mean_return"].append(score)
                self._of_groups[f"{group}/survivors"].append(played.survivors[group])
                self._of_groups[f"{group}/win_rate"].append(float(played.winner == group))
        self._totals["episodes"] += len(report.episodes)
        for phase in ("collect_seconds", "update_seconds"):
            self._totals[phase] += report.metrics[phase]

    def stop_clock(self) -> None:
        """Count the logging and saving that followed the last update."""
        self._latest = (self._latest[0], self.wall_seconds)

    def row(self) -> dict[str, float]:
        row = {"wall_seconds": self.wall_seconds, "steps_per_second": self.steps_per_second}
        if (mean := self.mean_return) is not None:
            row |= {
                "mean_return": mean,
                "median_return": statistics.median(self._scores),
                "min_return": min(self._scores),
                "max_return": max(self._scores),
                "mean_length": sum(self._lengths) / len(self._lengths),
            }
        row |= {name: statistics.fmean(recent) for name, recent in self._of_groups.items()}
        return row | self._totals

    def state_dict(self) -> State:
        return {
            "scores": list(self._scores),
            "lengths": list(self._lengths),
            "groups": {name: list(recent) for name, recent in self._of_groups.items()},
            "totals": dict(self._totals),
            "env_steps": self._latest[0],
            "wall_seconds": self.wall_seconds,
        }

    def load_state_dict(self, state: State) -> None:
        self._scores.extend(state["scores"])
        self._lengths.extend(state["lengths"])
        for name, recent in state.get("groups", {}).items():
            self._of_groups[name].extend(recent)
        self._totals = dict(state["totals"])
        self._origin = time.perf_counter() - state["wall_seconds"]
        self._speed_from = self._latest = (state["env_steps"], state["wall_seconds"])
