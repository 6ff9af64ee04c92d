"""Derives independent seeds from the run's one."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What a seed is for. The numbers are part of every result: never change them."""

    ENVIRONMENT = 0
    WEIGHTS = 1
    NOISE = 2
    MINIBATCHES = 3
    EVALUATION = 4
    RESTART = 5
    RECORDING = 6
    DISCRIMINATOR = 7
    IMITATION = 8
    GROUP = 9
    SUBSET = 10
    RANK = 11
    PLUGIN = 12
    UPDATE = 13
    CALLBACK = 14
    OPPONENT_POOL = 19
    HELD_OUT = 20  # for a policy that evaluation's own seeds may have chosen


def derive_seed(seed: int, stream: Stream, index: int = 0) -> int:
    """Return a 31-bit seed, which every simulator accepts.

    Unlike ``seed + index``, it gives runs with neighbouring seeds no environment in common.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), index))
    return int(sequence.generate_state(1)[0]) >> 1
