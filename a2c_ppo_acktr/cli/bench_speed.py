"""``a2c-ppo bench speed``."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from argparse import Namespace
from importlib.util import find_spec

from a2c_ppo_acktr.bench.speed import JAX_PEERS, ROWS, Comparison, Options, compare
from a2c_ppo_acktr.cli.bench import spread, this_machine
from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import UsageError, missing_extra

_SECONDS = 3  # of a standard run
_PEERS = ("sb3", *JAX_PEERS, "no-workers", "async")
_FIND = "import sys, importlib.util as u; print(*(n for n in sys.argv[1:] if u.find_spec(n)))"


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--workloads", nargs="+", choices=list(ROWS), default=list(ROWS), help="(default: all)")
    add("--peers", nargs="+", choices=_PEERS, help="(default: all; sbx and rejax if installed)")
    add("--no-peer", action="store_true", help="time only this package")
    add("--jax-python", metavar="PATH", help="the interpreter that has sbx and rejax, if not this")
    add("--repeats", type=count, default=3, metavar="N", help="runs a side (default: %(default)s)")
    add("--percent", type=count, default=100, metavar="N", help=f"of each run's {_SECONDS} seconds")
    add("--no-limit", action="store_true", help="leave out the limit of each workload")
    add("--device", default="cpu", help="for both sides (default: %(default)s)")
    add("--json", action="store_true", help="print a list with one object per workload")
    add("--out", metavar="F.json", help="write that list, as rows, after each workload")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.runs.files import json_bytes
    from a2c_ppo_acktr.runs.outputs import named_output

    out = arguments.out and named_output(arguments.out, "--out", (".json",), "bench speed")
    python = shutil.which(arguments.jax_python or sys.executable)
    if python is None:
        raise UsageError(f"--jax-python: there is no program {arguments.jax_python}.")
    python = os.path.abspath(python)  # noqa: PTH100 - to follow its link would leave its venv
    options = Options(
        arguments.repeats,
        _SECONDS * arguments.percent / 100,
        arguments.device,
        [] if arguments.no_peer else _peers(arguments, python),
        python,
        not arguments.no_limit,
    )
    for name in arguments.workloads:  # a missing simulator or GPU should not wait for its turn
        _require_runnable(name, arguments.device)
    if not arguments.json:
        print(f"{this_machine()}. Steps per second: median (range).\n")
        print(
            "| Workload | Engine | Ours | Peer | Ratio | sbx | rejax "
            "| Limit | Our share | Our memory |"
        )
        print("|---" * 10 + "|", flush=True)
    rows = []
    for result in compare(arguments.workloads, options):
        rows.append(result.as_json())
        if out:
            out.write(json_bytes({"machine": this_machine(), "rows": rows}))
        if not arguments.json:
            print(_table_row(result), flush=True)
    if arguments.json:
        print(json.dumps(rows))
    return 0


def _peers(arguments: Namespace, python: str) -> list[str]:
    """Return the peers to time, and refuse one that was asked for but is not installed."""
    rows = [ROWS[name] for name in arguments.workloads]
    peers = [each for each in arguments.peers or _PEERS if any(each in row.peers for row in rows)]
    if "sb3" in peers:
        needed = ["stable_baselines3"]
        needed += ["sb3_contrib"] * any(row.config().recurrent_policy for row in rows)
        if not all(map(find_spec, needed)):
            raise missing_extra("Timing Stable-Baselines3 (leave it out with --no-peer)", "bench")
    found = subprocess.run([python, "-c", _FIND, *JAX_PEERS], capture_output=True, text=True)
    missing = [each for each in peers if each in JAX_PEERS and each not in found.stdout.split()]
    if missing and (arguments.peers or arguments.jax_python):
        raise UsageError(
            f"{python} has no {' and no '.join(missing)}. Install sbx-rl, rejax and "
            "gymnasium[mujoco] in a venv of their own, and give its python as --jax-python."
        )
    return [each for each in peers if each not in missing]


def _require_runnable(name: str, device: str) -> None:
    from a2c_ppo_acktr.envs.backends import make_envs

    config = ROWS[name].config(1, device=device, num_workers=0)
    make_envs(env_view(config))
    if device != "cpu":
        from a2c_ppo_acktr.training.devices import pick_device

        pick_device(config)


def _table_row(result: Comparison) -> str:
    ratio = result.ratio(result.peer_rates)
    cells = [
        f"{result.workload}: {result.title}",
        result.engine or "-",
        spread(result.our_rates),
        f"{result.peer} {spread(result.peer_rates)}" if result.peer else "-",
        f"{ratio:.1f}x" if ratio else "-",
        *(
            f"{spread(rates)}; {result.ratio(rates):.1f}x" if rates else "-"
            for rates in (result.sbx_rates, result.rejax_rates)
        ),
        f"{result.limit:,.0f}" if result.limit else "-",
        f"{statistics.median(result.our_rates) / result.limit:.0%}" if result.limit else "-",
        f"{result.peak_bytes / 1e6:.0f} MB" if result.peak_bytes else "-",
    ]
    return f"| {' | '.join(cells)} |"
