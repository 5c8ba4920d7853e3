"""What `Network` and the MLP estimators share: one network on a numeric matrix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from flashmlp.array_types import Array
from flashmlp.backends.base import NotFiniteError, is_all_finite, is_sparse
from flashmlp.backends.thread_count import get_prediction_thread_count, get_thread_count
from flashmlp.errors import FlashMLPError
from flashmlp.estimators.array_explanations import create_array_context
from flashmlp.estimators.base import Estimator
from flashmlp.explain import ExplanationContext
from flashmlp.export import export_model
from flashmlp.files import PathLike
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.model_file.networks import decode_network
from flashmlp.inference.summaries import compute_sampled_sketch
from flashmlp.model.architecture import INPUT_LAYER
from flashmlp.tables.tasks import Decision

_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


class ArrayEstimator(Estimator):
    def activations(self, X: Any) -> dict[str, Array]:
        """Return every layer's output by name; "output" is the logits."""
        network, x = self._get_network(), self._validate_inputs(X)
        names = [name for name in network.architecture.layer_widths if name != INPUT_LAYER]
        return network.compute_layer_outputs(x, names, get_thread_count(self.n_jobs))

    def hidden_features(self, X: Any) -> Array:
        """Return the learned representation, which is the input of the output layer."""
        network = self._get_network()
        name = network.architecture.feature_layer_name
        x = self._validate_dense_inputs(X) if name == INPUT_LAYER else self._validate_inputs(X)
        return network.compute_layer_outputs(x, [name], get_thread_count(self.n_jobs))[name]

    def jacobian(self, X: Any) -> Array:
        """Return the derivative of each prediction or probability by each input: (rows, outputs, inputs)."""
        return self._get_network().compute_jacobian(self._validate_dense_inputs(X), get_thread_count(self.n_jobs))

    def predict_distribution(self, X: Any) -> dict[str, Array]:
        """For the loss "gaussian", return the "mean" and "std" of each target.

        For "mixture", return those of each component, as (rows, targets, components), and the components' "weights".
        """
        network, x, thread_count = self._get_network(), self._validate_inputs(X), get_thread_count(self.n_jobs)
        loss, output_count = network.architecture.loss, network.architecture.output_count
        if not loss.distribution_parameters:
            raise FlashMLPError(f"The loss {loss.name} does not predict a distribution; use gaussian or mixture.")
        return {
            name: loss.reshape_distribution_parameter(name, network.compute_output(x, name, thread_count), output_count)
            for name in loss.distribution_parameters
        }

    def summary(self) -> str:
        """Return a table of the layers with their widths and parameter counts."""
        return self._get_network().architecture.format_summary()

    def export(self, path: PathLike) -> dict[Path, int]:
        check_is_fitted(self)
        return export_model(self._get_network(), path, self._get_decision())

    def view(self, X: Any, y: Any = None) -> ExplanationContext:
        network, x = self._get_network(), self._validate_inputs(X)
        return create_array_context(network, self._get_decision(), self.__dict__, x, y, get_thread_count(self.n_jobs))

    def _get_network(self) -> FittedNetwork:
        raise NotImplementedError

    def _get_decision(self) -> Decision:
        """Return the operation that is equivalent to the last step of `predict`."""
        raise NotImplementedError

    def _compute_outputs(self, X: Any) -> Array:
        network, x = self._get_network(), self._validate_inputs(X)
        return network.predict(x, get_prediction_thread_count(self.n_jobs, x.shape[0], network.parameter_bytes))

    def _validate_inputs(self, X: Any, *, reset: bool = False) -> Any:
        """Return X as a float matrix. The kernels check that a dense one is finite as they read it."""
        is_float_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype in _FLOAT_DTYPES and X.size > 0
        attributes = self.__dict__
        if is_float_matrix and reset:
            attributes["n_features_in_"] = X.shape[1]
            attributes.pop("feature_names_in_", None)
        # scikit-learn's validation takes far longer than the prediction of one row.
        if is_float_matrix and X.shape[1] == attributes.get("n_features_in_") and "feature_names_in_" not in attributes:
            return X
        formats = {"accept_sparse": ["csr", "csc"], "dtype": _FLOAT_DTYPES}
        return validate_data(self, X, reset=reset, ensure_all_finite=is_sparse(X), **formats)

    def _validate_dense_inputs(self, X: Any) -> Array:
        x = self._validate_inputs(X)
        dense: Array = x.toarray() if is_sparse(x) else x
        return dense

    def _validate_training_inputs(self, X: Any, *, reset: bool) -> Any:
        x = self._validate_inputs(X, reset=reset)
        if is_sparse(x):
            x = x.tocsr()
        elif not is_all_finite(x):
            raise NotFiniteError(x.dtype)
        if reset:
            self._training_sketch = compute_sampled_sketch(x)
        return x


def decode_checked_network(estimator: ArrayEstimator, stored: Mapping[str, Any], arrays: ArrayDict) -> FittedNetwork:
    """Decode the network of a model file, and check it against the classes that the file gave `estimator`."""
    network, classes = decode_network(stored, arrays), estimator.__dict__.get("classes_")
    output_count = network.architecture.output_count
    if classes is not None and len(classes) not in (output_count, max(2, output_count)):
        raise FlashMLPError("its classes don't match its outputs.")
    return network
