"""The names that a run's metrics may have."""

from collections.abc import Mapping
from typing import Any

from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.goals import EVAL_PREFIX, goals
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.runs.logs import PROGRESS_COLUMNS
from a2c_ppo_acktr.training.callbacks import no_metric

_ONLY_IN_THE_LOG = "explained_variance"


def checked_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the user's metrics as floats, or refuse a name or a value."""
    numbers = {}
    for name, value in metrics.items():
        if not (name and isinstance(name, str)) or name in PROGRESS_COLUMNS:
            raise UsageError(
                f"run.log: {name!r} is not a name, or the run logs it. Choose another."
            )
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value + 0)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"run.log: {name} must be one number, not {value!r:.60}.") from None
    return numbers


def require_known_goals(config: Config) -> None:
    """Refuse a goal on an unknown metric, where no code of the user's could add it."""
    for name, goal in goals(config).items():
        if goal.metric == _ONLY_IN_THE_LOG:
            raise UsageError(
                f"{flag(name)}: {goal.metric} is computed only for the log, so it cannot decide. "
                "Use value_loss, or log your own with run.log."
            )
    if ":" in config.algo or config.reward_transform or config.callback:
        return
    known = set(PROGRESS_COLUMNS) - {_ONLY_IN_THE_LOG}
    known |= {prefix + key for key in config.info_keys for prefix in ("info/", EVAL_PREFIX)}
    for name, goal in goals(config).items():
        if goal.metric not in known and not (config.multi_agent and "/" in goal.metric):
            more = " An info needs --log-info." if "/" in goal.metric else ""
            raise UsageError(no_metric(name, goal, known) + more)
