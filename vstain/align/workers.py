"""Running many small tensor jobs on all cores."""

from collections.abc import Callable, Generator, Iterable

import torch

from vstain.threads import Job, Result, map_ahead

_MOST_WORKERS = 8


def in_parallel(
    work: Callable[[Job], Result], jobs: Iterable[Job]
) -> Generator[Result, None, None]:
    """`map`, on as many threads as torch has, looking only a few jobs ahead.

    The tensors are too small for torch to share one among cores, so each job gets one core.
    """
    threads = torch.get_num_threads()
    try:
        yield from map_ahead(
            work, jobs, min(threads, _MOST_WORKERS), lambda: torch.set_num_threads(1)
        )
    finally:
        torch.set_num_threads(threads)
