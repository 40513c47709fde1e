"""Runs a task for each shard, in this process or on Dask workers, and yields results in order.

The order matters because a singular design magnifies rounding errors: one process and a cluster
give the same atlas only if they add the shards' sums in the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from vortex_rs._core import checks
from vortex_rs.shards._shard import Shard

T = TypeVar("T")
# Wraps an iterable, given its length if that is known, and a label.
Progress = Callable[[Iterable[Any], int | None, str], Iterable[Any]]
# Gives `task(shard, *shared)` for each shard.
Mapper = Callable[[Callable[..., Any], Sequence[Shard], tuple[Any, ...]], Iterator[Any]]
_MAX_WORKERS = 1024


def no_progress(items: Iterable[T], length: int | None, label: str) -> Iterable[T]:
    return items


def _map_locally(
    task: Callable[..., T], shards: Sequence[Shard], shared: tuple[Any, ...]
) -> Iterator[T]:
    return (task(shard, *shared) for shard in shards)


@dataclass(frozen=True)
class Runner:
    progress: Progress
    mapper: Mapper

    def map(
        self, label: str, task: Callable[..., T], shards: Sequence[Shard], *shared: Any
    ) -> Iterable[T]:
        """Yields `task(shard, *shared)` for each shard.

        On a cluster, a task gets a copy of `shared`, and runs again if its worker dies.
        """
        return self.progress(self.mapper(task, shards, shared), len(shards), label)


@contextmanager
def open_runner(
    scheduler: str | None, workers: int | None, progress: Progress | None
) -> Iterator[Runner]:
    if scheduler is None and workers is None:
        yield Runner(progress or no_progress, _map_locally)
        return
    if scheduler is not None and workers is not None:
        raise ValueError("give scheduler or workers, not both")
    count = None if workers is None else checks.integer("workers", workers, 1, _MAX_WORKERS)
    from vortex_rs.shards._dask import connect

    with connect(scheduler, count) as cluster:
        yield Runner(progress or no_progress, cluster.map)
