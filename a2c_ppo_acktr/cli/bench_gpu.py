"""``a2c-ppo bench gpu``."""

from argparse import Namespace

from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.config.schema import Config


def add_arguments(parser: Parser) -> None:
    add, usual = parser.add_argument, ["W3", "W3-batch", "W3-wide", "W4", "W6"]
    add("--workloads", nargs="+", choices=WORKLOADS, default=usual, help="(default: %(default)s)")
    add("--seconds", type=count, default=8, metavar="N", help="of each run (default: %(default)s)")
    add("--device", default="cuda", help="(default: %(default)s)")
    add("--out", default="gpu-check.json", metavar="F.json", help="(default: %(default)s)")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.bench.gpu import measure
    from a2c_ppo_acktr.runs.files import json_bytes
    from a2c_ppo_acktr.runs.manifest import describe_hardware, package_versions
    from a2c_ppo_acktr.runs.outputs import named_output
    from a2c_ppo_acktr.training.devices import pick_device

    out = named_output(arguments.out, "--out", (".json",), "bench gpu")
    device = str(pick_device(Config(device=arguments.device)))
    rows = []
    results = {"hardware": describe_hardware(device), "versions": package_versions()}
    print("| Workload | Graphs for | Steps/s | Uploads a step | Downloads a step |")
    print("|---|---|---|---|---|", flush=True)
    for row in measure(arguments.workloads, device, arguments.seconds):
        rows.append(row)
        out.write(json_bytes(results | {"rows": rows}))  # each time, so that a crash loses little
        if "skipped" in row:
            print(f"| {row['workload']} | skipped: {row['skipped']} | | | |", flush=True)
        else:
            print(
                f"| {row['workload']} | {' and '.join(row['graphed']) or 'nothing'} "
                f"| {row['steps_per_second']:,.0f} | {row['uploads_per_step']:.2f} "
                f"| {row['downloads_per_step']:.2f} |",
                flush=True,
            )
    print(f"Results: {out.path}")
    return 0
