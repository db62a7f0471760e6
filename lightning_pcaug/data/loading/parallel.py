"""A parallel map that needs no ``if __name__ == "__main__"`` guard in the calling script."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import batched

import torch

_CAN_FORK = sys.platform == "linux"
_CHUNKS_PER_WORKER = 4


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    max_workers: int,
    max_chunk_size: int = 16,
) -> Generator[Result]:
    """Yield ``function(item)`` in order. Closing the generator cancels the remaining work.

    Each worker runs at most four chunks ahead of the consumer, which bounds the memory in use.
    """
    worker_count = min(_count_cpus(), len(items), max_workers)
    if worker_count < 2:
        yield from map(function, items)
        return
    executor: Executor
    if _CAN_FORK and not multiprocessing.current_process().daemon:
        # The default start method, forkserver, would run the user's script again in each worker.
        context = multiprocessing.get_context("fork")
        executor = ProcessPoolExecutor(worker_count, context, _initialize_worker)
    else:
        executor = ThreadPoolExecutor(worker_count)
    # Large chunks save messages; small ones balance the load of uneven items.
    chunk_size = min(max_chunk_size, 1 + len(items) // (8 * worker_count))
    map_chunk, chunks = partial(_map_chunk, function), batched(items, chunk_size)
    try:
        for results in map_ahead(executor, map_chunk, chunks, _CHUNKS_PER_WORKER * worker_count):
            yield from results
    finally:
        executor.shutdown(cancel_futures=True)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, computed in advance unless ``thread_count`` is 0."""
    if thread_count == 0:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count, "pcaug-loader")
    try:
        yield from map_ahead(executor, function, items, 2 * thread_count)
    finally:
        # The garbage collector may run this on a worker, which cannot wait for itself.
        executor.shutdown(wait=False, cancel_futures=True)


def map_ahead[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, with at most ``buffer_size`` calls submitted ahead."""
    futures: deque[Future[Result]] = deque()
    for item in items:
        futures.append(executor.submit(function, item))
        if len(futures) > buffer_size:
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()


def _map_chunk[Item, Result](
    function: Callable[[Item], Result], chunk: Iterable[Item]
) -> list[Result]:
    return list(map(function, chunk))


def _count_cpus() -> int:
    if sys.platform == "linux":  # A job scheduler may grant only some of the machine's.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _initialize_worker() -> None:
    """Use one thread, leave SIGINT to the parent, and exit if the parent is killed."""
    torch.set_num_threads(1)  # OpenMP would wait for the parent's threads, which a fork lacks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
