"""The process that does one job of a suite. Its spec is the first line of its input.

When its input closes, it stops as after SIGTERM. So it never outlives the suite, however that ends.
"""

import faulthandler
import json
import logging
import os
import signal
import statistics
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import EVALUATION, TRIAL
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import RunError, UsageError, eprint
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.experiments.jobs import ERROR_MARK, GRACE_SECONDS
from a2c_ppo_acktr.runs.files import write_json

_STDIN = 0


def _check(configs: dict[str, dict[str, Any]], marker: str) -> None:
    """Open each environment, and settle each configuration against it."""
    from a2c_ppo_acktr.training.build import check

    if not Path(marker).exists():
        raise UsageError(
            f"This node does not see {Path(marker).parent}. Choose an --out that all nodes share."
        )
    for name, settings in configs.items():
        config = Config(**settings)
        try:
            found = check(config).env_name
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        except Exception:  # that run will fail by itself, and the others go on
            continue
        if found != config.env_name:
            raise UsageError(f"{config.env_name} would run as {found}. Write that in the suite.")


def _run(settings: dict[str, Any], needs_training: bool, episodes: int | None) -> None:
    from a2c_ppo_acktr.training.run import train

    config, folder = Config(**settings), Path(settings["log_dir"])
    if not (folder / TRIAL).exists():
        raise RunError(f"This node does not see {folder}. Choose an --out that all nodes share.")
    if needs_training:
        train(config)
    if episodes:
        played = _play(config, folder, episodes)
        result = {
            "mean_return": statistics.fmean(score for score, _ in played),
            "returns": [score for score, _ in played],
            "lengths": [length for _, length in played],
            "deterministic": config.eval_deterministic,
            "max_steps": config.eval_max_steps,
            "weights_sha256": read_json(folder / "summary.json")["weights_sha256"],
        }
        write_json(folder / EVALUATION, result)


def _play(config: Config, folder: Path, episodes: int) -> list[tuple[float, int]]:
    """The returns and lengths that ``a2c-ppo eval`` would give."""
    from a2c_ppo_acktr.training.evaluation import saved_evaluator

    how = {"eval_episodes": episodes, "eval_deterministic": config.eval_deterministic}
    how |= {"eval_max_steps": config.eval_max_steps, "num_workers": 0}
    with saved_evaluator(folder, False, how) as evaluator:
        return [(float(episode.score), int(episode.length)) for episode in evaluator.run()]


def _stop_when_input_closes() -> None:
    while os.read(_STDIN, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _main() -> int:
    faulthandler.enable(all_threads=False)
    logging.basicConfig(format="note: %(message)s")
    spec = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        (_check if spec["task"] == "check" else _run)(**spec["arguments"])
    except (UsageError, RunError) as error:
        eprint(f"{ERROR_MARK}{error}")
        return 2 if isinstance(error, UsageError) else 1
    except Exception as error:
        traceback.print_exc()
        eprint(f"{ERROR_MARK}{type(error).__name__}: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
