"""Redistribute encoded partitions into shuffled shards, one or more for each worker thread."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.cluster.client import gather_results, wait_for_workers
from flashmlp.cluster.local_sgd import MIN_BATCH_SIZE, LocalSgdStepRunner, ShardSet
from flashmlp.training.members.records import OutOfCoreDataset, RecordBlock, view_as_bytes

MAX_SHARD_BYTES = 128_000_000


def distribute_records(client: Any, blocks: Sequence[Any]) -> OutOfCoreDataset:
    """`blocks` are futures of RecordBlocks.

    Every shard gets rows of every block, because replicas that have each seen one class do not average well.
    """
    block_sizes = gather_results(client, client.map(_measure_block, blocks))
    row_count, skipped_row_count, byte_count = np.sum(block_sizes, axis=0).tolist()
    thread_count = wait_for_workers(client)
    shards_per_thread = -(-byte_count // (thread_count * MAX_SHARD_BYTES))
    shard_count = max(1, min(thread_count * shards_per_thread, row_count // MIN_BATCH_SIZE))
    split_blocks = client.map(_split_block, blocks, range(len(blocks)), shard_count=shard_count)
    shard_parts = [client.map(_select_part, split_blocks, shard_index=index) for index in range(shard_count)]
    worker_addresses = [address for address, count in client.nthreads().items() for _ in range(count)] or [None]
    shards = [
        client.submit(
            _join_parts, parts, workers=worker_addresses[index % len(worker_addresses)], allow_other_workers=True
        )
        for index, parts in enumerate(shard_parts)
    ]
    del split_blocks, shard_parts  # Lets the workers free them.
    digest = "".join(gather_results(client, client.map(_compute_digest, shards)))
    create_runner = partial(LocalSgdStepRunner, ShardSet(client, shards, row_count, thread_count))
    return OutOfCoreDataset(create_runner, row_count, skipped_row_count, digest, max_concurrency=max(4, thread_count))


def _measure_block(block: RecordBlock) -> tuple[int, int, int]:
    return len(block.records), block.skipped_row_count, block.records.nbytes


def _split_block(block: RecordBlock, block_index: int, shard_count: int) -> list[Array]:
    records, order = block.records, np.random.default_rng(block_index).permutation(len(block.records))
    return [
        view_as_bytes(records)[order[(shard_index + block_index) % shard_count :: shard_count]].view(records.dtype)
        for shard_index in range(shard_count)
    ]


def _select_part(parts: list[Array], shard_index: int) -> Array:
    return parts[shard_index]


def _join_parts(parts: list[Array]) -> Array:
    rows = np.concatenate([view_as_bytes(part) for part in parts])
    return rows[np.random.default_rng(0).permutation(len(rows))].view(parts[0].dtype)


def _compute_digest(shard: Array) -> str:
    return hashlib.sha256(shard.view(np.uint8).data).hexdigest()
