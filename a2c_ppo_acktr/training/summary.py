"""How a run ended."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from a2c_ppo_acktr.analysis.curve import draw_learning_curve
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.secrets import without_secrets
from a2c_ppo_acktr.runs.files import write_json, writing
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.history import History
from a2c_ppo_acktr.runs.policies import weights_sha256
from a2c_ppo_acktr.training.trainer import Trainer

Status = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The run folder, and what its ``summary.json`` holds."""

    run_dir: Path
    status: Status
    env_steps: int
    steps_per_second: float
    mean_return: float | None
    weights_sha256: str | None
    engine: str
    device: str
    error: str | None = None
    warmup_env_steps: int | None = None
    has_saved: bool = True  # false if it failed before it could save any policy
    is_portable: bool = False  # it learned in our machine code alone, which rounds alike anywhere


def conclude(
    trainer: Trainer, folder: RunFolder, history: History, status: Status, error: str | None = None
) -> Summary:
    """Write ``summary.json`` and the learning curve, and return the summary."""
    config = trainer.config
    facts: dict[str, Any] = {
        "status": status,
        "env_steps": trainer.env_steps,
        "steps_per_second": history.steps_per_second,
        "mean_return": history.mean_return,
        "weights_sha256": None if status == "failed" else weights_sha256(trainer.policies),
        "engine": config.engine,
        "device": config.device,
        "error": error and without_secrets(error),
        "warmup_env_steps": trainer.warmup_env_steps,
        "is_portable": all(each.engine.is_portable for each in trainer.learners.values()),
        "has_saved": any(folder.checkpoints.glob("*.pt")),
    }
    folder.make_way(folder.summary.name, folder.curve.name)
    if status != "failed":
        with writing(folder.curve):
            title = f"{config.algo_name} on {config.env_name}"
            draw_learning_curve(folder.monitor, folder.curve, title)
    write_json(folder.summary, facts)
    return Summary(run_dir=folder.path, **facts)


def read_summary(folder: RunFolder) -> Summary | None:
    """Return the run's summary, or None if it has none that can be read."""
    with suppress(UsageError, TypeError):  # a lost or mangled one is simply written again
        return Summary(run_dir=folder.path, **read_json(folder.summary))
    return None
