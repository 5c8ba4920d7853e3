"""Read and encode a table of any size in batches."""

from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flashmlp.cli.terminal import format_count, format_list, print_notice, show_progress
from flashmlp.errors import TableError

if TYPE_CHECKING:
    from flashmlp.array_types import Array
    from flashmlp.cli.summaries import Summary
    from flashmlp.inference.tabular_model import TabularModel
    from flashmlp.tables import ReadOptions, Table

_BATCH_CELL_COUNT = 1_000_000


@dataclass
class BatchEncoder:
    """Encodes batches for `model`, and counts the out-of-distribution rows by column."""

    model: TabularModel
    job_count: int | None
    computes_contributions: bool = False
    row_count: int = 0
    out_of_distribution_counts: Counter[str] = field(default_factory=Counter)

    def read_batches(
        self, path: str, options: ReadOptions, verbatim_names: Iterable[str], shows_progress: bool = True
    ) -> Generator[Table]:
        from flashmlp.tables import estimate_row_count, read_batches

        input_count, output_count = len(self.model.schema.features), len(self.model.record.baseline_prediction)
        cells_per_row = input_count * output_count * 8 if self.computes_contributions else input_count + output_count
        batch_size = max(_BATCH_CELL_COUNT // cells_per_row, 64)
        verbatim = [*verbatim_names, *self.model.schema.verbatim_column_names]
        read_row_count, estimated_row_count = 0, None
        with show_progress("Predicting", shows_progress) as report_progress:
            for table in read_batches(path, options, batch_size, verbatim=verbatim):
                if not len(table):
                    raise TableError(f"There are no rows in {table.origin}.")
                if read_row_count and estimated_row_count is None:  # A table of one batch needs no estimate.
                    estimated_row_count = estimate_row_count(path, options)
                if estimated_row_count:
                    report_progress(min(read_row_count / estimated_row_count, 0.99))
                yield table
                read_row_count += len(table)

    @property
    def thread_count(self) -> int:
        from flashmlp.backends.thread_count import get_prediction_thread_count

        return get_prediction_thread_count(self.job_count, self.row_count)

    def encode_batch(self, table: Table) -> Array:
        self.row_count += len(table)
        self.out_of_distribution_counts.update(filter(None, self.model.schema.unfamiliar(table).tolist()))
        return self.model.schema.encode(table)

    def create_summary(self) -> Summary:
        counts = self.out_of_distribution_counts
        column_counts = dict(counts.most_common())
        return {"rows": self.row_count, "unfamiliar_rows": counts.total(), "unfamiliar_columns": column_counts}

    def print_out_of_distribution_notice(self) -> None:
        if counts := self.out_of_distribution_counts:
            columns = format_list([f"{name!r} ({count:,})" for name, count in counts.most_common()])
            rows = f"{counts.total():,} of {format_count(self.row_count, 'row')}"
            print_notice(f"Unfamiliar: {rows}, with values unlike any in training in {columns}.", "yellow")
