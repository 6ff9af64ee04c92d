"""Environments that keep their state in the ways that make a resume hard. For the kill drill.

All are one game: walk along a corridor to a goal that moves.
"""

import os
import random
import socket
import subprocess
import tempfile
from collections import Counter, defaultdict, deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
CELLS, MOST_STEPS = 7, 23  # episodes do not end where rollouts do


class Corridor(gymnasium.Env[np.ndarray, Any]):
    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps, self.place, self.goal = 0, self.any_cell(), self.any_cell()
        return self.observe(), {}

    def step(self, action: int) -> _Step:
        self.steps += 1
        self.place = min(max(self.place + self.move(action), 0), CELLS - 1)
        arrived = self.place == self.goal
        info = {"is_success": arrived}
        return self.observe(), arrived + self.bonus(), arrived, self.steps == MOST_STEPS, info

    def observe(self) -> np.ndarray:
        return np.array([self.place, self.goal], np.float32) / CELLS

    def any_cell(self) -> int:
        return int(self.np_random.integers(CELLS))

    def move(self, action: int) -> int:
        return 1 if action else -1

    def bonus(self) -> float:
        return 0.0


class Connected(Corridor):
    """Its moves pass through a child process. It fails if given another process's handles."""

    def __init__(self) -> None:
        self.socket, far = socket.socketpair()
        with far:
            self.server = subprocess.Popen(["cat"], stdin=far.fileno(), stdout=far.fileno())
        self.journal = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the simulator
        self.server_id = self.server.pid
        opened = self.handles()
        self.is_intact = lambda: self.handles() == opened

    def handles(self) -> tuple[int, ...]:
        return self.socket.fileno(), self.journal.fileno(), self.server.pid, self.server_id

    def move(self, action: int) -> int:
        if not self.is_intact():
            raise RuntimeError("The handles are not those that this process opened.")
        self.socket.sendall(bytes([action]))
        return super().move(self.socket.recv(1)[0])

    def close(self) -> None:
        self.socket.close()
        self.journal.close()
        self.server.wait()


class Curious(Corridor):
    """Pays for novelty, by containers that outlast episodes."""

    def __init__(self) -> None:
        self.visits: Counter[tuple[int, int]] = Counter()
        self.steps_at: defaultdict[int, list[int]] = defaultdict(list)
        self.trail: deque[int] = deque(maxlen=5)
        self.goals: set[int] = set()

    def bonus(self) -> float:
        self.visits[self.place, self.goal] += 1
        self.steps_at[self.place].append(self.steps)
        self.trail.append(self.place)
        self.goals.add(self.goal)
        novelty = self.visits[self.place, self.goal] ** -0.5 + 1 / sum(self.steps_at[self.place])
        return 0.1 * novelty + 0.01 * len(set(self.trail)) - 0.001 * len(self.goals)


class Slippery(Corridor):
    """Draws on the global generators of numpy and of Python."""

    def any_cell(self) -> int:
        return random.randrange(CELLS)

    def move(self, action: int) -> int:
        return super().move(action) * (np.random.random() > 0.2)

    def bonus(self) -> float:
        return random.gauss(0, 0.01) + np.random.normal(0, 0.01)


class Reconfigured(Corridor):
    """Has a constant that is edited for each life. It fails if a resume undoes the edit."""

    def __init__(self) -> None:
        self.options = {"edition": os.environ["DRILL_EDITION"]}
        self.games = 0

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.games += 1
        return super().reset(**options)

    def bonus(self) -> float:
        if self.options["edition"] != os.environ["DRILL_EDITION"]:
            raise RuntimeError("The constant is that of an earlier process.")
        return 0.1 / self.games
