"""Kills training with SIGKILL at random moments, and checks that it still ends the same.

python scripts/kill_and_resume.py [--kills N] [--kill-seed N] [--only NAME...] [TRAINING FLAGS]

With training flags, all the kills go to one run: PPO on Hopper, changed by those flags.
"""

import argparse
import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from a2c_ppo_acktr.cli.main import main

SMALL = (
    "--env-name Hopper-v5 --algo ppo --use-gae --use-linear-lr-decay --ppo-epoch 2 --device cpu "
    "--num-processes 5 --num-steps 16 --num-mini-batch 2 --num-env-steps 2400 --warmup-steps 16 "
    "--save-interval 2 --log-interval 1 --save-dir= --resume"
)


def train(flags: list[str], folder: Path, workers: int) -> None:
    os.environ["DRILL_EDITION"] = str(os.getpid())
    place = ["--log-dir", str(folder), "--num-workers", str(workers)]
    if status := main(["train", *SMALL.split(), *flags, *place]):
        sys.exit(status)


def command(flags: str) -> Callable[[Path, int], None]:
    return partial(train, flags.split())


SCENARIOS = {
    "compiled": command("--engine compiled"),
    "torch": command("--engine torch --eval-interval 7 --eval-episodes 2"),
    "handles": command("--env-name stateful_envs:Connected"),
    "containers": command("--env-name stateful_envs:Curious"),
    "global-random": command("--env-name stateful_envs:Slippery"),
    "edited-constant": command("--env-name stateful_envs:Reconfigured"),
    "plug-in-state": command("--env-name CartPole-v1 --reward-transform stateful_plugins:Hoarder"),
    "policy-state": command(
        "--env-name CartPole-v1 --network stateful_plugins:Tempered "
        "--callback stateful_plugins:Anneal"
    ),
    "curriculum": command(
        "--env-name examples.curriculum:Reach --callback examples.curriculum:Curriculum "
        '--callback-kwargs {"threshold":0.05}'  # so that the levels change in so short a run
    ),
    "surrogate": command("--algo examples.surrogate:Rollback --engine torch"),
    "rnd": command("--env-name MountainCar-v0 --reward-transform examples.rnd:RND"),
    "ppg": command('--algo examples.ppg:Phasic --algo-kwargs {"interval":3} --engine torch'),
}


def warm_up(folder: Path) -> None:
    """Run each engine once on installed code. Each life imports the user's modules anew."""
    import pandas  # noqa: F401

    for engine in ("torch", "compiled"):
        with redirect_stdout(io.StringIO()):
            train(["--engine", engine, "--num-env-steps", "160", "--quiet"], folder / engine, 0)


if __name__ == "__main__":
    from kill_drill import kill_and_resume  # workers import this file, but not torch

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--kill-seed", type=int, default=0, help="seeds the moments of the kills")
    parser.add_argument("--only", nargs="+", choices=list(SCENARIOS), help="these runs alone")
    arguments, flags = parser.parse_known_args()
    if arguments.kills < 1 or (flags and arguments.only):
        parser.error("Give at least one kill, and either --only or training flags.")
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # for the examples
    chosen = {name: SCENARIOS[name] for name in arguments.only or SCENARIOS}
    scenarios = {"given": partial(train, flags)} if flags else chosen
    sys.exit(0 if kill_and_resume(scenarios, arguments.kills, arguments.kill_seed, warm_up) else 1)
