"""``a2c-ppo eval``."""

import json
from argparse import Namespace
from typing import Any

from a2c_ppo_acktr.cli.flags import Parser, add_settings, count, given_settings
from a2c_ppo_acktr.config.schema import Config


def add_arguments(parser: Parser) -> None:
    add_playing_arguments(parser)
    add_side_arguments(parser)


def add_playing_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a checkpoint or a policy file")
    parser.add_argument(
        "--episodes",
        type=count,
        metavar="N",
        default=Config.eval_episodes,
        help="episodes to play (default: %(default)s)",
    )
    add_sampling_arguments(parser)
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    overridable = ("env_name", "env_kwargs", "env_backend", "wrapper", "seed", "device", "trust")
    more = ("num_workers", "env_timeout", "eval_max_steps", "eval_env_kwargs", "log_info", "quiet")
    add_settings(parser, (*overridable, *more), defaults=False)


def add_sampling_arguments(parser: Parser) -> None:
    either = parser.add_mutually_exclusive_group()
    for flags, sample, text in (
        (["--sample", "--non-det"], True, "sample actions"),
        (["--deterministic"], False, "take the likeliest (default: as in the run's evaluations)"),
    ):
        either.add_argument(*flags, dest="sample", action="store_const", const=sample, help=text)


def add_side_arguments(parser: Parser) -> None:
    parser.add_argument("--group", help="among many agents, RUN's side (default: its first group)")
    parser.add_argument("--against", metavar="RUN2|random|still", help="plays the other groups")
    add_settings(parser, ("group_policy", "group_epsilon"), defaults=False)


def matchup(arguments: Namespace, given: dict[str, Any]) -> Any:
    """Take the choice of sides out of the ``given`` settings."""
    from a2c_ppo_acktr.training.evaluation import Matchup

    own = Config(env_backend="magent", group_epsilon=given.get("group_epsilon"))  # checks it
    policies = tuple(given.pop("group_policy", ()))
    return Matchup(arguments.group, arguments.against, policies, own.group_epsilon)


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.training.evaluation import saved_evaluator

    given = settings(arguments)
    sides = matchup(arguments, given)
    with saved_evaluator(arguments.run, arguments.best, given, sides) as evaluator:
        print_results(evaluator.results(evaluator.run()), arguments.json)
    return 0


def settings(arguments: Namespace) -> dict[str, Any]:
    own = {} if arguments.sample is None else {"eval_deterministic": not arguments.sample}
    return given_settings(arguments) | {"eval_episodes": arguments.episodes} | own


def print_results(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
        return
    returns = results["returns"]
    print(
        f"Mean return of {len(returns)} episodes: {results['mean_return']:.2f} (standard "
        f"deviation {results['std_return']:.2f}, from {min(returns):.2f} to {max(returns):.2f})"
    )
    if cut := sum(results["cut"]):
        print(f"  {cut} of them were cut at --eval-max-steps")
    for name in (name for name in results if name.startswith("info/")):
        print(f"  {name}: {results[name]:.4g}")
    for name, row in results.get("groups", {}).items():
        wins = "" if row["win_rate"] is None else f", won {row['win_rate']:.0%} of the rounds"
        print(
            f"  {name}: return {row['mean_return']:.2f} an agent, {row['survivors']:.1f} "
            f"survivors{wins}"
        )
