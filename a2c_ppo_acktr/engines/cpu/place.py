"""The fifth pass: packs the temporary buffers into one block, so that they stay in the cache."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from a2c_ppo_acktr.engines.cpu.schedule import Assignment

_LINE = 64  # bytes; no two buffers share one, or two threads would fight over it


def place(
    tasks: Sequence[Assignment], sizes: Sequence[int], kept: Collection[int]
) -> tuple[dict[int, int], int]:
    """Return each temporary's offset, and the size of the block.

    A buffer takes the memory that its thread freed last. Its tasks are made to wait for those of
    the buffer that was there before.
    """
    users: dict[int, list[int]] = defaultdict(list)
    for number, task in enumerate(tasks):
        for buffer in {ref.buffer for ref, _ in task.call.refs} - set(kept):
            users[buffer].append(number)
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, numbers in sorted(users.items()):
        starting[numbers[0]].append(buffer)
        ending[numbers[-1]].append(buffer)

    def lines(buffer: int) -> int:
        return -(-sizes[buffer] // _LINE) | 1  # odd, so that buffers fall in different cache sets

    offsets: dict[int, int] = {}
    free: dict[tuple[int, int], list[int]] = defaultdict(list)  # buffers, by thread and size
    top = 0
    for number, task in enumerate(tasks):
        for buffer in starting[number]:
            if vacated := free[task.thread, lines(buffer)]:
                former = vacated.pop()
                offsets[buffer] = offsets[former]
                last_on_each_thread = {tasks[each].thread: each for each in users[former]}
                for user in users[buffer]:
                    tasks[user].after.extend(last_on_each_thread.values())
            else:
                offsets[buffer], top = top, top + _LINE * lines(buffer)
        for buffer in ending[number]:
            free[tasks[users[buffer][0]].thread, lines(buffer)].append(buffer)
    return offsets, top
