"""Copies the settings and the rows of ``progress.csv`` to trackers, without waiting for them.

``trackers.json`` holds each tracker's run id, and the last step that it was sent. So a resume sends
the rows that a crash kept back, and skips those that it repeats.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from a2c_ppo_acktr.core.errors import RunError, UsageError, missing_extra, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.ownership import SIGNATURE
from a2c_ppo_acktr.runs.tracker_clients import CLIENTS, Client, Row, TrackedRun

_SECONDS_BETWEEN_BATCHES = 2.0
_SECONDS_TO_START = 20.0
_SECONDS_TO_FINISH = 60.0


def require_trackers(names: Iterable[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise missing_extra(f"--tracker {name}", name)


class Trackers:
    """``earlier`` are the rows from before the checkpoint, which was at ``env_steps``."""

    def __init__(
        self,
        names: Iterable[str],
        folder: RunFolder,
        settings: Mapping[str, Any],
        env_steps: int,
        earlier: Sequence[Row],
    ) -> None:
        self._path, self._lock = folder.trackers, threading.Lock()
        self._records: dict[str, Any] = {}
        try:
            self._records = read_json(self._path, missing_ok=True)
        except UsageError:
            warn(f"{self._path} cannot be read, so each tracker gets a new run.")
        self._senders = []
        for name in names:
            record = self._records.get(name)
            record = record if isinstance(record, dict) else {}
            run = TrackedRun(folder.path, settings, env_steps, record.get("id"), record.get("sent"))
            self._senders.append(_Sender(name, run, earlier, partial(self._remember, name)))
        deadline = time.monotonic() + _SECONDS_TO_START
        for sender in self._senders:  # a login may ask questions, and imports would slow the run
            sender.opened.wait(deadline - time.monotonic())

    def add(self, row: Row) -> None:
        stamped = (time.time(), row)
        for sender in self._senders:
            if not sender.failed:
                sender.queue.append(stamped)

    def close(self, status: str) -> None:
        """``status`` is that of the summary."""
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for sender in self._senders:
            sender.status = status
            sender.closing.set()
        for sender in self._senders:
            sender.join(deadline - time.monotonic())
            if sender.is_alive():
                sender.give_up(f"it has not finished in {_SECONDS_TO_FINISH:.0f} s")

    def _remember(self, name: str, client: Client) -> None:
        with self._lock, suppress(RunError):  # the logs will say so, if the disk is full
            self._records[name] = {"id": client.run_id, "sent": client.sent}
            write_json(self._path, self._records | SIGNATURE)


class _Sender(threading.Thread):
    """All calls into one tracker's library: it may be slow, hang or raise."""

    def __init__(
        self, name: str, run: TrackedRun, earlier: Sequence[Row], remember: Callable[[Client], None]
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._tracked, self._remember = run, remember
        now = time.time()
        self.queue: deque[tuple[float, Row]] = deque((now, row) for row in earlier)
        self.opened, self.closing = threading.Event(), threading.Event()
        self.status, self.failed = "interrupted", False
        self.start()

    def run(self) -> None:
        client = None
        try:
            client = CLIENTS[self.name](self._tracked)
            self._remember(client)
            self.opened.set()
            is_last = False
            while not (is_last or self.failed):
                is_last = self.closing.wait(_SECONDS_BETWEEN_BATCHES)
                self._send(client)
        except Exception as error:
            self.give_up(f"{type(error).__name__}: {error}")
        self.opened.set()
        try:
            if client:
                self.closing.wait()
                client.close(self.status)
        except Exception as error:
            self.give_up(f"{type(error).__name__}: {error}")

    def _send(self, client: Client) -> None:
        taken = [self.queue.popleft() for _ in range(len(self.queue))]
        if batch := [(when, row) for when, row in taken if row["env_steps"] > client.sent]:
            client.send(batch)
            client.sent = int(batch[-1][1]["env_steps"])
            if not self.failed:  # or the run has ended, and the folder may be another's
                self._remember(client)

    def give_up(self, reason: str) -> None:
        if not self.failed:
            self.failed = True
            warn(
                f"--tracker {self.name} failed, and gets no more rows ({reason:.300}). Training "
                "does not depend on it: progress.csv has every row, and a resume sends the rest."
            )
