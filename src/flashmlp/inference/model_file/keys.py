"""Maps from the keys of format version 1 to Python attributes. An attribute may be renamed; a key may not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from flashmlp.errors import FlashMLPError

type KeyMap = Mapping[str, str]


def _map_to_same_names(*keys: str) -> dict[str, str]:
    """For attributes that are public, and so keep their names."""
    return {key: key for key in keys}


ACTIVATION_KIND, LOSS_KIND = "Unit", "Output"

LAYER_KEYS: dict[str, KeyMap] = {
    kind: _map_to_same_names("name", "inputs", *keys)
    for kind, keys in {
        "Activation": ["activation"],
        "Add": [],
        "Columns": ["first", "stop"],
        "Concat": [],
        "Dense": ["width", "activation", "dropout"],
        "Dropout": ["rate"],
        "Embedding": ["levels", "size"],
        "LayerNorm": [],
        "Periodic": ["size", "frequency"],
        "PiecewiseLinear": ["bins"],
        "RobustScale": [],
        "Scale": ["gain"],
        "SmoothClip": ["limit"],
    }.items()
}

READ_OPTIONS_KEYS = _map_to_same_names("encoding", "header", "decimal", "dates", "sheet")

COLUMN_KEYS = _map_to_same_names("name", "description")
# Version 1 stores these keys for every column. A column type's `stored_keys` maps those that it uses.
COLUMN_KEY_DEFAULTS: Mapping[str, Any] = {
    "gaps": False,
    "center": 0.0,
    "scale": 1.0,
    "low": 0.0,
    "high": 0.0,
    "periods": (),
    "levels": (),
    "gap_code": 0,
    "style": None,
}

TASK_KEYS = {"names": "names", "classes": "classes", "decimal": "decimal"}

CALIBRATION_KEYS = {"sharpness": "inverse_temperature", "doubt": "uniform_smoothing"}

INTERVAL_ARRAY_KEYS = {
    "centre": "prediction_center",
    "scale": "prediction_scale",
    "power": "exponent",
    "positive": "is_non_negative",
}

TRAINING_SUMMARY_KEYS = {
    "rows": "row_count",
    "skipped": "skipped",
    "guess": "baseline_prediction",
    "scores": "scores",
    "guessing": "guessing",
    "curves": "loss_curves",
    "leaks": "leaks",
    "typical": "background_row",
    "sketch": "sketch",
}

# The next two are stored only in pickles, for `warm_start` and `partial_fit`.
OPTIMIZER_KEYS = {
    "seed": "seed",
    "low_precision_threshold": "low_precision_threshold",
    "slot_rule": "slot_rule",
    "step_count": "step_count",
    "epoch_count": "epoch_count",
    "total_weight": "total_weight",
    "total_row_count": "total_row_count",
}
WARM_START_KEYS = {
    "random_state": "random_state",
    "monitored_metric": "monitored_metric",
    "best_value": "best_value",
    "no_improvement_count": "no_improvement_count",
    "rate_reduction_count": "rate_reduction_count",
    "split_key": "split_key",
    "split": "split",
    "row_order": "row_order",
    "has_positional_classes": "has_positional_classes",
}


class AttributeKeys(NamedTuple):
    """An estimator's fitted attributes. Whether it has an optional one depends on its data or on how it was made."""

    required: KeyMap
    optional: KeyMap


_ARRAY_ESTIMATOR_KEYS = {"feature_names_in_": "feature_names_in_", "_sketch": "_training_sketch"}
_MLP_KEYS = _ARRAY_ESTIMATOR_KEYS | _map_to_same_names(
    "n_features_in_",
    "n_iter_",
    "t_",
    "loss_",
    "loss_curve_",
    "best_loss_",
    "validation_curve_",
    "validation_scores_",
    "best_validation_score_",
)

ESTIMATOR_KEYS = {
    "Network": AttributeKeys(
        _map_to_same_names("n_features_in_", "loss_curve_", "validation_curve_")
        | {"_flat": "_has_1d_target", "_left": "_trained_weights_checksum"},
        _ARRAY_ESTIMATOR_KEYS | _map_to_same_names("classes_"),
    ),
    "MLPClassifier": AttributeKeys(
        _map_to_same_names("classes_", "out_activation_")
        | {"_one_of_many": "_is_one_vs_rest", "_sparse_labels": "_has_sparse_labels"},
        _MLP_KEYS,
    ),
    "MLPRegressor": AttributeKeys(_map_to_same_names("out_activation_"), _MLP_KEYS),
    "TabularClassifier": AttributeKeys(
        _map_to_same_names("n_features_in_", "classes_"), _map_to_same_names("feature_names_in_")
    ),
    "TabularRegressor": AttributeKeys(_map_to_same_names("n_features_in_"), _map_to_same_names("feature_names_in_")),
}


def encode_fields(instance: object, keys: KeyMap) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def decode_fields(stored: Mapping[str, Any], keys: KeyMap) -> dict[str, Any]:
    """Return the values by attribute name. An absent key is an error, never a default."""
    for key in keys.keys() - stored.keys():
        raise FlashMLPError(f"the required key {key!r} is absent.")
    return {attribute: stored[key] for key, attribute in keys.items()}
