"""Compiles a tape with AOTInductor, and loads the result: all use of torch's unstable interfaces.

Compiling takes more memory than training, and never gives it back, so it has a process of its own:
``python -m a2c_ppo_acktr.engines.compiled.aot FOLDER``, where the folder holds the pickled tape.
"""

import pickle
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TAPE, LIBRARY = "tape.pickle", "graph.so"
_CALLS_OUT = "graph.json"  # describes the operations that the library leaves to torch

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "emulate_precision_casts": True,  # or a cast to fewer digits would be left out
    "cpp.vec_isa_ok": True,  # trying out each instruction set would cost several compiles
    "aot_inductor.precompile_headers": False,  # slower the first time, and left in /tmp
    "aot_inductor.enable_line_tables": False,
}


def load(folder: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / LIBRARY), 1).run


def build(folder: Path) -> None:
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    from a2c_ppo_acktr.engines.compiled import scan  # noqa: F401 - defines operations

    tape, threads = pickle.loads((folder / TAPE).read_bytes())
    torch.set_num_threads(threads)
    examples = tuple(tape.examples())
    spelled_out = {torch.ops.aten._foreach_norm.Scalar: _norms}
    graph = make_fx(lambda *inputs: tuple(tape.replay(inputs)), spelled_out, "fake")(*examples)
    _keep_scalars_out_of_loops(graph)
    with torch.no_grad():
        built = _inductor.aot_compile(graph, examples, options=_OPTIONS | {"cpp.threads": threads})
    library = Path(str(built))
    shutil.move(library, folder / LIBRARY)
    if library.with_suffix(".json").exists():
        shutil.move(library.with_suffix(".json"), folder / _CALLS_OUT)


def _norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors]


def _keep_scalars_out_of_loops(module: torch.fx.GraphModule) -> None:
    """Inductor would work out Adam's corrections, with their powers, again for every weight."""
    from torch._inductor import test_operators  # noqa: F401 - defines the operation

    def size(node: torch.fx.Node) -> int:
        return value.numel() if isinstance(value := node.meta.get("val"), Tensor) else 0

    for node in list(module.graph.nodes):
        if size(node) > 1 and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for source in node.all_input_nodes:
                if size(source) == 1 and source.op != "placeholder":
                    with module.graph.inserting_before(node):
                        kept = module.graph.call_function(
                            torch.ops._inductor_test.realize.default, (source,)
                        )
                    node.replace_input_with(source, kept)
    module.recompile()


if __name__ == "__main__":
    build(Path(sys.argv[1]))
