"""``a2c-ppo train``."""

from argparse import Namespace
from typing import TYPE_CHECKING

from a2c_ppo_acktr.cli.flags import Parser, add_files, add_settings, config_from, given_settings
from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.config.usage import NAMED

if TYPE_CHECKING:
    from a2c_ppo_acktr.training.summary import Summary


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [FLAGS]"
    add_files(parser)
    add_settings(parser)


def run(arguments: Namespace) -> int:
    config = config_from(arguments)
    from a2c_ppo_acktr.training.run import train

    named = NAMED.set(given_settings(arguments).keys())
    try:
        print_summary(train(config))
    finally:
        NAMED.reset(named)
    return 0


def print_summary(summary: "Summary") -> None:
    from a2c_ppo_acktr.core import distributed
    from a2c_ppo_acktr.runs.display import format_return
    from a2c_ppo_acktr.runs.folder import RunFolder

    if distributed.launched()[0]:  # rank 0 says it
        return
    mean = format_return(summary.mean_return)
    print(f"Trained for {summary.env_steps:,} steps, at {summary.steps_per_second:,.0f} steps/s.")
    if summary.warmup_env_steps:
        print(f"Before those, {summary.warmup_env_steps:,} warm-up steps started the statistics.")
    print(f"Mean return of the last {RECENT_EPISODES} episodes: {mean}")
    print(f"Weights: {summary.weights_sha256}")
    print(f"Run:     {summary.run_dir}")
    print(f"Plot:    {RunFolder(summary.run_dir).curve}")
