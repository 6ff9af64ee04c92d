"""Keeps compiled graphs on disk, each under a hash of all that decides its machine code."""

import fcntl
import hashlib
import os
import pickle
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import RunError, warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.engines.compiled import aot
from a2c_ppo_acktr.engines.compiled.sources import Untraceable
from a2c_ppo_acktr.engines.compiled.tape import Tape

_CHECKSUM = "sha256"


def cache_folder() -> Path:
    if given := os.environ.get("A2C_PPO_CACHE_DIR"):
        return Path(given).resolve()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home) / "a2c-ppo" / "compiled"


def load(tapes: Mapping[str, Tape]) -> list[Callable[[list[Tensor]], list[Tensor]]]:
    """Compile those that the cache lacks. The names are for the notice."""
    entries = {name: cache_folder() / _key(tape) for name, tape in tapes.items()}
    if missing := [name for name, entry in entries.items() if not _is_whole(entry)]:
        notice = f"Compiling {', '.join(missing)}. This takes up to a minute or two"
        if _is_writable(cache_folder()):
            warn(f"{notice}, the first time only.")
        else:
            warn(
                f"{notice} at every start, since {cache_folder()} cannot be written. Set "
                "A2C_PPO_CACHE_DIR to a folder that can."
            )
            entries |= {name: Path(_scratch().name) / entries[name].name for name in missing}
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(lambda name: _build(tapes[name], threads, entries[name], name), missing))
    try:
        return [aot.load(entry) for entry in entries.values()]
    except RuntimeError as error:  # as on a disk that is mounted noexec
        cause = str(error).partition("\n")[0]
        raise Untraceable(f"what was compiled cannot be loaded ({cause})") from None


def _key(tape: Tape) -> str:
    return hashlib.sha256(f"{_setting()} {torch.get_num_threads()} {tape}".encode()).hexdigest()[
        :32
    ]


@cache
def _setting() -> str:
    """Beside the tape. The code is built for this very processor."""
    processor = sorted(
        (name, value)
        for name, value in torch.cpu.get_capabilities().items()
        if not name.startswith("num_")
    )
    ours = [(Path(__file__).parent / name).read_text() for name in ("aot.py", "tape.py")]
    vectors = torch.backends.cpu.get_cpu_capability()
    return repr(
        (torch.__version__, platform.system(), platform.libc_ver(), processor, vectors, ours)
    )


def _checksum(entry: Path) -> bytes:
    files = sorted(entry.glob("graph.*"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest().encode()


def _is_whole(entry: Path) -> bool:
    """Loading a damaged library would crash the process."""
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="a2c-ppo-")


def _build(tape: Tape, threads: int, entry: Path, name: str) -> None:
    """Of runs that start together, one compiles and the others wait. The checksum comes last."""
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_whole(entry):
            return
        shutil.rmtree(entry, ignore_errors=True)
        entry.mkdir()
        (entry / aot.TAPE).write_bytes(pickle.dumps((tape, threads)))
        # Inductor's own variables would change the code without changing the key.
        variables = {k: x for k, x in os.environ.items() if not k.startswith("TORCHINDUCTOR_")}
        variables |= {
            "TORCHINDUCTOR_CACHE_DIR": str(entry / "work"),
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).parents[3]), *filter(None, sys.path)]
            ),
        }
        done = subprocess.run(
            [sys.executable, "-P", "-m", aot.__name__, str(entry)],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock.fileno()],  # if we are killed, it holds the lock until it has ended
            check=False,
        )
        shutil.rmtree(entry / "work", ignore_errors=True)
        if done.returncode < 0:  # chance, which must not decide the engine
            raise RunError(
                f"Compiling {name} was ended by {signal.Signals(-done.returncode).name}. If "
                "memory ran out, free 2 GB or use --engine torch."
            )
        if done.returncode:
            (entry / "log.txt").write_bytes(done.stdout)
            raise Untraceable(f"torch failed to compile {name}; {entry / 'log.txt'} says why")
        (entry / aot.TAPE).unlink()
        (entry / _CHECKSUM).write_bytes(_checksum(entry))
