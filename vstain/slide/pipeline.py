"""Overlapping reading, inference and writing."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Read = TypeVar("Read")
Made = TypeVar("Made")


def overlap(
    items: Iterable[Item],
    read: Callable[[Item], Read],
    work: Callable[[Item, Read], Made],
    write: Callable[[Item, Made], None],
) -> None:
    """Run `work` in this thread, in order, while others read ahead of it and write behind it.

    Only a few items are held at a time. Writes that have started finish even if `work` raises.
    """
    depth = max(2, min(4, (os.cpu_count() or 1) // 4))
    with ThreadPoolExecutor(depth) as readers, ThreadPoolExecutor(depth) as writers:
        asked = ((item, readers.submit(read, item)) for item in items)
        reads = deque(islice(asked, depth))
        writes: deque[Future[None]] = deque()
        while reads:
            item, reading = reads.popleft()
            reads.extend(islice(asked, 1))
            writes.append(writers.submit(write, item, work(item, reading.result())))
            if len(writes) > depth:
                writes.popleft().result()
        for writing in writes:
            writing.result()
