"""``a2c-ppo export``."""

from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, add_settings, given_settings


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a checkpoint or a policy file")
    parser.add_argument(
        "--out", metavar="F.onnx|F.pt2", required=True, help="for ONNX, or for torch.export.load"
    )
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument("--group", help="whose policy, if the run trained several")
    add_settings(parser, ("trust",), defaults=False)


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.deploy.export import export_policy

    inputs, outputs = export_policy(
        arguments.run, arguments.out, arguments.best, arguments.group, **given_settings(arguments)
    )
    print(f"Wrote {arguments.out}")
    width = max(map(len, inputs | outputs))
    for role, tensors in (("input", inputs), ("output", outputs)):
        for name, tensor in tensors.items():
            dtype = str(tensor.dtype).removeprefix("torch.")
            shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
            print(f"  {role:<6}  {name:<{width}}  {dtype:<7}  [{shape}]")
    for name in inputs:
        if f"next_{name}" in outputs:
            print(f"Feed {name} zeros when an episode starts, and then the last next_{name}.")
    return 0
