"""Copies the settings and the rows of ``progress.csv`` to trackers, without waiting for them.

``trackers.json`` holds each tracker's run id, and the last step that it was sent. So a resume sends
the rows that a crash kept back, and skips those that it repeats. It also holds a checksum of the
last row. If a resume repeats that row with other values, the tracker gets a new run with all rows,
since neither W&B nor MLflow can take a value back.
"""

import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from a2c_ppo_acktr.core.errors import RunError, missing_extra, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.ownership import SIGNATURE
from a2c_ppo_acktr.runs.tracker_clients import (
    CLIENTS,
    SECONDS_TO_FINISH,
    SUPERSEDED,
    Client,
    Row,
    TrackedRun,
)

_SECONDS_BETWEEN_BATCHES = 2.0
_SECONDS_TO_START = 20.0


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
        self._records = read_json(self._path, missing_ok=True)
        self._senders = []
        for name in names:
            record = self._records.get(name, {})
            run = TrackedRun(folder.path, settings, env_steps, record.get("id"), record.get("sent"))
            remember = partial(self._remember, name)
            self._senders.append(_Sender(name, run, earlier, record.get("last_row"), remember))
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
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for sender in self._senders:
            sender.status = status
            sender.closing.set()
        for sender in self._senders:
            sender.join(deadline - time.monotonic())
            if sender.is_alive():
                sender.give_up(f"it has not finished in {SECONDS_TO_FINISH:.0f} s")

    def _remember(self, name: str, record: dict[str, Any]) -> None:
        with self._lock, suppress(RunError):  # the logs will say so, if the disk is full
            self._records[name] = record
            write_json(self._path, self._records | SIGNATURE)


def _checksum(row: Row) -> list[int]:
    """Return a row's step, and a checksum of its values other than times."""
    values = sorted((name, float(value)) for name, value in row.items() if "second" not in name)
    return [int(row["env_steps"]), zlib.crc32(ascii(values).encode())]


class _Sender(threading.Thread):
    """Makes all calls into one tracker's library, which may be slow, hang or raise."""

    def __init__(
        self,
        name: str,
        run: TrackedRun,
        earlier: Sequence[Row],
        last_row: list[int] | None,
        remember: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._tracked, self._last_row, self._remember = run, last_row, remember
        self._client: Client | None = None
        now = time.time()
        self.queue: deque[tuple[float, Row]] = deque((now, row) for row in earlier)
        self.opened, self.closing = threading.Event(), threading.Event()
        self.status, self.failed = "interrupted", False
        self.start()

    def run(self) -> None:
        try:
            client = self._open(self._tracked)
            self.opened.set()
            if self._last_row and client.sent > self._tracked.env_steps:
                client = self._await_repeat(client, self._last_row)
            is_last = False
            while not (is_last or self.failed):
                is_last = self.closing.wait(_SECONDS_BETWEEN_BATCHES)
                self._send(client)
        except Exception as error:
            self.give_up(f"{type(error).__name__}: {error}")
        self.opened.set()
        try:
            if self._client:
                self.closing.wait()
                self._client.close(self.status)
        except Exception as error:
            self.give_up(f"{type(error).__name__}: {error}")

    def _open(self, run: TrackedRun) -> Client:
        self._client = client = CLIENTS[self.name](run)
        self._record(client)
        return client

    def _await_repeat(self, client: Client, last_row: list[int]) -> Client:
        """Wait until training repeats the last row that was sent. Return the client to use."""
        while not (self.queue and self.queue[-1][1]["env_steps"] >= last_row[0]):
            if self.closing.wait(_SECONDS_BETWEEN_BATCHES):
                break
        rows = [row for _, row in self.queue.copy()]
        is_decided = self.status == "finished" or any(r["env_steps"] >= last_row[0] for r in rows)
        if not is_decided or last_row in map(_checksum, rows):
            return client
        self._client = self._last_row = None
        client.close(SUPERSEDED)
        warn(f"--tracker {self.name} has values that the resume did not repeat. It gets a new run.")
        return self._open(self._tracked._replace(run_id=None, sent=None))

    def _send(self, client: Client) -> None:
        taken = [self.queue.popleft() for _ in range(len(self.queue))]
        if batch := [(when, row) for when, row in taken if row["env_steps"] > client.sent]:
            self._last_row = _checksum(batch[-1][1])
            self._record(client)  # first, since a crash may come just after the rows have gone
            client.send(batch)
            client.sent = self._last_row[0]
            self._record(client)

    def _record(self, client: Client) -> None:
        if not self.failed:  # or the run has ended, and the folder may be another's
            self._remember({"id": client.run_id, "sent": client.sent, "last_row": self._last_row})

    def give_up(self, reason: str) -> None:
        if not self.failed:
            self.failed = True
            warn(
                f"--tracker {self.name} failed, and gets no more rows ({reason:.300}). Training "
                "does not depend on it: progress.csv has every row, and a resume sends the rest."
            )
