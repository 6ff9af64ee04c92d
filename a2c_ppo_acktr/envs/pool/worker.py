"""A worker process, and the learner's handle on it."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.envs.calls import Failure
from a2c_ppo_acktr.envs.faults import POLL_SECONDS, Heartbeat, StallTimer, timed_out
from a2c_ppo_acktr.envs.pool.shard import Shard, ShardPlan
from a2c_ppo_acktr.envs.pool.spawning import hiding_an_unsafe_main, pack, unpack
from a2c_ppo_acktr.transport.shared import SharedBlock
from a2c_ppo_acktr.transport.signals import Crowding, Signal

CONTROL_BYTES = 2 * Heartbeat.BYTES  # a worker's heartbeat, then its queue of orders
_QUEUE_LENGTH = 8
# An order below these is the lane to step. Only a call uses the pipe.
_CALL, _CLOSE = 254, 255
_STARTUP_SECONDS = 120.0  # imports can be slow on a cold network disk
_CLOSE_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class _Channel:
    """The memory, signals and pipe that a worker shares with the learner."""

    block: SharedBlock
    offset: int
    ordered: Signal
    stepped: list[Signal]  # one per lane
    spin: bool

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.block.memory, self.offset)

    def crowding(self) -> Crowding | None:
        return Crowding(self.block.memory) if self.spin else None

    def queue(self) -> memoryview:
        start = self.offset + Heartbeat.BYTES
        return memoryview(self.block.memory)[start : start + _QUEUE_LENGTH]

    def seal(self) -> None:
        for shared_signal in (self.ordered, *self.stepped):
            shared_signal.seal()


class Worker:
    """Starts a process that runs one ``Shard``, gives it orders and watches over it."""

    def __init__(
        self,
        index: int,
        plan: ShardPlan,
        block: SharedBlock,
        signals: list[Signal],
        spin: bool,
        timeout: float,
    ) -> None:
        self._index, self._env_name, self._timeout = index, plan.work.factory.name, timeout
        self._noun = plan.work.noun
        self._plan = pack(plan, self._env_name)  # first, so that a refusal leaves no process behind
        offset = Crowding.BYTES + index * CONTROL_BYTES
        self._channel = _Channel(block, offset, signals[0], signals[1:], spin)
        self._crowding = self._channel.crowding()
        self._heartbeat, self._queue = self._channel.heartbeat(), self._channel.queue()
        self._orders = 0
        self._failed = False
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        # The kernel's notice of a parent's death really follows the thread that spawned us.
        from_main_thread = threading.current_thread() is threading.main_thread()
        # Not a daemon, so that an environment may start processes of its own.
        self._process = context.Process(
            target=_serve, args=(index, self._channel, far_end, from_main_thread)
        )
        # The child inherits the mask, so Ctrl-C cannot interrupt it before it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            with hiding_an_unsafe_main():
                self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far_end.close()

    def send_plan(self) -> None:
        """Wait for the process to come up, then tell it what to build."""
        try:
            self.reply(_STARTUP_SECONDS)
        except EnvError as error:
            raise EnvError(
                f"{error} It had not finished importing the main script. Put all of its work "
                'under `if __name__ == "__main__":`, or use --num-workers 0.'
            ) from None
        self._channel.seal()
        self._pipe.send_bytes(self._plan)

    def wait_until_built(self) -> None:
        self.reply(self._timeout and max(self._timeout, _STARTUP_SECONDS))

    def order(self, order: int) -> None:
        self._queue[self._orders % _QUEUE_LENGTH] = order
        self._orders += 1
        self._channel.ordered.post()

    def wait_for_step(self, lane: int) -> None:
        stepped = self._channel.stepped[lane]
        if stepped.wait(self._crowding, POLL_SECONDS):
            return
        timer = StallTimer(self._heartbeat)
        while True:
            if self._pipe.poll():
                self.reply()  # during a step, only a failure is ever sent
            self._check(timer, self._timeout)
            if stepped.wait(None, POLL_SECONDS):
                return

    def call(self, method: str, *arguments: Any) -> None:
        """Start one of ``Shard``'s methods; ``reply`` returns its result."""
        message = cloudpickle.dumps((method, arguments))
        self.order(_CALL)
        with contextlib.suppress(ConnectionError):  # ``reply`` says how it died
            self._pipe.send_bytes(message)

    def reply(self, timeout: float | None = None) -> Any:
        timer = StallTimer(self._heartbeat)
        while not self._pipe.poll(POLL_SECONDS):
            self._check(timer, self._timeout if timeout is None else timeout)
        try:
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._exit_error() from None
        if isinstance(result, EnvError):
            raise result
        return result

    def begin_close(self) -> None:
        self.order(_CLOSE)
        self._pipe.close()  # ends a worker that is still waiting for its plan

    def finish_close(self, patient: bool) -> None:
        """Give the environments time to close; less of it if the run has already failed."""
        if not self._failed:
            self._process.join(max(self._timeout, _CLOSE_SECONDS) if patient else 2.0)
        self._process.kill()
        self._process.join()
        self._process.close()
        self._channel.seal()

    def _check(self, timer: StallTimer, timeout: float) -> None:
        if not self._process.is_alive() and not self._pipe.poll():
            raise self._exit_error()
        if timeout and timer.poll() >= timeout:
            self._failed = True
            raise timed_out(self._culprit(), timeout)

    def _culprit(self) -> str:
        if self._heartbeat.slot is None:
            return f"Worker {self._index} ({self._env_name})"
        return f"{self._noun} {self._heartbeat.slot} ({self._env_name}) in worker {self._index}"

    def _exit_error(self) -> EnvError:
        self._process.join(_CLOSE_SECONDS)
        status = self._process.exitcode or 0
        fate = f"exited with status {status}"
        if status < 0:
            names = {int(known): known.name for known in signal.Signals}
            fate = f"was killed by {names.get(-status, f'signal {-status}')}"
        if status == -signal.SIGKILL:
            fate += ", which often means that memory ran out"
        return EnvError(f"{self._culprit()} died: the process {fate}.")


def _serve(index: int, channel: _Channel, pipe: Connection, from_main_thread: bool) -> None:
    """Run a worker process: build its environments, and obey orders until it is closed."""
    # Ctrl-C and schedulers signal the whole process group; the learner decides when we stop.
    # A handler, unlike SIG_IGN, is not inherited by processes that an environment starts.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    faulthandler.enable(all_threads=False)
    _die_with_parent(from_main_thread)
    channel.block.seal()
    with contextlib.suppress(EOFError, ConnectionError):  # the learner has stopped listening
        pipe.send(None)
        shard = None
        try:
            plan = unpack(pipe.recv_bytes())
            shard = Shard(plan, channel.block.memory, channel.heartbeat(), f" in worker {index}")
            shard.build()
            if torch := sys.modules.get("torch"):  # the environment's; as it has in the learner
                torch.set_num_threads(1)
            pipe.send(None)
            with threadpool_limits(1, "blas"):
                _obey(shard, channel, pipe)
        except EnvError as error:
            pipe.send(error)
        finally:
            if shard:
                shard.close()


def _obey(shard: Shard, channel: _Channel, pipe: Connection) -> None:
    queue, crowding, taken = channel.queue(), channel.crowding(), 0
    while channel.ordered.wait(crowding):
        order = queue[taken % _QUEUE_LENGTH]
        taken += 1
        if order == _CLOSE:
            return
        if order == _CALL:
            pipe.send_bytes(_answer(shard, *pipe.recv()))
        else:
            shard.steppers[order].step()
            channel.stepped[order].post()


def _answer(shard: Shard, method: str, arguments: tuple[Any, ...]) -> bytes:
    result = getattr(shard, method)(*arguments)
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        if method != "ask":
            raise
        return pickle.dumps(dict.fromkeys(result, Failure(arguments[0].cannot_travel(error))))


def _die_with_parent(from_main_thread: bool) -> None:
    if sys.platform == "linux" and from_main_thread:
        # This works even when an environment is stuck in native code with the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
