"""Runs a task for each shard, here or on Dask workers, and merges the results."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from vortex_rs import _checks
from vortex_rs._extras import needs
from vortex_rs._threads import get_num_threads
from vortex_rs.shards._errors import ShardError
from vortex_rs.shards._shard import Shard

T = TypeVar("T")
# Wraps an iterable, given its length if that is known, and a label.
Progress = Callable[[Iterable[Any], int | None, str], Iterable[Any]]
_MAX_WORKERS = 1024


def silent(items: Iterable[T], length: int | None, label: str) -> Iterable[T]:
    return items


@dataclass(frozen=True)
class Runner:
    progress: Progress
    client: Any = None

    def reduce(
        self,
        label: str,
        task: Callable[..., T],
        shards: Sequence[Shard],
        merge: Callable[[T, T], T],
        *shared: Any,
    ) -> T:
        """Merges `task(shard, *shared)` over the shards. Neither function may change its inputs."""
        if self.client is None:
            results = (task(shard, *shared) for shard in shards)
            shown: Iterable[T] = self.progress(results, len(shards), label)
            return _in_a_tree(merge, shown)
        from distributed import KilledWorker, as_completed

        # As a task's result, and not scattered, so that it can be made again if its worker dies.
        common = self.client.submit(functools.partial(tuple, shared), pure=False)
        leaves = [
            self.client.submit(functools.partial(_call, task, shard), common, pure=False)
            for shard in shards
        ]
        paths = {future.key: shard.path for future, shard in zip(leaves, shards, strict=True)}
        finished = as_completed(leaves, loop=self.client.loop)
        root = _in_a_tree(functools.partial(self.client.submit, merge, pure=False), leaves)
        # So that workers can drop each result once it is merged.
        del leaves
        try:
            for future in self.progress(finished, len(shards), label):
                if future.status in ("error", "cancelled"):
                    future.result()
            result: T = root.result()
        except KilledWorker as error:
            where = paths.get(error.task, label)
            raise ShardError(f"{where}: every worker that tried it died") from error
        return result


def _in_a_tree(merge: Callable[[T, T], T], items: Iterable[T]) -> T:
    """Merges neighbours of equal size, holding few at a time.

    A singular design magnifies rounding, so one process and a cluster must merge in the same order.
    """
    stack: list[T] = []
    for count, item in enumerate(items, 1):
        stack.append(item)
        while count % 2 == 0:
            stack[-2:], count = [merge(*stack[-2:])], count // 2
    return functools.reduce(lambda later, earlier: merge(earlier, later), reversed(stack))


def _call(task: Callable[..., T], shard: Shard, shared: tuple[Any, ...]) -> T:
    return task(shard, *shared)


@contextmanager
def running(
    scheduler: str | None, workers: int | None, progress: Progress | None
) -> Iterator[Runner]:
    if scheduler is None and workers is None:
        yield Runner(progress or silent)
        return
    if scheduler is not None and workers is not None:
        raise ValueError("give scheduler or workers, not both")
    with needs("dask"):
        from distributed import Client, LocalCluster

    with ExitStack() as stack:
        if workers is not None:
            count = _checks.integer("workers", workers, 1, _MAX_WORKERS)
            cluster = LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                # Even with no dashboard there is a status server, which would be on port 8787.
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                # Dask would count mapped files as memory in use.
                memory_limit=0,
                silence_logs=logging.CRITICAL,
                env={"OMP_NUM_THREADS": str(max(1, get_num_threads() // count))},
            )
            scheduler = stack.enter_context(cluster).scheduler_address
        yield Runner(
            progress or silent, stack.enter_context(Client(scheduler, set_as_default=False))
        )
