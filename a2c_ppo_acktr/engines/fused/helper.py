"""A second thread. What it computes has the same bits as if the first had."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from a2c_ppo_acktr.engines.fused.arrays import BLOCK, Network
from a2c_ppo_acktr.engines.fused.binding import aligned_zeros

_Work = Callable[[int, int], None]  # on the rows from a start to a stop


class Helper:
    def __init__(self, network: Network) -> None:
        self.network = network._replace(activations=aligned_zeros(*network.activations.shape))
        self.submit = ThreadPoolExecutor(1, "helper").submit

    def share(self, ours: _Work, its: _Work, start: int, stop: int) -> None:
        """Offer it the later half of the blocks, and take them back if it has not begun."""
        middle = min(stop, start + -(-(stop - start) // (2 * BLOCK)) * BLOCK)
        job = self.submit(its, middle, stop)
        ours(start, middle)
        if job.cancel():
            ours(middle, stop)
        else:
            job.result()
