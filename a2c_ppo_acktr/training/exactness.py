"""Observes whether a resume is exact, by comparing its updates with the process before it.

A resume computes again the updates between its checkpoint and the crash. Every update leaves a
digest in ``digests.bin``, so the two processes' results can be compared.
"""

import os
import struct
import zlib
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import UpdateResult
from a2c_ppo_acktr.runs.files import write_json, writing
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.ownership import DIGESTS_HEADER
from a2c_ppo_acktr.training.trainer import Trainer

# An update's number, the update at which its process began, and its digest.
_ENTRY = struct.Struct("<qqI")
_ENTRIES = 4096  # the file is a ring
_METRICS = ("value_loss", "policy_loss", "entropy", "grad_norm")  # the user's may hold times
_SMALL_BIAS = 32  # values; those of the last layers
_UNPROVEN = "too few updates were computed twice to show that the resume is exact"


@dataclass
class Verdict:
    """What is known of a resume before it trains. Each list holds causes."""

    differences: list[str] = field(default_factory=list)  # the result does differ
    doubts: list[str] = field(default_factory=list)  # it may differ later, even if updates match
    rounding: list[str] = field(default_factory=list)  # it may differ, and updates would show that
    matches_needed: int = 0

    def record(self, matches: int = 0) -> dict[str, Any]:
        """Return ``exact`` and ``inexact_because`` for ``run.json``, given the matching updates."""
        causes = self.differences + self.doubts
        if self.differences:
            return {"exact": False, "inexact_because": causes + self.rounding}
        if matches < max(self.matches_needed, bool(self.rounding)):
            causes += [*self.rounding, _UNPROVEN]
        return {"exact": None if causes else True, "inexact_because": causes}


class Exactness:
    """Writes each update's digest, and keeps the latest resume's record in ``run.json`` true."""

    def __init__(
        self, folder: RunFolder, manifest: dict[str, Any], verdict: Verdict | None, trainer: Trainer
    ) -> None:
        """``verdict`` is None for a new run."""
        self._folder, self._manifest, self._verdict = folder, manifest, verdict
        self._began, self._matches, updates = trainer.updates or -1, 0, trainer.updates
        # Hashing all the weights would cost too much. Any difference soon reaches the biases.
        weights = (each for policy in trainer.policies.values() for each in policy.parameters())
        self._samples = [each for each in weights if each.dim() == 1 and len(each) <= _SMALL_BIAS]
        with writing(folder.digests):
            self._file = os.open(folder.digests, os.O_RDWR | os.O_CREAT, 0o666)
            os.pwrite(self._file, DIGESTS_HEADER, 0)
        data = os.pread(self._file, _ENTRIES * _ENTRY.size, len(DIGESTS_HEADER))
        entries = _ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size])
        # A process that began at this same checkpoint would have lost the same state.
        self._earlier = {
            number: digest for number, began, digest in entries if began < updates < number
        }

    def observe(self, update: UpdateResult) -> None:
        """Compare the update with the earlier process's, or else record it."""
        numbers = array("d", [update.metrics.get(name, 0.0) for name in _METRICS])
        numbers.append(update.env_steps)
        for sample in self._samples:
            numbers.extend(sample.tolist())
        digest = zlib.crc32(numbers)
        if update.update in self._earlier:
            self._compare(update.update, digest)
            return
        place = len(DIGESTS_HEADER) + update.update % _ENTRIES * _ENTRY.size
        with suppress(OSError):  # on a full disk, the logs will say so
            os.pwrite(self._file, _ENTRY.pack(update.update, self._began, digest), place)

    def close(self) -> None:
        os.close(self._file)

    def _compare(self, number: int, digest: int) -> None:
        verdict, is_same = self._verdict, self._earlier.pop(number) == digest
        if verdict is None or verdict.differences:
            return
        self._matches += is_same
        if not is_same:
            cause = f"update {number:,} gave another result than before the resume"
            if not (verdict.doubts or verdict.rounding):
                cause += ", so some state is kept where no checkpoint reaches, or does not repeat"
            verdict.differences.append(cause)
            warn(f"The result differs from an unbroken run's: {cause}.")
        if not (is_same and self._earlier):
            self._manifest["resumes"][-1] |= verdict.record(self._matches)
            write_json(self._folder.manifest, self._manifest)
