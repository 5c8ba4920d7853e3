"""The stored form of an MLP."""

from collections.abc import Mapping
from typing import Any

from flashmlp.estimators.array_estimator import ArrayEstimator, decode_checked_network
from flashmlp.estimators.mlp.binding import NetworkBinding, bind_network, get_network, is_binding_current
from flashmlp.estimators.mlp.warm_start import WarmStartState
from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.model_file.keys import WARM_START_KEYS, decode_fields, encode_fields
from flashmlp.inference.model_file.networks import decode_network, encode_network
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.optimizer_state import encode_optimizer, restore_optimizer


class MlpCodec:
    def encode_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def encode_model(self, estimator: ArrayEstimator, arrays: ArrayDict) -> dict[str, Any]:
        return encode_network(get_network(estimator), arrays)

    def restore_model(self, estimator: ArrayEstimator, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
        bind_network(estimator, decode_checked_network(estimator, stored, arrays))

    def extract_state(
        self, estimator: ArrayEstimator, attributes: dict[str, Any], arrays: ArrayDict
    ) -> dict[str, Any] | None:
        attributes.pop("_validated_options", None)
        binding, state = attributes.pop("_binding", None), attributes.pop("_warm_start_state", None)
        if binding is None:
            return None
        if is_binding_current(estimator):  # Views would be restored as copies. Replaced lists stay as they are.
            del attributes["coefs_"], attributes["intercepts_"]
        return {
            "model": encode_network(binding.network, arrays),
            "optimizer": state and encode_optimizer(state.optimizer, arrays),
            "warm_start": state and encode_fields(state, WARM_START_KEYS),
        }

    def restore_state(self, estimator: ArrayEstimator, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
        network = decode_network(stored["model"], arrays)
        if hasattr(estimator, "coefs_"):
            estimator._binding = NetworkBinding(network, ())
        else:
            bind_network(estimator, network)
        if stored["warm_start"]:
            restore_optimizer(optimizer := Optimizer(network), stored["optimizer"], arrays)
            estimator._warm_start_state = WarmStartState(
                optimizer, **decode_fields(stored["warm_start"], WARM_START_KEYS)
            )
