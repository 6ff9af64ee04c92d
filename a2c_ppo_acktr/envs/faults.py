"""Notices an environment that has stopped answering."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import EnvError, UsageError, eprint, warn
from a2c_ppo_acktr.core.plugins import user_traceback
from a2c_ppo_acktr.envs.observations import BadValue

LARGEST_REWARD = float(np.finfo(np.float32).max)
POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0
# A real signal, because only that ends a sleep or a blocked read. Programs rarely use this one.
_INTERRUPT = signal.SIGURG


def env_error(
    error: BaseException, env_name: str, slot: int, place: str = "", noun: str = "Environment"
) -> EnvError:
    """Return an error that names the environment, with its own traceback if it raised."""
    culprit = f"{noun} {slot} ({env_name}){place}"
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


def batch_error(error: Exception, env_name: str, slots: range) -> Exception:
    """Return an error that names the slots, when the library does not say which one failed."""
    if isinstance(error, EnvError | UsageError):
        return error
    if len(slots) == 1:
        return env_error(error, env_name, slots.start)
    culprits = f"Environments {slots[0]} to {slots[-1]} ({env_name})"
    if isinstance(error, BadValue):
        return EnvError(f"{culprits} {error}.")
    return EnvError(f"{culprits} raised an exception.\n{user_traceback(error)}")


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
    """Counts polls in which a cursor has not moved. A clock would also count Ctrl-Z."""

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
        self._heartbeat, self._timeout, self._env_name, self._noun = (
            heartbeat,
            timeout,
            env_name,
            noun,
        )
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


def refuse_kwargs(config: EnvConfig, reserved: Iterable[str]) -> None:
    if given := sorted(config.env_kwargs.keys() & set(reserved)):
        raise UsageError(
            f"--env-kwargs: --env-backend {config.env_backend} sets {', '.join(given)} itself. "
            "Leave that out."
        )


def refuse_wrappers(config: EnvConfig) -> None:
    if config.wrapper:
        raise UsageError(
            f"--env-backend {config.env_backend} steps its environments in C++, where --wrapper "
            "cannot reach them. Use --env-backend gymnasium or vector."
        )


@contextmanager
def explaining_failure(config: EnvConfig) -> Iterator[None]:
    """If the first instance cannot be built, the cause is in what the user asked for."""
    try:
        yield
    except UsageError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"{config.env_name} cannot be built: {error}") from None
    except Exception as error:
        given = f" with --env-kwargs {config.env_kwargs}" if config.env_kwargs else ""
        raise UsageError(
            f"{config.env_name} cannot be built{given} on --env-backend {config.env_backend}.\n"
            f"{user_traceback(error)}"
        ) from None
