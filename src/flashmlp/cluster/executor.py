"""The executor that trains whole members on Dask workers."""

import time
from collections.abc import Sequence
from typing import Any

from flashmlp.cluster.client import gather_results, poll_future, submit_value, wait_for_workers
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.checkpoint import Checkpoint
from flashmlp.training.members.rounds import train_member
from flashmlp.training.members.specs import MemberResult, MemberSpec
from flashmlp.training.progress import ProgressCallback


class DaskMemberExecutor:
    """A member depends only on its spec and the dataset, so its result is the same as in this process."""

    def __init__(self, client: Any, dataset: Dataset, checkpoint: Checkpoint | None) -> None:
        self._client, self._dataset_future, self._checkpoint = client, submit_value(client, dataset), checkpoint

    def train_members(
        self, specs: Sequence[MemberSpec], time_limit: float, report_progress: ProgressCallback
    ) -> list[MemberResult]:
        client, total_cost, start_time = self._client, sum(spec.cost for spec in specs), time.monotonic()
        thread_count = wait_for_workers(client)
        time_limit -= time.monotonic() - start_time
        futures = {
            spec: client.submit(
                train_member,
                spec,
                self._dataset_future,
                time_limit=time_limit * min(1.0, thread_count * spec.cost / total_cost),
                priority=-index,
                pure=False,
            )
            for index, spec in enumerate(specs)
        }
        results: dict[MemberSpec, MemberResult] = {}
        try:
            while futures:
                for spec in [spec for spec, future in futures.items() if future.done()]:
                    (results[spec],) = gather_results(client, [futures.pop(spec)])
                    if self._checkpoint:
                        self._checkpoint.save_result(spec, results[spec])
                report_progress(sum(spec.cost for spec in results) / total_cost)
                if futures:
                    poll_future(client, next(iter(futures.values())))
        finally:
            client.cancel(list(futures.values()))
        return [results[spec] for spec in specs]
