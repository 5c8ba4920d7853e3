"""The stored form of a Network."""

from collections.abc import Mapping
from typing import Any

from flashmlp.estimators.array_estimator import ArrayEstimator, decode_checked_network
from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.model_file.networks import decode_network, encode_network
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.optimizer_state import encode_optimizer, restore_optimizer


class NetworkCodec:
    def encode_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def encode_model(self, estimator: ArrayEstimator, arrays: ArrayDict) -> dict[str, Any]:
        return encode_network(estimator._get_network(), arrays)

    def restore_model(self, estimator: ArrayEstimator, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
        estimator._optimizer = Optimizer(decode_checked_network(estimator, stored, arrays))

    def extract_state(
        self, estimator: ArrayEstimator, attributes: dict[str, Any], arrays: ArrayDict
    ) -> dict[str, Any] | None:
        if (optimizer := attributes.pop("_optimizer", None)) is None:
            return None
        return {"model": self.encode_model(estimator, arrays), "optimizer": encode_optimizer(optimizer, arrays)}

    def restore_state(self, estimator: ArrayEstimator, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
        estimator._optimizer = Optimizer(decode_network(stored["model"], arrays))
        restore_optimizer(estimator._optimizer, stored["optimizer"], arrays)
