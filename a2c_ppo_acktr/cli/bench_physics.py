"""``a2c-ppo bench physics``."""

import json
from argparse import Namespace

from a2c_ppo_acktr.cli.bench import spread, this_machine
from a2c_ppo_acktr.cli.flags import Parser, count

_SETTINGS = ("env_backend", "num_steps", "num_workers", "device", "engine")


def add_arguments(parser: Parser) -> None:
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--env-backend", choices=["mujoco-batch", "motrix"], default="mujoco-batch", help=default)
    add(
        "--num-envs",
        nargs="+",
        type=count,
        default=[16, 256],
        metavar="N",
        help="(default: 16 256)",
    )
    add("--num-steps", type=count, default=128, metavar="N", help=f"in a round {default}")
    add("--repeats", type=count, default=7, metavar="N", help=f"rounds {default}")
    add("--num-workers", type=int, metavar="N", help="threads on both sides (default: automatic)")
    add("--device", default="cpu", help=f"of the policy and the task {default}")
    add("--engine", choices=["auto", "torch", "compiled"], default="auto", help=default)
    add("--json", action="store_true", help="print a list with one object per batch size")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.bench.physics import measure

    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    results = [measure(arguments.repeats, num_processes=n, **settings) for n in arguments.num_envs]
    if arguments.json:
        print(json.dumps([result._asdict() for result in results]))
        return 0
    print(
        f"{this_machine()}. HalfCheetah on {arguments.env_backend}, the "
        f"{results[0].engine} engine on {results[0].device}. Steps per second: median (range).\n"
    )
    print("| Environments | Threads | Collection | Bare physics | Ratio | Transfers a step |")
    print("|---|---|---|---|---|---|")
    for each in results:
        print(
            f"| {each.num_envs:,} | {each.threads} | {spread(each.collection_rates)} | "
            f"{spread(each.bare_rates)} | {each.ratio:.0%} | {each.transfers_per_step:.2f} |"
        )
    return 0
