"""Connect to a scheduler, and wait for its results without blocking forever."""

import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from flashmlp.errors import FlashMLPError, create_missing_extra_error

CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 60  # Long enough for a killed worker to restart.
POLL_SECONDS = 0.2


@contextmanager
def open_client(cluster: Any) -> Iterator[Any]:
    """Yield a Client for `cluster`, which is an address or a Client. For None, yield the current one or None."""
    try:
        import distributed
    except ImportError:
        raise create_missing_extra_error("Training on a cluster needs Dask", "dask") from None
    if cluster is None:
        with suppress(ValueError):
            cluster = distributed.get_client()
    if isinstance(cluster, distributed.Client | None):
        if cluster and cluster.status != "running":
            raise FlashMLPError(f"The Dask client is {cluster.status}. Connect a new one.")
        yield cluster
        return
    if not (isinstance(cluster, str) and cluster):
        raise FlashMLPError(f"cluster must be a scheduler's address or a Dask Client, not {cluster!r}.")
    try:
        client = distributed.Client(cluster, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = "no Dask scheduler answers there" if isinstance(error, OSError) else "that is not an address"
        raise FlashMLPError(f"Can't reach {cluster}: {cause}. Pass the address that 'dask scheduler' prints.") from None
    with client:
        yield client


def wait_for_workers(client: Any) -> int:
    """Return the total number of worker threads, once it is not zero."""
    deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
    while not (thread_count := sum(client.nthreads().values())):
        if time.monotonic() > deadline:
            raise FlashMLPError(f"The cluster has no workers. Start one with 'dask worker {client.scheduler.address}'.")
        time.sleep(POLL_SECONDS)
    return int(thread_count)


def submit_value(client: Any, value: Any) -> Any:
    """Return a future of `value`. Unlike scattered data it outlives any worker, because the scheduler keeps a copy."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(lambda: value, pure=False)


def poll_future(client: Any, future: Any) -> None:
    """Wait up to POLL_SECONDS for `future`, and raise if the cluster has lost all its workers."""
    try:
        future.exception(timeout=POLL_SECONDS)
    except TimeoutError:
        with suppress(OSError):  # A lost scheduler cancels the future.
            wait_for_workers(client)
    except CancelledError:
        pass


def gather_results(client: Any, futures: Sequence[Any]) -> list[Any]:
    """Dask recomputes whatever a lost worker held or was running."""
    from distributed import KilledWorker

    try:
        for future in futures:
            while not future.done():
                poll_future(client, future)
        return list(client.gather(futures))
    except KilledWorker:
        raise FlashMLPError("Workers keep dying on one task. Give them more memory, or smaller partitions.") from None
    except (CancelledError, ConnectionError) as error:
        raise FlashMLPError("The Dask scheduler was lost, or cancelled the work. Start it, and fit again.") from error
