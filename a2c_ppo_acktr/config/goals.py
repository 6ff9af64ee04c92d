"""What ``--best-by`` and ``--stop-at`` ask of a metric."""

import math
import re
from contextlib import suppress
from typing import NamedTuple

from a2c_ppo_acktr.config.sections import OutputSettings
from a2c_ppo_acktr.core.errors import UsageError

EVAL_PREFIX = "eval/"  # of the mean of an info over an evaluation's episodes


class Goal(NamedTuple):
    metric: str
    sign: int = 1  # -1 where less is better
    threshold: float = -math.inf
    is_strict: bool = False

    @property
    def is_evaluated(self) -> bool:
        return self.metric == "eval_return" or self.metric.startswith(EVAL_PREFIX)

    def is_met(self, value: float) -> bool:
        margin = self.sign * (value - self.threshold)
        return margin > 0 if self.is_strict else margin >= 0


def goals(config: OutputSettings) -> dict[str, Goal]:
    """Return the goals of ``best_by`` and ``stop_at``, by those names, where they were given."""
    found = {}
    if config.best_by:
        metric = config.best_by.removesuffix(":min").removesuffix(":max")
        found["best_by"] = Goal(metric, -1 if config.best_by.endswith(":min") else 1)
    if config.stop_at:
        found["stop_at"] = _condition(config.stop_at)
    return found


def _condition(text: str) -> Goal:
    if match := re.fullmatch(r"\s*(\S.*?)\s*([<>])(=?)([^<>=]+)", text):
        with suppress(ValueError):
            if math.isfinite(threshold := float(match[4])):
                return Goal(match[1], 1 if match[2] == ">" else -1, threshold, not match[3])
    raise UsageError(
        f"--stop-at must look like 'mean_return>=475', with >=, >, <= or <, not {text!r}. "
        "In a shell, quote it."
    )
