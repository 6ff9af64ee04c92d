"""``a2c-ppo reproduce``."""

import dataclasses
import json
from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, add_settings, given_settings


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder; it is only read")
    parser.add_argument("--out", metavar="DIR", help="keep the new run in this folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_settings(parser, ("device", "num_workers", "gail_experts", "trust"), defaults=False)


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.experiments.reproduce import reproduce

    result = reproduce(arguments.run, arguments.out, given_settings(arguments))
    if result is None:  # another rank speaks
        return 0
    if arguments.json:
        print(json.dumps({"match": result.match} | dataclasses.asdict(result)))
    else:
        verdict = "match" if result.match else "differ"
        print(f"The weights {verdict} after {result.env_steps:,} steps.")
        print(f"Then: {result.original_sha256}\nNow:  {result.reproduced_sha256}")
        for name, (then, now) in result.differences.items():
            print(f"Differs: {name}, then {then or 'none'}, now {now or 'none'}")
        if not result.differences:
            print("The versions and the hardware are the same.")
        for reason in result.obstacles:
            print(f"A match cannot be expected: {reason}")
    return 0 if result.match else 1
