"""Compiles kernels, and keeps them on disk between runs."""

import hashlib
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding
import numba
import numpy as np
import scipy.linalg.cython_blas  # noqa: F401 - loaded early, so that its threads can be limited
from numba.core.caching import UserProvidedCacheLocator
from numba.typed import List

from a2c_ppo_acktr.engines.fused import constants

_Function = TypeVar("_Function", bound=Callable[..., Any])
variable: Any = np.int64  # numba would compile a kernel again for each constant argument
_NOT_COMPILED = (
    "__init__",
    "binding",
    "constants",
    "engine",
    "helper",
    "proof",
    "support",
    "trial",
)


def kernel_sources() -> list[Path]:
    """They may import only each other, libraries and ``constants``."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [file for file in files if file.stem not in _NOT_COMPILED]


@cache
def cache_folder() -> Path:
    """One folder per version of the kernels, of their constants, and kind of processor.

    Numba looks only at a kernel's own file, so after an edit to another one it would go on
    running the old code.
    """
    values = {name: value for name, value in vars(constants).items() if name.isupper()}
    tools = numba.__version__, llvmlite.binding.get_host_cpu_name()
    digest = hashlib.sha256(repr((tools, values)).encode())
    for source in kernel_sources():
        digest.update(source.name.encode() + source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home) / "a2c-ppo" / digest.hexdigest()[:16]


def cache_is_writable() -> bool:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(cache_folder(), os.W_OK)


class _Locator(UserProvidedCacheLocator):
    """Leaves out the sources' path, so that copies of the package share their kernels."""

    def get_cache_path(self) -> str:
        return str(cache_folder())


def _compile(function: _Function, **options: Any) -> _Function:
    options |= {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
    ours = {"CACHE_DIR": str(cache_folder()), "CACHE_LOCATOR_CLASSES": f"{__name__}._Locator"}
    theirs = {name: getattr(numba.config, name) for name in ours}
    vars(numba.config).update(ours)
    try:
        return numba.njit(cache=cache_is_writable(), **options)(function)
    finally:
        vars(numba.config).update(theirs)


# None assumes that there is no NaN or infinity: those must reach the loss, to be noticed.
def kernel(function: _Function) -> _Function:
    return _compile(function, fastmath={"contract"})


def inlined_kernel(function: _Function) -> _Function:
    """For one with a single caller: each level of calls has all below it optimised once more."""
    return _compile(function, fastmath={"contract"}, inline="always")


def summing_kernel(function: _Function) -> _Function:
    """May reorder a sum, which lets it be vectorised. The order is fixed once compiled."""
    return _compile(function, fastmath={"contract", "reassoc"})


@kernel
def _bundle(arguments: Any) -> Any:
    bundled = List()
    bundled.append(arguments)
    return bundled


def bind_arguments(function: Any, *arguments: Any) -> Callable[[int, int], None]:
    """Return ``function([arguments], start, stop)`` with the first fixed.

    On a few rows, typing and unpacking twenty arrays at every call would cost more than the
    network. Here that is done once, and the compiled function is then called directly.
    """
    bundled = _bundle(arguments)
    return partial(function.compile((numba.typeof(bundled), numba.int64, numba.int64)), bundled)
