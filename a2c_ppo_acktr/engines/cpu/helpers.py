"""The threads that take shares of a program. They sleep unless there has just been work."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import torch

from a2c_ppo_acktr.engines.cpu.machine import this_machine

MOST_THREADS = 8
MAILBOX_BYTES = 128
_PATIENCE = 600_000  # looks at the mailbox before a helper sleeps, about 0.2 ms


class Helpers:
    """One program at a time may use them, while it holds ``lock``."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.mailboxes = torch.zeros(MOST_THREADS * MAILBOX_BYTES, dtype=torch.uint8, device="cpu")
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._serve: Callable[[int, int], None] = kind(this_machine().function("serve"))
        self._alarms: list[threading.Lock] = []  # locked, unless its helper is to wake up
        os.register_at_fork(after_in_child=self._alarms.clear)

    def wake(self, count: int) -> None:
        while len(self._alarms) < count:
            self._alarms.append(alarm := threading.Lock())
            mailbox = self.mailboxes.data_ptr() + MAILBOX_BYTES * len(self._alarms)
            threading.Thread(None, self._work, "helper", (alarm, mailbox), daemon=True).start()
        for alarm in self._alarms[:count]:
            if alarm.locked():
                alarm.release()

    def _work(self, alarm: threading.Lock, mailbox: int) -> None:
        torch.set_flush_denormal(True)  # as the thread that it helps does
        while alarm.acquire():
            self._serve(mailbox, _PATIENCE)


@functools.cache
def helpers() -> Helpers:
    return Helpers()
