"""The step runner for local SGD: replicas take steps on their own shards, and their parameters are averaged."""

import math
import pickle
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.shuffling import shuffle_indices
from flashmlp.cluster.client import gather_results
from flashmlp.training.members.member import Member
from flashmlp.training.members.records import find_training_indices, unpack_records, view_as_bytes
from flashmlp.training.members.specs import Candidate
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.progress import ProgressCallback, ProgressRange, slice_progress_range

MIN_BATCH_SIZE = 256  # The kernels are less efficient below it.
MAX_BATCH_GROWTH = 4  # Of the batch size summed over the replicas, relative to one machine's.
MAX_STEPS_BETWEEN_AVERAGES = 2000


class ShardSet(NamedTuple):
    client: Any
    shards: list[Any]  # Futures of shuffled records.
    row_count: int
    thread_count: int


class LocalSgdRound(NamedTuple):
    """One replica's steps between two averages. Workers keep no state, so any of them can run or repeat it."""

    candidate: Candidate
    fold_index: int
    optimizer: Optimizer
    step_count: int
    progress_range: ProgressRange
    row_count: int  # To read from a shard, including the rows of the member's own fold.


@dataclass
class LocalSgdStepRunner:
    shard_set: ShardSet
    member: Member
    report_progress: ProgressCallback

    def run_steps(self, step_count: int, progress_range: ProgressRange) -> list[list[float]]:
        """The replicas split a batch between them until it would get too small. Beyond that, they take fewer steps."""
        member, spec, shard_set = self.member, self.member.spec, self.shard_set
        min_batch_size = min(spec.batch_size, MIN_BATCH_SIZE)
        max_replica_count = MAX_BATCH_GROWTH * spec.batch_size // min_batch_size
        replica_count = min(shard_set.thread_count, len(shard_set.shards), max_replica_count)
        batch_size = max(min_batch_size, spec.batch_size // replica_count)
        steps_per_replica = max(1, round(step_count * spec.batch_size / (replica_count * batch_size)))
        round_count, loss_sum = -(-steps_per_replica // MAX_STEPS_BETWEEN_AVERAGES), 0.0
        for index in range(round_count):
            local_step_count = steps_per_replica * (index + 1) // round_count - steps_per_replica * index // round_count
            local_round = LocalSgdRound(
                spec.candidate,
                spec.fold_index,
                replace(member.optimizer, config=replace(member.optimizer.config, batch_size=batch_size)),
                local_step_count,
                slice_progress_range(progress_range, index, index + 1, round_count),
                math.ceil(local_step_count * batch_size * shard_set.row_count / spec.training_row_count),
            )
            round_index = member.round_count * round_count + index
            loss_sum += local_step_count * self._run_round(local_round, round_index, replica_count)
            self.report_progress(local_round.progress_range[1])
        member.step_count += step_count
        return [[loss_sum / steps_per_replica]]

    def _run_round(self, local_round: LocalSgdRound, round_index: int, replica_count: int) -> float:
        """Replace the member's parameters and optimizer slots by the replicas' means, and return their mean loss."""
        client, shards, optimizer = self.shard_set.client, self.shard_set.shards, self.member.optimizer
        # As bytes it is serialized once for all replicas, and the scheduler does not traverse it.
        serialized_round, futures = pickle.dumps(local_round), []
        for replica_index in range(replica_count):
            # The replicas cycle through the shards, and continue in each where the previous visit ended.
            position = self.member.spec.seed + round_index * replica_count + replica_index
            visit_index, shard_index = divmod(position, len(shards))
            arguments = replica_index, shards[shard_index], visit_index, serialized_round
            futures.append(client.submit(_run_replica, *arguments, pure=False))
        memories, losses, thresholds = zip(*gather_results(client, futures), strict=True)
        for buffer, replica_buffers in zip(_get_flat_memory(optimizer), zip(*memories, strict=True), strict=True):
            buffer[:] = np.mean(replica_buffers, axis=0)
        optimizer.step_count += local_round.step_count
        optimizer.low_precision_threshold = max(thresholds)
        return float(np.mean(losses))


def _run_replica(
    replica_index: int, shard: Array, visit_index: int, serialized_round: bytes
) -> tuple[list[Array], float, float]:
    local_round: LocalSgdRound = pickle.loads(serialized_round)
    optimizer = replace(local_round.optimizer, seed=local_round.optimizer.seed + replica_index)
    start = visit_index * local_round.row_count % len(shard)
    stop = start + local_round.row_count
    records = shard[start:stop]
    if stop > len(shard):
        records = view_as_bytes(shard)[np.arange(start, stop) % len(shard)].view(shard.dtype)
    training_indices, loss = find_training_indices(records, local_round.fold_index), 0.0
    if len(training_indices):
        row_indices = shuffle_indices(training_indices, optimizer.seed, optimizer.step_count, 1)
        row_indices = np.resize(row_indices, (1, local_round.step_count * optimizer.config.batch_size))
        optimizer.network.device = local_round.candidate.device
        optimizer.replace_dataset(local_round.candidate.standardize_targets(unpack_records(records)))
        loss = optimizer.run_batches(row_indices, local_round.progress_range)[0]
    return _get_flat_memory(optimizer), loss, optimizer.low_precision_threshold


def _get_flat_memory(optimizer: Optimizer) -> list[Array]:
    return [space.flat for space in optimizer.get_memory().values()]
