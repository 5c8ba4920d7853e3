"""Train on more rows than memory holds, from an encoded copy of them on disk."""

import hashlib
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.shuffling import shuffle_indices
from flashmlp.concurrency import prefetch_items
from flashmlp.errors import FlashMLPError
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.member import Member
from flashmlp.training.members.records import (
    OutOfCoreDataset,
    RecordBlock,
    find_training_indices,
    unpack_records,
    view_as_bytes,
)
from flashmlp.training.progress import ProgressCallback, ProgressRange, slice_progress_range

CHUNK_BYTES, MIN_CHUNK_ROW_COUNT, SEGMENTS_PER_CHUNK = 8_000_000, 2048, 256


@contextmanager
def spill_records(blocks: Iterable[RecordBlock], memory_bytes: int) -> Iterator[OutOfCoreDataset]:
    """The file has no name, so no other process can open it, and it is deleted however this one ends."""
    with tempfile.TemporaryFile(buffering=0, prefix="flashmlp-") as file:
        spill = SpillFile(file, blocks)
        # A member holds up to three chunks, and all members together a quarter of the memory.
        max_concurrency = max(2, memory_bytes // (12 * CHUNK_BYTES))
        create_runner = partial(StreamingStepRunner, spill)
        yield OutOfCoreDataset(create_runner, spill.row_count, spill.skipped_row_count, spill.digest, max_concurrency)


class SpillFile:
    """Records in a file. A chunk consists of evenly spaced segments, so it is a fair sample even of a sorted table."""

    def __init__(self, file: Any, blocks: Iterable[RecordBlock]) -> None:
        self._file, self._lock = file, threading.Lock()
        self.row_count = self.skipped_row_count = 0
        digest = hashlib.sha256()
        for block_index, (records, skipped_row_count) in enumerate(blocks):
            permutation = np.random.default_rng(block_index).permutation(len(records))
            content = view_as_bytes(records)[permutation].view(np.uint8)
            self._write_bytes(content)
            digest.update(content.data)
            self.row_count += len(records)
            self.skipped_row_count += skipped_row_count
            self._dtype = records.dtype
        self.digest = digest.hexdigest()
        self.chunk_count = -(-self.row_count // max(MIN_CHUNK_ROW_COUNT, CHUNK_BYTES // self._dtype.itemsize))

    def read_chunk(self, chunk_index: int) -> Array:
        segment_count, row_bytes = SEGMENTS_PER_CHUNK * self.chunk_count, self._dtype.itemsize
        segments = [
            (self.row_count * index // segment_count, self.row_count * (index + 1) // segment_count)
            for index in range(chunk_index, segment_count, self.chunk_count)
        ]
        records = np.empty(sum(stop - start for start, stop in segments), self._dtype)
        unfilled = records.view(np.uint8)
        with self._lock:
            for start, stop in segments:
                self._file.seek(start * row_bytes)
                unfilled = unfilled[self._file.readinto(unfilled[: (stop - start) * row_bytes]) :]
        assert not len(unfilled)
        return records

    def _write_bytes(self, content: Array) -> None:
        try:
            while len(content):
                content = content[self._file.write(content) :]
        except OSError as error:
            raise FlashMLPError(
                f"Can't write the encoded table to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR to another directory."
            ) from None


@dataclass
class StreamingStepRunner:
    """Every visit to a chunk has the same number of steps, so a step's index alone determines its rows."""

    spill: SpillFile
    member: Member
    report_progress: ProgressCallback

    def run_steps(self, step_count: int, progress_range: ProgressRange) -> list[list[float]]:
        member, spec, first_step = self.member, self.member.spec, self.member.step_count
        rows_per_chunk = min(spec.training_row_count, self.spill.row_count) / self.spill.chunk_count
        steps_per_visit = max(1, int(rows_per_chunk / spec.batch_size))
        visit_indices = range(first_step // steps_per_visit, -(-(first_step + step_count) // steps_per_visit))
        loss_sum = 0.0
        with closing(prefetch_items(map(self._load_chunk, visit_indices))) as chunks:
            for visit_index, (dataset, row_indices) in zip(visit_indices, chunks, strict=True):
                if not len(row_indices):
                    continue
                visit_start = visit_index * steps_per_visit - first_step  # Relative to this call, as are the next two.
                start, stop = max(0, visit_start), min(step_count, visit_start + steps_per_visit)
                batches = np.resize(row_indices, (steps_per_visit, spec.batch_size))
                batches = batches[start - visit_start : stop - visit_start].reshape(1, -1)
                visit_range = slice_progress_range(progress_range, start, stop, step_count)
                member.optimizer.replace_dataset(dataset)
                loss_sum += (stop - start) * member.optimizer.run_batches(batches, visit_range, self.report_progress)[0]
        member.optimizer.replace_dataset(member.dataset)  # Releases the last chunk.
        member.step_count += step_count
        return [[loss_sum / step_count]]

    def _load_chunk(self, visit_index: int) -> tuple[Dataset, Array]:
        """Return the chunk's rows, and the shuffled indices of those that the member trains on."""
        spec, seed = self.member.spec, self.member.optimizer.seed
        epoch, position = divmod(visit_index, self.spill.chunk_count)
        chunk_order = shuffle_indices(np.arange(self.spill.chunk_count), seed, epoch, 1)[0]
        records = self.spill.read_chunk(int(chunk_order[position]))
        row_indices = shuffle_indices(find_training_indices(records, spec.fold_index), seed + 1, visit_index, 1)[0]
        return spec.candidate.standardize_targets(unpack_records(records)), row_indices
