"""Writes a policy as one ONNX or ``torch.export`` file."""

import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from a2c_ppo_acktr.core.errors import UsageError, missing_extra
from a2c_ppo_acktr.deploy.export_graph import PolicyGraph
from a2c_ppo_acktr.runs.outputs import named_output
from a2c_ppo_acktr.runs.policies import read_policy

_OPSET = 18
_TRACED_ROWS = 2  # a batch of 1 would be taken for a constant


class Signature(NamedTuple):
    """An example of each input and output, by name and in order."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def export_policy(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    best: bool = False,
    group: str | None = None,
    trust: bool = False,
) -> Signature:
    output = named_output(out, "--out", (".onnx", ".pt2"), "export")
    as_onnx = output.path.suffix.lower() == ".onnx"
    if as_onnx and not (find_spec("onnx") and find_spec("onnxscript")):
        raise missing_extra("Exporting to ONNX", "onnx")
    saved = read_policy(run, best, group, trust=trust)
    graph = PolicyGraph(saved)
    inputs = graph.blank_inputs(_TRACED_ROWS)
    signature = Signature(inputs, graph(**inputs))
    try:
        with _quietly():
            program = _trace(graph, inputs)
            data = _onnx_bytes(program, signature) if as_onnx else _pt2_bytes(program)
    except Exception as error:
        given = {"--network": saved.config.network, "--encoder": saved.config.encoder}
        if not (own := " with ".join(f"{flag} {name}" for flag, name in given.items() if name)):
            raise
        raise UsageError(
            f"{own} cannot be exported. Its forward must not branch on "
            f"values or on the batch size, or leave torch.\n{error!s:.400}"
        ) from error
    output.write(data)
    return signature


def _trace(graph: PolicyGraph, inputs: dict[str, Tensor]) -> ExportedProgram:
    # torch.export cannot give ``**inputs`` dynamic shapes, so it is shown one parameter for each.
    forward: Any = partial(graph.forward)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    forward.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in inputs])
    graph.forward = forward  # type: ignore[method-assign]
    batch = torch.export.Dim("batch")
    shapes = {name: {0: batch} for name in inputs}
    program = torch.export.export(graph, (), inputs, dynamic_shapes=shapes, strict=False)
    return program.run_decompositions({})  # drops the critic, and all else that no output needs


def _pt2_bytes(program: ExportedProgram) -> bytes:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def _onnx_bytes(program: ExportedProgram, signature: Signature) -> bytes:
    converted = torch.onnx.export(
        program,
        input_names=list(signature.inputs),
        output_names=list(signature.outputs),
        opset_version=_OPSET,
        verbose=False,
    )
    assert converted is not None
    graph = converted.model.graph
    for node in graph:
        node.metadata_props.clear()  # they hold the paths of this machine
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    return bytes(converted.model_proto.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporters' warnings about their own code, and the graph they print on failure."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
