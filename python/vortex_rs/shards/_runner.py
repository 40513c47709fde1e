"""Runs a task for each shard, here or on Dask workers, and gives the results in order.

A singular design magnifies rounding, so one process and a cluster must add them up alike.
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
        """`task(shard, *shared)` for each shard. It may be run twice, or on a copy of `shared`."""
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
