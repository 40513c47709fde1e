"""Runs tasks on a Dask cluster, in memory that does not grow with their number."""

import collections
import functools
import itertools
import logging
import multiprocessing.resource_tracker
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from vortex_rs._core.extras import needs
from vortex_rs._core.threads import get_num_threads
from vortex_rs._core.warn import warn
from vortex_rs.shards._errors import ShardError
from vortex_rs.shards._shard import Shard

with needs("dask"):
    import dask.config
    from distributed import Client, KilledWorker, LocalCluster
    from distributed.comm.addressing import get_address_host

T = TypeVar("T")
# How many tasks are submitted at a time, for each thread of the cluster.
_TASKS_PER_THREAD = 3
# Dask logs a traceback for errors that are also raised here, so its loggers are silenced. These are
# the loggers whose level Dask sets itself; its other loggers inherit a level from them.
_LOGGERS = ("distributed", "distributed.client", "distributed.gc", "tornado.application")


@dataclass(frozen=True)
class Cluster:
    client: Any
    address: str

    def map(
        self, task: Callable[..., T], shards: Sequence[Shard], shared: tuple[Any, ...]
    ) -> Iterator[T]:
        """Yields `task(shard, *shared)` for each shard, in order.

        A result stays in its worker's memory until its turn, so only a few tasks are submitted
        ahead.
        """
        waiting = iter(shards)
        out: collections.deque[tuple[Shard, Any]] = collections.deque()
        with self._connection():
            # Scattered data is lost if its worker dies, but a task's result is computed again.
            common = self.client.submit(functools.partial(tuple, shared), pure=False)
        for index in range(len(shards)):
            with self._connection():
                # The cluster may have gained workers.
                if index % 16 == 0:
                    window = _TASKS_PER_THREAD * max(1, sum(self.client.nthreads().values()))
                for shard in itertools.islice(waiting, max(0, window - len(out))):
                    call = functools.partial(_call, task, shard)
                    out.append((shard, self.client.submit(call, common, pure=False)))
                shard, future = out.popleft()
                try:
                    result = future.result()
                except KilledWorker as error:
                    raise ShardError(f"{shard.path}: every worker that tried it died") from error
            # Otherwise the future's `__del__` would release it, and could swallow a Ctrl-C.
            future.release()
            yield result

    @contextmanager
    def _connection(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise ConnectionError(f"the scheduler at {self.address} was lost") from error


def _call(task: Callable[..., T], shard: Shard, shared: tuple[Any, ...]) -> T:
    return task(shard, *shared)


@contextmanager
def connect(scheduler: str | None, workers: int | None) -> Iterator[Cluster]:
    """Connects to `scheduler`, or starts a local cluster of this many `workers`."""
    with ExitStack() as stack:
        for log in map(logging.getLogger, _LOGGERS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        if workers is not None:
            # Dask sets the variables again whenever it replaces a worker that died.
            stack.enter_context(_keeping_environment())
            with _keeping_environment(), _deferring_interrupts():
                scheduler = stack.enter_context(_local_cluster(workers)).scheduler_address
        elif isinstance(scheduler, str):
            _check_address(scheduler)
        try:
            client = stack.enter_context(Client(scheduler, set_as_default=False))
        except OSError as error:
            raise ConnectionError(f"no scheduler answers at {scheduler}: {error}") from error
        if not client.nthreads():
            warn(f"the scheduler at {scheduler} has no workers yet, so this waits for one")
        yield Cluster(client, str(scheduler))


def _check_address(address: str) -> None:
    """Given a malformed address, Dask's client hangs for a minute and prints a traceback."""
    try:
        # A WebSocket's address may have a path, which `get_address_host` cannot parse.
        if not address.startswith(("ws://", "wss://")):
            get_address_host(address)
    except ValueError as error:
        raise ValueError(f"scheduler is {address!r}, which is no address: {error}") from error


def _local_cluster(count: int) -> Any:
    return LocalCluster(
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


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """Restores variables such as OMP_NUM_THREADS, which Dask sets here for its workers."""
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Blocks SIGINT while workers start, so that they inherit the block.

    Ctrl-C goes to every process of a terminal, and each worker would otherwise print a traceback.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    # Spawning the first worker would start the resource tracker, which unblocks the signal.
    multiprocessing.resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
