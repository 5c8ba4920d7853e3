"""Keep an MLP's network consistent with `coefs_` and `intercepts_`, which users may edit in place or replace."""

import copy
import inspect
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sklearn.utils.validation import check_is_fitted

from flashmlp.errors import FlashMLPError, look_up_option
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.mlp import weights
from flashmlp.estimators.mlp.options import get_sizes_and_activation
from flashmlp.formulas.losses import LOSSES, Loss
from flashmlp.inference.fitted_network import FittedNetwork

# `predict` may change neither the estimator nor views that the user holds, so replaced lists are copied to these.
_TEMPORARY_NETWORKS: WeakKeyDictionary[ArrayEstimator, tuple[object, FittedNetwork]] = WeakKeyDictionary()


class NetworkBinding(NamedTuple):
    network: FittedNetwork
    attribute_values: tuple[Any, ...]  # The objects that predictions depend on, when they last matched `network`.


def bind_network(estimator: ArrayEstimator, network: FittedNetwork) -> None:
    """Set the fitted attributes that describe `network`. The weights become views of its memory."""
    estimator.coefs_, estimator.intercepts_ = coefs, intercepts = weights.get_weight_views(network)
    estimator.n_layers_, estimator.n_outputs_ = len(coefs) + 1, network.architecture.output_count
    estimator.n_features_in_ = network.architecture.input_count
    estimator._binding = NetworkBinding(network, (*coefs, *intercepts, estimator.activation, estimator.out_activation_))


def get_bound_network(estimator: ArrayEstimator) -> FittedNetwork | None:
    """Return the network of the last fit, whether or not the attributes still match it."""
    binding: NetworkBinding | None = estimator.__dict__.get("_binding")
    return binding.network if binding else None


def is_binding_current(estimator: ArrayEstimator) -> bool:
    """Return whether nothing that predictions depend on was replaced. Edits in place keep the binding current."""
    if (binding := estimator.__dict__.get("_binding")) is None:
        return False
    values = *estimator.coefs_, *estimator.intercepts_, estimator.activation, estimator.out_activation_
    return len(values) == len(binding.attribute_values) and all(map(is_, values, binding.attribute_values))  # noqa: B912


def get_network(estimator: ArrayEstimator) -> FittedNetwork:
    """Return a network that has the estimator's present weights."""
    if is_binding_current(estimator):
        return estimator._binding.network  # type: ignore[no-any-return]
    check_is_fitted(estimator)
    loss, activation = infer_loss(estimator), get_sizes_and_activation(estimator)[1]
    coefs, intercepts = estimator.coefs_, estimator.intercepts_
    sizes, dtype = weights.infer_sizes(coefs, intercepts, loss), weights.infer_dtype(coefs)
    key = sizes, repr(activation), loss, dtype
    cached_key, network = _TEMPORARY_NETWORKS.get(estimator, (None, None))
    if network is None or cached_key != key:
        network = weights.allocate_network(weights.build_architecture(sizes, activation, loss), dtype, estimator.device)
    weights.copy_weights(network, coefs, intercepts, get_bound_network(estimator))
    _TEMPORARY_NETWORKS[estimator] = key, network
    return network


def infer_loss(estimator: ArrayEstimator) -> Loss:
    """Return the loss of the last fit or, if `out_activation_` was changed, the first loss that has that link."""
    link_name, network = getattr(estimator, "out_activation_", None), get_bound_network(estimator)
    if network and network.architecture.loss.link.name == link_name:
        return network.architecture.loss
    losses_by_link = {loss_class.link.name: loss_class for loss_class in reversed(LOSSES.values())}
    return look_up_option("out_activation_", link_name, losses_by_link)()


def convert_sklearn_mlp[EstimatorT: ArrayEstimator](estimator_class: type[EstimatorT], fitted: Any) -> EstimatorT:
    if not hasattr(fitted, "coefs_") or hasattr(fitted, "predict_proba") != hasattr(estimator_class, "predict_proba"):
        raise FlashMLPError(f"from_sklearn needs a fitted {estimator_class.__name__}, not {fitted!r}.")
    parameter_names = inspect.signature(estimator_class).parameters
    estimator = estimator_class(
        **{name: value for name, value in fitted.get_params().items() if name in parameter_names}
    )
    estimator.__dict__.update({name: copy.copy(value) for name, value in vars(fitted).items() if name.endswith("_")})
    bind_network(estimator, get_network(estimator))
    del _TEMPORARY_NETWORKS[estimator]
    return estimator
