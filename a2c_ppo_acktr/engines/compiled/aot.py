"""Compiles a tape with AOTInductor, and loads the result: all use of torch's unstable interfaces.

Compiling takes more memory than training, and never gives it back, so it has a process of its own:
``python -m a2c_ppo_acktr.engines.compiled.aot FOLDER``, where the folder holds the pickled tape.
"""

import pickle
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

TAPE, LIBRARY = "tape.pickle", "graph.so"
_CALLS_OUT = "graph.json"  # describes the operations that the library leaves to torch

_SMALL_PRODUCT = 2**16  # multiplications
_VECTOR = 16

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "emulate_precision_casts": True,  # or a cast to fewer digits would be left out
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.vec_isa_ok": True,  # trying out each instruction set would cost several compiles
    "aot_inductor.precompile_headers": False,  # slower the first time, and left in /tmp
    "aot_inductor.enable_line_tables": False,
}


_KEPT_BUFFER = """
[[gnu::noinline]] static AOTITorchError kept_buffer(
    size_t site, int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t dtype,
    int32_t device, int32_t index, AtenTensorHandle* result) {
  static thread_local std::vector<RAIIAtenTensorHandle> kept;
  if (site < kept.size() && kept[site].get())
    return aoti_torch_new_tensor_handle(kept[site].get(), result);
  auto error = aoti_torch_empty_strided(dims, sizes, strides, dtype, device, index, result);
  int64_t count = 1;
  for (int64_t dim = 0; dim < dims; ++dim) count *= sizes[dim];
  if (error || count > (1 << 18)) return error;  // a large one is not worth its memory
  if (site >= kept.size()) kept.resize(site + 1);
  kept[site] = RAIIAtenTensorHandle(*result);
  return aoti_torch_new_tensor_handle(kept[site].get(), result);
}
"""


def load(folder: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / LIBRARY), 1).run


def build(folder: Path) -> None:
    from torch import _inductor
    from torch._inductor import codecache, inductor_prims, test_operators  # noqa: F401
    from torch.fx.experimental.proxy_tensor import make_fx

    from a2c_ppo_acktr.engines.compiled import scan  # noqa: F401 - defines operations

    tape, threads = pickle.loads((folder / TAPE).read_bytes())
    torch.set_num_threads(threads)
    examples = tuple(tape.examples())
    aten = torch.ops.aten
    spelled_out: Any = {
        aten._foreach_norm.Scalar: _norms,
        aten.mm.default: _small_product,
        aten.addmm.default: _small_affine,
    }
    graph = make_fx(lambda *inputs: tuple(tape.replay(inputs)), spelled_out, "fake")(*examples)
    _keep_scalars_out_of_loops(graph)
    compile_code = codecache.AotCodeCompiler.compile

    def edited(lowered: Any, code: str, *args: Any, **kwargs: Any) -> Any:
        return compile_code(lowered, _keeping_buffers(code), *args, **kwargs)

    with torch.no_grad(), patch.object(codecache.AotCodeCompiler, "compile", edited):
        built = _inductor.aot_compile(graph, examples, options=_OPTIONS | {"cpp.threads": threads})
    library = Path(str(built))
    shutil.move(library, folder / LIBRARY)
    if library.with_suffix(".json").exists():
        shutil.move(library.with_suffix(".json"), folder / _CALLS_OUT)


def _keeping_buffers(code: str) -> str:
    """Allocating its buffers anew takes nearly half of a small step. Results become copies."""
    before, found, body = code.partition("void AOTInductorModel::run_impl(")
    body = re.sub(
        r"output_handles\[(\d+)\] = (\w+)\.release\(\);",
        r"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone(\2, output_handles + \1));",
        body,
    )
    if not found or "output_handles[" in body:  # another version of torch writes it otherwise
        return code
    body = body.replace("__check_inputs_outputs(input_handles, output_handles);", "")
    body = body.replace("aoti_torch_empty_strided(", "kept_buffer(__COUNTER__, ")
    return before + _KEPT_BUFFER + found + body


def _norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors]


def _small_product(left: Tensor, right: Tensor) -> Any:
    """As a plain loop, since a call of BLAS costs more than a small product does."""
    if not 0 < left.numel() * right.shape[1] <= _SMALL_PRODUCT or left.dtype != torch.float32:
        return NotImplemented
    if len(right) < _VECTOR <= right.shape[1]:  # too short a sum to vectorise, so do the columns
        right = torch.ops.prims.inductor_force_stride_order(right.contiguous(), [right.shape[1], 1])
    left, right = map(torch.ops._inductor_test.realize, (left, right))
    return torch.ops._inductor_test.realize((left[:, :, None] * right).sum(1))


def _small_affine(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _small_product(left, right)
    return product if product is NotImplemented else product + bias


def _keep_scalars_out_of_loops(module: torch.fx.GraphModule) -> None:
    """Inductor would work out Adam's corrections, with their powers, again for every weight."""

    def size(node: torch.fx.Node) -> int:
        return value.numel() if isinstance(value := node.meta.get("val"), Tensor) else 0

    for node in list(module.graph.nodes):
        if size(node) > 1 and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for source in node.all_input_nodes:
                if size(source) == 1 and torch.Tag.pointwise in _tags(source):
                    with module.graph.inserting_before(node):
                        kept = module.graph.call_function(
                            torch.ops._inductor_test.realize.default, (source,)
                        )
                    node.replace_input_with(source, kept)
    module.recompile()


def _tags(node: torch.fx.Node) -> Any:
    """Of the operation that worked its value out, before any cast."""
    while node.target is torch.ops.aten._to_copy.default:
        node = node.all_input_nodes[0]
    return getattr(node.target, "tags", ())


if __name__ == "__main__":
    build(Path(sys.argv[1]))
