"""What the bridge asks of a simulator, and the errors that they share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from a2c_ppo_acktr.core.errors import EnvError

if TYPE_CHECKING:
    from a2c_ppo_acktr.envs.physics.model import Model

HUGE = 1e10  # where MuJoCo gives a value up for lost


class BridgeError(EnvError):
    """A call was refused, and the simulator is as it was."""


class Diverged(EnvError):
    """The simulation of ``rows`` blew up. Nothing steps until they have been reset."""

    def __init__(self, rows: Iterable[int]) -> None:
        self.rows = sorted(map(int, rows))
        super().__init__(
            f"The simulation diverged in {name_rows(self.rows)}: a position, velocity or "
            f"acceleration became NaN or passed {HUGE:g}. Try a smaller timestep, more damping "
            "or weaker actuators in the MJCF file."
        )


def name_rows(rows: Iterable[int]) -> str:
    numbers = [str(row) for row in rows]
    more = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
    return f"environment{'s' * (len(numbers) > 1)} {', '.join(numbers[:5])}{more}"


class Simulator(Protocol):
    """Steps a batch of MJCF models on host arrays, which the bridge has already checked."""

    name: ClassVar[str]
    supports: ClassVar[frozenset[str]]  # state fields, "mass" and "friction"
    threads: int

    def __init__(self, model: "Model", count: int, threads: int | None) -> None:
        """Build ``count`` copies. If ``threads`` is None, the simulator chooses how many."""

    def step(self, controls: np.ndarray, out: np.ndarray) -> list[int]:
        """Fill the simulated columns of ``out``. Return the rows known to have diverged."""

    def reset(self, rows: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
        """Restart the ascending ``rows``. Each has a row of ``starts`` and one of ``out``."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return all the state that later steps depend on."""

    def restore(self, arrays: dict[str, np.ndarray]) -> None: ...
