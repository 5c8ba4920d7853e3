"""Model files and pickles of estimators. Both hold the fitted state in its versioned form, without internal names."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from flashmlp.errors import FlashMLPError, look_up_option
from flashmlp.files import PathLike
from flashmlp.formulas.activations import unit
from flashmlp.formulas.losses import output
from flashmlp.inference.model_file.container import (
    FORMAT_VERSION,
    ArrayDict,
    check_format_version,
    open_model_file,
    write_model_file,
)
from flashmlp.inference.model_file.keys import ESTIMATOR_KEYS, decode_fields
from flashmlp.inference.model_file.values import decode_value, encode_value
from flashmlp.legacy_pickles import PICKLE_STATE_KEY, migrate_pickle_state
from flashmlp.public import get_public_object, mark_public

_TRACERS: dict[str, Any] = {"activation": unit, "loss": output}


class StateCodec(Protocol):
    """Converts the internal objects of one family of estimators."""

    def encode_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the constructor's arguments for a model file."""

    def encode_model(self, estimator: Any, arrays: ArrayDict) -> dict[str, Any]:
        """Add the arrays that prediction needs to `arrays`, and return their description."""

    def restore_model(self, estimator: Any, stored: Mapping[str, Any], arrays: ArrayDict) -> None: ...

    def extract_state(self, estimator: Any, attributes: dict[str, Any], arrays: ArrayDict) -> dict[str, Any] | None:
        """Remove all internal objects from `attributes`. Return the model and the training state, if it is fitted."""

    def restore_state(self, estimator: Any, stored: Mapping[str, Any], arrays: ArrayDict) -> None: ...


def save_estimator(estimator: Any, path: PathLike) -> None:
    kind, arrays = _get_kind(estimator), dict[str, Any]()
    options = _trace_formulas(estimator._codec.encode_options(estimator.get_params(deep=False)))
    attributes = {key: getattr(estimator, name) for key, name in _get_keys(kind).items() if hasattr(estimator, name)}
    if "classes_" in attributes:  # The user may have set them as a list.
        attributes["classes_"] = np.asarray(attributes["classes_"])
    description = {
        "kind": kind,
        "options": {name: encode_value(value) for name, value in options.items()},
        "attributes": {key: encode_value(value) for key, value in attributes.items()},
        "fitted": estimator._codec.encode_model(estimator, arrays),
    }
    write_model_file(path, description, arrays)


@mark_public
def load(path: PathLike) -> Any:
    """Return the estimator that `save` wrote, ready to predict on this machine's processor."""
    with open_model_file(path) as (description, arrays):
        kind, stored = description["kind"], description["attributes"]
        required_keys, optional_keys = look_up_option("model", kind, ESTIMATOR_KEYS)
        options = {name: decode_value(value) for name, value in description["options"].items()}
        estimator = get_public_object(kind)(**options | {"device": "cpu"})
        keys = {**required_keys, **{key: name for key, name in optional_keys.items() if key in stored}}
        estimator.__dict__.update({name: decode_value(value) for name, value in decode_fields(stored, keys).items()})
        if "classes_" in keys and getattr(estimator.classes_, "ndim", None) != 1:
            raise FlashMLPError("its classes are not an array.")
        estimator._codec.restore_model(estimator, description["fitted"], arrays)
        return estimator


def create_pickle_state(estimator: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments, public attributes and those of a subclass stay as they are. The rest goes under PICKLE_STATE_KEY."""
    attributes, arrays = dict(attributes), dict[str, Any]()
    fitted_state = estimator._codec.extract_state(estimator, attributes, arrays)
    keys = _get_keys(_get_kind(estimator))
    stored = {
        "version": FORMAT_VERSION,
        "attributes": {key: attributes.pop(name) for key, name in keys.items() if key != name and name in attributes},
        "state": fitted_state,
        "arrays": arrays,
    }
    return (_trace_formulas(attributes) if fitted_state else attributes) | {PICKLE_STATE_KEY: stored}


def restore_pickle_state(estimator: Any, state: Mapping[str, Any]) -> None:
    attributes = dict(state) if PICKLE_STATE_KEY in state else migrate_pickle_state(state)
    stored, keys = attributes.pop(PICKLE_STATE_KEY), _get_keys(_get_kind(estimator))
    check_format_version(stored["version"], "The pickle")
    estimator.__dict__.update(attributes | {keys[key]: value for key, value in stored["attributes"].items()})
    if stored["state"]:
        estimator._codec.restore_state(estimator, stored["state"], stored["arrays"])


def _get_kind(estimator: Any) -> str:
    """Return the name of the public class that `estimator` is an instance of. A subclass may have any name."""
    return next(base.__name__ for base in type(estimator).__mro__ if base.__module__ == "flashmlp")


def _get_keys(kind: str) -> dict[str, str]:
    return {**ESTIMATOR_KEYS[kind].required, **ESTIMATOR_KEYS[kind].optional}


def _trace_formulas(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each function that is an activation or a loss by its expression, since a lambda cannot be stored."""

    def trace_value(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(trace_value(name, item) for item in value)
        return _TRACERS[name](value) if callable(value) else value

    return {name: trace_value(name, value) if name in _TRACERS else value for name, value in options.items()}
