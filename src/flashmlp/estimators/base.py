"""What every estimator offers: saving, pickling, exporting and explaining. docs/explain.md describes the last."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from flashmlp import explain
from flashmlp.backends.base import is_sparse
from flashmlp.errors import FlashMLPError
from flashmlp.estimators import persistence
from flashmlp.files import PathLike


class Estimator(BaseEstimator):
    n_jobs: int | None
    _codec: ClassVar[persistence.StateCodec]

    def save(self, path: PathLike) -> None:
        """Write the model to one file, which `flashmlp.load` reads. The optimizer's state is left out."""
        check_is_fitted(self)
        persistence.save_estimator(self, path)

    def export(self, path: PathLike) -> dict[Path, int]:
        """Write a .onnx file, or a .c file and its header, and return the size of each in bytes."""
        raise NotImplementedError

    def view(self, X: Any, y: Any = None) -> explain.ExplanationContext:
        """Return the model with these rows, as the functions of `flashmlp.explain.plots` take it."""
        raise NotImplementedError

    def importance(self, X: Any, y: Any) -> dict[str, float]:
        """Return, largest first, the increase in log loss or the decrease in R^2 when each column is permuted."""
        return explain.compute_importance(self.view(X, y))

    def partial_dependence(self, X: Any, column: str | int) -> explain.Dependence:
        """Return the mean prediction over the rows of X at each value of `column`, a name or a position."""
        return explain.compute_partial_dependence(self.view(X), column)

    def contributions(self, X: Any, background: Any = None) -> explain.Contributions:
        """Return each column's part of the difference between each prediction and that for a background row.

        That row is the median of `background`. By default it is the median of the training rows for a tabular
        estimator, and that of X for the others.
        """
        context = self.view(X)
        model = context.model if background is None else self.view(background).get_model_with_background()
        if not model.record.background_row:
            if context.x.shape[0] < 2:
                raise FlashMLPError("One row has nothing to be compared with: pass some training rows as background.")
            model = context.get_model_with_background()
        x = context.x.toarray() if is_sparse(context.x) else context.x
        return explain.compute_contributions(model, x, context.thread_count)

    def diagnose(self, X: Any, y: Any) -> list[explain.Finding]:
        """Return the problems of the training, if any. Rows that the model has not seen also reveal overfitting."""
        return explain.diagnose_training(self.view(X, y), self.get_params(deep=False))

    def report(self, path: PathLike, X: Any, y: Any) -> None:
        """Write one HTML file with the scores on these rows, what the model learned, and the diagnosis."""
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
            raise FlashMLPError("A report's name ends in .html. In Python it comes first: report('report.html', X, y).")
        explain.write_report(path, self.view(X, y), self.get_params(deep=False))

    def __getstate__(self) -> dict[str, Any]:
        return persistence.create_pickle_state(self, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        persistence.restore_pickle_state(self, state)

    def __copy__(self) -> Self:
        # The default would encode and decode the whole model, through the two methods above.
        duplicate = type(self).__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate

    def _store_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})


@contextmanager
def restore_attributes_on_error(estimator: Estimator) -> Iterator[None]:
    """A fit that raises leaves the attributes of an earlier fit as they were."""
    attributes = estimator.__dict__.copy()
    try:
        yield
    except Exception:
        estimator.__dict__.clear()
        estimator.__dict__.update(attributes)
        raise
