"""``a2c-ppo check-env``."""

import statistics
from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, add_settings, count, given_settings
from a2c_ppo_acktr.config.schema import Config


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--steps",
        type=count,
        default=2000,
        metavar="N",
        help="steps to take (default: %(default)s)",
    )
    environment = ("env_name", "env_kwargs", "env_backend", "env_index_kwarg", "wrapper")
    batch = ("num_processes", "device")  # for the backends that step one batch
    keys = ("critic_keys", "image_keys", "vector_keys", "max_items")
    add_settings(parser, (*environment, *keys, "action_masks", *batch, "seed", "env_timeout"))


def run(arguments: Namespace) -> int:
    """Print the findings. The status is 1 if training would fail, and 0 after mere warnings."""
    from a2c_ppo_acktr.training.env_checker import check_env

    findings = check_env(Config(**given_settings(arguments)), arguments.steps)
    print(findings.name)
    for group, spec in findings.groups.items():
        if spec.sparse_live:
            print(f"  group         {group}, {spec.slots:,} agents")
        seen_as = ", ".join(f"{part.name} {part.shape}" for part in spec.parts)
        print(f"  observations  {spec.observation_space}, seen as {seen_as}")
        print(f"  actions       {spec.action_space}{', masked' * spec.actions.masked}")
    if findings.step_seconds:
        speed, rows = findings.steps_per_second, findings.copies
        how = f"in a batch of {rows:,}" if rows > 1 else "on one core"
        print(f"  speed         {speed:,.0f} steps/s {how} ({1e6 * rows / speed:,.0f} us a step)")
    if scores := findings.scores:
        print(f"  random play   {len(scores)} episodes, mean return {statistics.fmean(scores):.4g}")
    for label, messages in (("warning", findings.warnings), ("error", findings.errors)):
        for message in messages:
            print(f"{label}: {message}")
    if not findings.errors and not findings.warnings:
        print("No problems found.")
    return 1 if findings.errors else 0
