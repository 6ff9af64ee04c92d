"""The process that does one job of a suite. Its spec is the first line of its input.

When its input closes, it stops as after SIGTERM. So it never outlives the suite, however that ends.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import CELL, EVALUATION
from a2c_ppo_acktr.config.schema import Config, with_given
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import DivergenceError, RunError, UsageError, eprint
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.experiments.jobs import (
    DIVERGED,
    DONE,
    ERROR_MARK,
    GRACE_SECONDS,
    POLL_SECONDS,
    REFUSED,
    SURVEY,
)
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder

_STDIN = 0


def perform(task: str, arguments: dict[str, Any]) -> None:
    (_check if task == "check" else _run)(**arguments)


def _config(given: list[str], **settings: Any) -> Config:
    return with_given(Config(**settings), given)


def _check(configs: dict[str, list[dict[str, Any]]], marker: str, gpus: int | None) -> None:
    """Open each environment, and refuse a name if none of its configurations fits.

    ``gpus`` is the cluster's number, or None to count this machine's. If there are any, it
    writes that number beside ``marker``, with the environments that show screens.
    """
    from a2c_ppo_acktr.training.devices import usable_gpus

    if not Path(marker).exists():
        raise UsageError(
            f"This node does not see {Path(marker).parent}. Choose an --out that all nodes share."
        )
    for name, alternatives in configs.items():
        refusals = list(takewhile(bool, (_refusal(name, _config(**each)) for each in alternatives)))
        if len(refusals) == len(alternatives):
            raise UsageError(refusals[0])
    if gpus := usable_gpus() if gpus is None else gpus:
        tasks = {each["env_name"]: each for listed in configs.values() for each in listed}
        screens = [name for name, each in tasks.items() if _has_screens(_config(**each))]
        write_json(Path(marker).with_name(SURVEY), {"gpus": gpus, "screens": screens})


def _has_screens(config: Config) -> bool:
    from a2c_ppo_acktr.envs.backends import make_envs

    with suppress(Exception):  # then its runs will fail by themselves
        groups = () if config.on_device else make_envs(env_view(config, 1)).groups.values()
        return any(spec.has_screens for spec in groups)
    return False


def _refusal(name: str, config: Config) -> str | None:
    from a2c_ppo_acktr.training.build import check

    try:
        found = check(config).env_name
    except UsageError as error:
        return f"{name}: {error}"
    except Exception:  # that run will fail by itself, and the others go on
        return None
    if found != config.env_name:
        return f"{config.env_name} would run as {found}. Write that in the suite."
    return None


def _run(settings: dict[str, Any], until: int | None, episodes: int | None) -> None:
    """Train to the end, or pause at ``until`` steps; then evaluate."""
    from a2c_ppo_acktr.training.run import train, train_until

    config, folder = _config(**settings), RunFolder(settings["log_dir"])
    if not (folder.path / CELL).exists():
        raise RunError(
            f"This node does not see {folder.path}. Choose an --out that all nodes share."
        )
    _wait_until_free(folder)
    summary = read_json(folder.summary, missing_ok=True)
    if summary.get("status") != "finished":
        if until is None:
            train(config)
        elif summary.get("status") != "interrupted" or summary["env_steps"] < until:
            train_until(config, until)
    if episodes:
        folder.make_way(EVALUATION)
        write_json(folder.path / EVALUATION, _evaluation(config, folder, episodes))


def _wait_until_free(folder: RunFolder) -> None:
    """Wait for the job of a suite that was just killed, which may still be writing a checkpoint."""
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        with suppress(UsageError), folder.locked():
            return
        time.sleep(POLL_SECONDS)


def _evaluation(config: Config, folder: RunFolder, episodes: int) -> dict[str, Any]:
    """Return what ``a2c-ppo eval --json`` would print, and the hash of the weights that played."""
    from a2c_ppo_acktr.training.evaluation import saved_evaluator

    how: dict[str, Any] = {
        "eval_episodes": episodes,
        "eval_deterministic": config.eval_deterministic,
    }
    how |= {"eval_max_steps": config.eval_max_steps, "num_workers": 0}
    how |= {"env_name": config.env_name, "wrapper": config.wrapper, "trust": config.trust}
    with saved_evaluator(folder.path, False, how) as evaluator:
        results = evaluator.results(evaluator.run())
    weights = read_json(folder.summary)["weights_sha256"]
    return results | {"max_steps": config.eval_max_steps, "weights_sha256": weights}


def _stop_when_input_closes() -> None:
    while os.read(_STDIN, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def exit_status(error: UsageError | RunError) -> int:
    if isinstance(error, UsageError):
        return REFUSED
    return DIVERGED if isinstance(error, DivergenceError) else 1


def _main() -> int:
    faulthandler.enable(all_threads=False)
    logging.basicConfig(format="note: %(message)s")
    spec = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        perform(spec["task"], spec["arguments"])
    except (UsageError, RunError) as error:
        eprint(f"{ERROR_MARK}{error}")
        return exit_status(error)
    except Exception as error:
        eprint(traceback.format_exc())
        eprint(f"{ERROR_MARK}{type(error).__name__}: {error}")
        return 1
    return DONE


if __name__ == "__main__":
    sys.exit(_main())
