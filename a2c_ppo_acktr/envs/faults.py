"""Names the environment that cannot be built, raises, returns nonsense or stops answering."""

import errno
import os
import reprlib
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import EnvError, RunError, UsageError, eprint, missing_extra, warn
from a2c_ppo_acktr.core.plugins import user_traceback
from a2c_ppo_acktr.envs.observations import BadValue

LARGEST_REWARD = float(np.finfo(np.float32).max)
POLL_SECONDS = 0.1
COLLISION = (
    "\nIf each copy needs a port or a file of its own, give the environment an argument for its "
    "number, and name that with --env-index-kwarg."
)
_GRACE_SECONDS = 5.0
# A real signal, because only that ends a sleep or a blocked read. Programs rarely use this one.
_INTERRUPT = signal.SIGURG


def env_error(
    error: BaseException,
    env_name: str,
    slot: int | range,
    place: str = "",
    noun: str = "Environment",
) -> EnvError:
    """Return an error that names the environment, with its own traceback if it raised.

    A range is for a batch whose library does not say which one failed.
    """
    first, last = (slot[0], slot[-1]) if isinstance(slot, range) else (slot, slot)
    which = f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"
    culprit = f"{which} ({env_name}){place}"
    if isinstance(error, EnvError):
        return error
    if isinstance(error, BadValue):
        return EnvError(f"{culprit} {error}.")
    return EnvError(f"{culprit} raised an exception.\n{user_traceback(error)}")


def close_env(env: Any, name: str) -> None:
    try:
        if hasattr(env, "close"):
            env.close()
    except Exception as error:  # it must not hide why the run ended, or leave others open
        warn(f"Closing {name} raised {error!r}.")


def not_five_values(result: Any) -> BadValue:
    found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
    return BadValue(
        f"returned {found} from step. Return (observation, reward, terminated, truncated, info)"
    )


def checked_reward(reward: Any) -> float:
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise BadValue(f"returned the reward {reward!r}, which is not one number") from None
    if not abs(number) <= LARGEST_REWARD:
        raise BadValue(f"returned a NaN or infinite reward: {number}")
    return number


class Heartbeat:
    """Says which slot a process is stepping. Another process can read it, even after a crash."""

    BYTES = 64  # a cache line of its own

    def __init__(self, memory: Any = None, offset: int = 0) -> None:
        memory = bytearray(self.BYTES) if memory is None else memory
        # The slot plus one, or 0 when idle; then a count of finished rounds.
        self.cells = memoryview(memory)[offset : offset + self.BYTES].cast("q")

    def enter(self, slot: int) -> None:
        self.cells[0] = slot + 1

    def leave(self) -> None:
        self.cells[0] = 0
        self.cells[1] += 1

    @property
    def slot(self) -> int | None:
        return self.cells[0] - 1 if self.cells[0] else None


class StallTimer:
    """Counts polls in which a heartbeat has not moved. A clock would also count Ctrl-Z."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._position: list[int] = []
        self._polls = 0

    def poll(self) -> float:
        """Call every ``POLL_SECONDS``; returns the seconds without progress."""
        position = self._heartbeat.cells[:2].tolist()
        self._polls = self._polls + 1 if position == self._position else 0
        self._position = position
        return self._polls * POLL_SECONDS


def timed_out(culprit: str, timeout: float) -> EnvError:
    return EnvError(
        f"{culprit} has not answered for {timeout:g} s. If it is only slow, raise --env-timeout."
    )


class Watchdog:
    """Applies the time-out to environments that run in the main thread of this process."""

    def __init__(
        self, heartbeat: Heartbeat, timeout: float, env_name: str, noun: str = "Environment"
    ) -> None:
        self._heartbeat, self._timeout = heartbeat, timeout
        self._env_name, self._noun = env_name, noun
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._error: EnvError | None = None
        if timeout and threading.current_thread() is threading.main_thread():
            _watching.append(self)
            if len(_watching) == 1:
                _displaced.append(signal.signal(_INTERRUPT, _raise_pending))
            self._thread.start()

    def close(self) -> None:
        if self in _watching:
            self._closed.set()
            self._thread.join()
            _watching.remove(self)
            if not _watching:
                signal.signal(_INTERRUPT, _displaced.pop() or signal.SIG_DFL)

    def _watch(self) -> None:
        timer = StallTimer(self._heartbeat)
        while not self._closed.wait(POLL_SECONDS):
            stalled, slot = timer.poll(), self._heartbeat.slot
            if slot is None or stalled < self._timeout:
                continue
            error = timed_out(f"{self._noun} {slot} ({self._env_name})", self._timeout)
            if stalled >= self._timeout + _GRACE_SECONDS:
                # It is stuck in native code, where no exception can reach it.
                eprint(f"error: {error}")
                os._exit(1)
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)


_watching: list[Watchdog] = []
_displaced: list[Any] = []


def _raise_pending(*_: Any) -> None:
    for watchdog in _watching:
        error, watchdog._error = watchdog._error, None
        if error:
            raise error


class Guard:
    """Entered around each call into these slots, to show it to a watchdog and name its errors."""

    def __init__(
        self, heartbeat: Heartbeat, env_name: str, slots: range, noun: str = "Environment"
    ) -> None:
        self._heartbeat, self._env_name, self._slots, self._noun = heartbeat, env_name, slots, noun

    def __enter__(self) -> None:
        self._heartbeat.enter(self._slots.start)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._heartbeat.leave()
        if isinstance(error, Exception) and not isinstance(error, RunError | UsageError):
            raise env_error(error, self._env_name, self._slots, noun=self._noun) from None


@contextmanager
def probing(
    env_name: str, timeout: float, count: int = 1, noun: str = "Environment"
) -> Iterator[Heartbeat]:
    """A ``Guard`` with a watchdog of its own, for the first calls into a new instance."""
    heartbeat = Heartbeat()
    guard = Guard(heartbeat, env_name, range(count), noun)
    with closing(Watchdog(heartbeat, timeout, env_name, noun)), guard:
        yield heartbeat


@contextmanager
def explaining_failure(name: str, kwargs: Mapping[str, Any], backend: str = "") -> Iterator[None]:
    """Turn a failure to build the first instance into an error about the user's settings."""
    try:
        yield
    except UsageError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        if "mujoco" in str(error).lower():
            raise missing_extra(name, "mujoco") from None
        raise UsageError(f"{name} cannot be built: {error}") from None
    except Exception as error:
        given = f" with the arguments {in_brief(kwargs)}" if kwargs else ""
        given += f" on --env-backend {backend}" if backend else ""
        hint = COLLISION if getattr(error, "errno", None) == errno.EADDRINUSE else ""
        raise UsageError(f"{name} cannot be built{given}.\n{user_traceback(error)}{hint}") from None


def in_brief(value: Any) -> str:
    """As ``repr``, but an array or a table shows only its type and shape."""
    return _Brief().repr(value)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxdict, self.maxstring, self.maxother = 3, 20, 80, 80

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(shape := getattr(x, "shape", None), tuple) and shape:
            return f"<{type(x).__name__} {'x'.join(map(str, shape))}>"
        return super().repr1(x, level)
