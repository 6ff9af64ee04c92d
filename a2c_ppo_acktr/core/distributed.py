"""What the processes of a ``torchrun`` job say to each other. A lone process is a job of one."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from a2c_ppo_acktr.core.errors import RunError, UsageError

_T = TypeVar("_T")

_rank, _world_size = 0, 1
_is_rehearsing = False


def rank() -> int:
    return _rank


def world_size() -> int:
    return _world_size


def launched() -> tuple[int, int]:
    """Return the rank and the number of ranks that torchrun gave this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@contextmanager
def joined(on_gpu: bool) -> Iterator[None]:
    """Join the job for this block. On GPUs, the device ``cuda`` becomes this rank's own."""
    global _rank, _world_size
    if on_gpu:
        here, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if here > gpus:
            raise UsageError(
                f"Each of this machine's {here} ranks needs a GPU, and there are {gpus}. "
                "Lower --nproc-per-node, or use --device cpu."
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not distributed.is_initialized():  # once only: a second time would read stale addresses
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        atexit.register(_leave)
    _rank, _world_size = launched()
    try:
        yield
    except Exception:
        if on_gpu:  # leaving NCCL waits for the others; the end of this process tells them
            atexit.unregister(_leave)
        else:
            _leave()
        raise
    finally:
        _rank, _world_size = 0, 1


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the sum over the ranks; each gets the same bits."""
    if _world_size == 1:
        return tensor
    return torch.ops.a2c_ppo_acktr.all_reduce_sum(tensor.detach())


def all_reduce_max(tensor: Tensor) -> Tensor:
    """Return the largest of each value over the ranks. Each rank adds its own row to zeros."""
    if _world_size == 1:
        return tensor
    rows = tensor.new_zeros(_world_size, *tensor.shape)
    rows[_rank] = tensor
    return all_reduce_sum(rows).amax(0)


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    summed = tensor.clone(memory_format=torch.contiguous_format)
    if not _is_rehearsing:
        with _talking():
            distributed.all_reduce(summed)
    return summed


# As an operation of torch's, it can be recorded, and called in the middle of a compiled step.
_OPERATIONS = torch.library.Library("a2c_ppo_acktr", "DEF")
_OPERATIONS.define("all_reduce_sum(Tensor tensor) -> Tensor")
_OPERATIONS.impl("all_reduce_sum", _sum_over_ranks, "CompositeExplicitAutograd")


@contextmanager
def rehearsing() -> Iterator[None]:
    """Within the block, sums stay on this rank. The others may not be rehearsing too."""
    global _is_rehearsing
    before, _is_rehearsing = _is_rehearsing, True
    try:
        yield
    finally:
        _is_rehearsing = before


def average_in_place(tensors: Sequence[Tensor]) -> None:
    """Average the tensors over the ranks, in one message."""
    if _world_size > 1:
        means = all_reduce_sum(torch.cat([each.flatten() for each in tensors])) / _world_size
        for each, mean in zip(tensors, means.split([x.numel() for x in tensors]), strict=True):
            each.copy_(mean.view(each.shape))


def gather(value: _T) -> list[_T]:
    """Return every rank's value, to every rank."""
    values: list[Any] = [None] * _world_size
    with _talking():
        distributed.all_gather_object(values, value)
    return values


def broadcast(value: Any) -> Any:
    """Return rank 0's value."""
    box = [value]
    with _talking():
        distributed.broadcast_object_list(box, 0, device=torch.device("cpu"))
    return box[0]


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"Rank {_rank} lost contact with another rank, so the job ends here. "
            f"Launch it again with --resume.\n{error}"
        ) from None
