"""``a2c-ppo check-env``."""

import statistics
from argparse import Namespace
from typing import TYPE_CHECKING

from a2c_ppo_acktr.cli.flags import Parser, add_settings, count, given_settings
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import UsageError

if TYPE_CHECKING:
    from a2c_ppo_acktr.training.env_checker import Findings


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--steps",
        type=count,
        default=2000,
        metavar="N",
        help="steps to take (default: %(default)s)",
    )
    environment = ("env_name", "env_kwargs", "env_backend", "wrapper", "critic_keys")
    batch = ("num_processes", "device")  # for the backends that step one batch of tensors
    add_settings(parser, (*environment, "action_masks", *batch, "seed", "env_timeout"))


def run(arguments: Namespace) -> int:
    """The status is 1 if training would fail; warnings alone leave it 0."""
    config = Config(**given_settings(arguments))
    findings = _check(config, arguments.steps)
    print(findings.name)
    if spec := findings.spec:
        seen_as = ", ".join(f"{part.name} {part.shape}" for part in spec.parts)
        print(f"  observations  {spec.observation_space}, seen as {seen_as}")
        print(f"  actions       {spec.action_space}{', masked' * spec.actions.masked}")
    if findings.step_seconds:
        speed = findings.steps_per_second
        rows = config.num_processes if config.on_device else 1
        how = f"in a batch of {rows:,}" if config.on_device else "on one core"
        print(f"  speed         {speed:,.0f} steps/s {how} ({1e6 * rows / speed:,.0f} us a step)")
    if scores := findings.scores:
        print(f"  random play   {len(scores)} episodes, mean return {statistics.fmean(scores):.4g}")
    for label, messages in (("warning", findings.warnings), ("error", findings.errors)):
        for message in messages:
            print(f"{label}: {message}")
    if not findings.errors and not findings.warnings:
        print("No problems found.")
    return 1 if findings.errors else 0


def _check(config: Config, steps: int) -> "Findings":
    if config.on_device:
        from a2c_ppo_acktr.training.batched_checker import check_batched
        from a2c_ppo_acktr.training.plan import pick_device

        return check_batched(config, str(pick_device(config)), steps)
    if config.env_backend != "gymnasium":
        raise UsageError(
            f"check-env cannot step --env-backend {config.env_backend}. Leave that out to check a "
            "Gymnasium environment, or try a short training run."
        )
    from a2c_ppo_acktr.envs.single.factory import make_factory
    from a2c_ppo_acktr.training.env_checker import check_env

    return check_env(make_factory(env_view(config)), steps, config.seed, config.env_timeout)
