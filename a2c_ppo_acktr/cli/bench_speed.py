"""``a2c-ppo bench speed``."""

import dataclasses
import json
import statistics
from argparse import Namespace
from importlib.util import find_spec

from a2c_ppo_acktr.bench.speed import POOL, Comparison, compare
from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.cli.bench import spread, this_machine
from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import missing_extra

_NAMES = [*WORKLOADS, POOL]


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--workloads", nargs="+", choices=_NAMES, default=_NAMES, help="(default: all)")
    add("--repeats", type=count, default=3, metavar="N", help="runs a side (default: %(default)s)")
    add("--percent", type=count, default=100, metavar="N", help="of each run's standard length")
    add("--device", default="cpu", help="for both sides (default: %(default)s)")
    add("--no-peer", action="store_true", help="time only this package")
    add("--json", action="store_true", help="print a list with one object per workload")


def run(arguments: Namespace) -> int:
    with_peer = not arguments.no_peer
    if with_peer and set(arguments.workloads) != {POOL} and not find_spec("stable_baselines3"):
        raise missing_extra("Timing Stable-Baselines3 (leave it out with --no-peer)", "bench")
    for name in arguments.workloads:  # a missing simulator or GPU should not wait for its turn
        _require_runnable(name, arguments.device)
    results = compare(
        arguments.workloads, arguments.repeats, arguments.percent / 100, arguments.device, with_peer
    )
    if arguments.json:
        print(json.dumps([dataclasses.asdict(each) | {"ratio": each.ratio} for each in results]))
        return 0
    print(f"{this_machine()}. Steps per second: median (range).\n")
    print("| Workload | Ours | Peer | Ratio | sbx | Limit | Our share | Our memory |")
    print("|---" * 8 + "|", flush=True)
    for result in results:
        print(_table_row(result), flush=True)
    return 0


def _require_runnable(name: str, device: str) -> None:
    from a2c_ppo_acktr.envs.backends import make_envs

    config = WORKLOADS["W3" if name == POOL else name].config(1, device=device, num_workers=0)
    make_envs(env_view(config))
    if device != "cpu":
        from a2c_ppo_acktr.training.plan import pick_device

        pick_device(config)


def _table_row(result: Comparison) -> str:
    cells = [
        f"{result.workload}: {result.title}",
        spread(result.our_rates),
        f"{result.peer} {spread(result.peer_rates)}" if result.peer else "-",
        f"{result.ratio:.1f}x" if result.ratio else "-",
        spread(result.sbx_rates) if result.sbx_rates else "-",
        f"{result.limit:,.0f}" if result.limit else "-",
        f"{statistics.median(result.our_rates) / result.limit:.0%}" if result.limit else "-",
        f"{result.peak_bytes / 1e6:.0f} MB" if result.peak_bytes else "-",
    ]
    return f"| {' | '.join(cells)} |"
