"""``a2c-ppo bench``: picks the benchmark."""

import statistics
from argparse import Namespace
from importlib import import_module
from types import ModuleType

from a2c_ppo_acktr.cli.flags import Parser
from a2c_ppo_acktr.core.machine import processor_name, usable_cores

_BENCHMARKS = {
    "run": "train a suite of environments, settings and seeds; then plot and report",
    "speed": "time us, Stable-Baselines3 and other peers in turn",
    "gpu": "speed and transfers on a GPU, with CUDA graphs and without",
    "physics": "time collection from a batched simulator beside its bare physics",
    "agents": "speed and memory from a thousand agents to a million",
}


def add_arguments(parser: Parser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    for name, summary in _BENCHMARKS.items():
        _module(name).add_arguments(benchmarks.add_parser(name, help=summary))


def run(arguments: Namespace) -> int:
    return int(_module(arguments.benchmark).run(arguments))


def this_machine() -> str:
    return f"{processor_name()}, {usable_cores()} cores"


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.bench_{name}")
