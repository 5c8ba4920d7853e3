"""The stored form of a tabular estimator."""

from collections.abc import Mapping
from typing import Any

from flashmlp.errors import FlashMLPError
from flashmlp.estimators.base import Estimator
from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.model_file.tabular_models import decode_tabular_model, encode_tabular_model
from flashmlp.tabular.columns import list_columns


class TabularCodec:
    def encode_options(self, options: dict[str, Any]) -> dict[str, Any]:
        # JSON has no set or pandas Index, and the machine that trained a model is no part of it.
        column_lists = {name: list_columns(name, options.get(name)) or None for name in ("categorical", "drop")}
        return options | column_lists | dict.fromkeys(("memory", "checkpoint", "cluster"))

    def encode_model(self, estimator: Estimator, arrays: ArrayDict) -> dict[str, Any]:
        return encode_tabular_model(estimator.model_, arrays)

    def restore_model(self, estimator: Estimator, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
        estimator.model_ = model = decode_tabular_model(stored, arrays)
        expected_shape = (len(model.task.output_names),) if model.task.predicts_probabilities else None
        if getattr(estimator.__dict__.get("classes_"), "shape", None) != expected_shape:
            raise FlashMLPError("its classes don't match its outputs.")

    def extract_state(
        self, estimator: Estimator, attributes: dict[str, Any], arrays: ArrayDict
    ) -> dict[str, Any] | None:
        if not isinstance(estimator.cluster, str):  # A Dask client cannot be pickled, but its address can.
            attributes["cluster"] = getattr(getattr(estimator.cluster, "scheduler", None), "address", None)
        return {"model": self.encode_model(estimator, arrays)} if attributes.pop("model_", None) else None

    def restore_state(self, estimator: Estimator, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
        estimator.model_ = decode_tabular_model(stored["model"], arrays)
