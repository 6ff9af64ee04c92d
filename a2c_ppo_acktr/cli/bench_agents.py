"""``a2c-ppo bench agents``."""

import json
from argparse import Namespace

from a2c_ppo_acktr.bench.agents import MODES, SIZES, AgentSpeed, case_config, list_cases, measure
from a2c_ppo_acktr.cli.bench import this_machine
from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.core.errors import UsageError, eprint, naming
from a2c_ppo_acktr.core.machine import format_bytes

_FEWEST_AGENTS = 10


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--agents", nargs="+", type=count, default=SIZES, metavar="N", help="(default: 1e3 to 1e6)")
    add("--modes", nargs="+", choices=list(MODES), default=list(MODES), help="(default: all)")
    add("--no-cuda", action="store_true", help="leave out the trials on 1 to N GPUs")
    add("--json", action="store_true", help="print a list with one object per trial")


def run(arguments: Namespace) -> int:
    if min(arguments.agents) < _FEWEST_AGENTS:
        raise UsageError(f"--agents must be at least {_FEWEST_AGENTS}, to fill both groups.")
    gpus = 0 if arguments.no_cuda or arguments.modes == ["simulator"] else _count_gpus()
    cases = list(list_cases(arguments.agents, arguments.modes, gpus))
    for case in cases:  # a missing library, or too little memory, should not wait for its turn
        with naming(f"Cannot time --agents {case.agents}"):
            case_config(case)
    if arguments.json:
        results = []
        for case in cases:
            eprint(f"{case.mode}, {case.agents:,} agents, {_device(case.gpus)}")
            results.append(measure(case)._asdict())
        print(json.dumps(results))
        return 0
    print(f"{this_machine()}. MAgent2's pursuit in one world.\n")
    print("| Agents | Mode | Device | Agent-steps/s | Cost per agent | Peak memory |")
    print("|---|---|---|---|---|---|", flush=True)
    firsts: dict[tuple[str, int], AgentSpeed] = {}
    for case in cases:
        result = measure(case)
        print(_table_row(result, firsts.setdefault((case.mode, case.gpus), result)), flush=True)
    return 0


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _device(gpus: int) -> str:
    return f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "CPU"


def _table_row(result: AgentSpeed, first: AgentSpeed) -> str:
    """Format a result, with its cost relative to the first size in the same mode and device."""
    on_gpus = f" + {format_bytes(result.peak_gpu_bytes)} on GPUs" if result.gpus else ""
    cells = [
        f"{result.agents:,}",
        result.mode,
        _device(result.gpus),
        f"{result.steps_per_second:,.0f}",
        f"{first.steps_per_second / result.steps_per_second:.2f}x",
        format_bytes(result.peak_bytes) + on_gpus,
    ]
    return f"| {' | '.join(cells)} |"
