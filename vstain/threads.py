"""Working ahead on threads, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_ahead(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    threads: int,
    prepare: Callable[[], object] | None = None,
) -> Generator[Result, None, None]:
    """`map` on threads, in order and only a few jobs ahead. Each thread first calls `prepare`."""
    pool = ThreadPoolExecutor(threads, initializer=prepare)
    waiting: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
