"""Encode and decode a tabular model, with its ensemble and intervals."""

from collections.abc import Mapping
from typing import Any

from flashmlp.errors import FlashMLPError, ModelFileError, check_integer, check_number
from flashmlp.files import PathLike
from flashmlp.inference.conformal import QUANTILE_COUNT, Intervals
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.model_file.container import ArrayDict, open_model_file
from flashmlp.inference.model_file.keys import (
    CALIBRATION_KEYS,
    INTERVAL_ARRAY_KEYS,
    TRAINING_SUMMARY_KEYS,
    decode_fields,
    encode_fields,
)
from flashmlp.inference.model_file.networks import decode_loss, decode_network, encode_component, encode_network
from flashmlp.inference.model_file.tables import decode_schema, decode_task, encode_schema, encode_task
from flashmlp.inference.tabular_model import TabularModel, TrainingSummary
from flashmlp.model.architecture import check_formulas


def load_fitted_model(path: PathLike) -> tuple[str, TabularModel | FittedNetwork]:
    """Return a saved estimator's class name and fitted model. Unlike `flashmlp.load`, it needs no scikit-learn."""
    with open_model_file(path) as (description, arrays):
        decode = decode_tabular_model if description["kind"].startswith("Tabular") else decode_network
        return description["kind"], decode(description["fitted"], arrays)


def load_tabular_model(path: PathLike) -> TabularModel:
    _, model = load_fitted_model(path)
    if not isinstance(model, TabularModel):
        raise ModelFileError(f"{path} holds a model of arrays, not of a table; open it with flashmlp.load.")
    return model


def encode_tabular_model(model: TabularModel, arrays: ArrayDict) -> dict[str, Any]:
    """Add the model's arrays to `arrays`, and return its description."""
    return {
        "schema": encode_schema(model.schema),
        "target": encode_task(model.task),
        "ensemble": _encode_ensemble(model.ensemble, arrays, "ensemble"),
        "loss": encode_component(model.loss),
        "record": encode_fields(model.record, TRAINING_SUMMARY_KEYS),
        "intervals": model.intervals and _encode_intervals(model.intervals, arrays),
    }


def decode_tabular_model(stored: Mapping[str, Any], arrays: ArrayDict) -> TabularModel:
    schema, task = decode_schema(stored["schema"]), decode_task(stored["target"])
    feature_count = len(schema.features)
    ensemble = _decode_ensemble(stored["ensemble"], arrays, feature_count, task.output_count)
    summary = TrainingSummary(**decode_fields(stored["record"], TRAINING_SUMMARY_KEYS))
    intervals = stored["intervals"] and _decode_intervals(stored["intervals"], arrays, feature_count, task.output_count)
    return TabularModel(schema, task, ensemble, decode_loss(stored["loss"]), summary, intervals)


def _encode_ensemble(ensemble: Ensemble, arrays: ArrayDict, prefix: str) -> dict[str, Any]:
    arrays.update({f"{prefix}/factors": ensemble.factors, f"{prefix}/offset": ensemble.offset})
    members = [encode_network(member, arrays, f"{prefix}/{index}") for index, member in enumerate(ensemble.members)]
    return {"members": members, "arrays": prefix} | encode_fields(ensemble, CALIBRATION_KEYS)


def _decode_ensemble(stored: Mapping[str, Any], arrays: ArrayDict, input_count: int, output_count: int) -> Ensemble:
    if len({member["arrays"] for member in stored["members"]}) != len(stored["members"]):
        raise FlashMLPError("members share their arrays.")
    members = tuple(decode_network(member, arrays) for member in stored["members"])
    architectures = [member.architecture for member in members]
    check_formulas(architectures)
    if {(member.input_count, member.output_count) for member in architectures} != {(input_count, output_count)}:
        raise FlashMLPError("its networks don't match its columns.")
    factors, offset = (arrays[f"{stored['arrays']}/{key}"].astype(float) for key in ("factors", "offset"))
    if (factors.shape, offset.shape) != ((len(members), output_count), (output_count,)):
        raise FlashMLPError("the members don't match their factors.")
    ensemble = Ensemble(members, factors, offset, **decode_fields(stored, CALIBRATION_KEYS))
    check_number("The inverse temperature", ensemble.inverse_temperature)
    check_number("The uniform smoothing", ensemble.uniform_smoothing, 0, 1)
    return ensemble


def _encode_intervals(intervals: Intervals, arrays: ArrayDict) -> dict[str, Any]:
    own_arrays = encode_fields(intervals, INTERVAL_ARRAY_KEYS) | {"quantiles": intervals.quantiles}
    arrays.update({f"intervals/{key}": array for key, array in own_arrays.items()})
    model = intervals.residual_scale_model
    return {
        "sizer": model and _encode_ensemble(model, arrays, "intervals/sizer"),
        "rows": intervals.calibration_row_count,
    }


def _decode_intervals(stored: Mapping[str, Any], arrays: ArrayDict, input_count: int, output_count: int) -> Intervals:
    model = stored["sizer"] and _decode_ensemble(stored["sizer"], arrays, input_count + output_count, output_count)
    return Intervals(
        residual_scale_model=model,
        quantiles=arrays["intervals/quantiles"].reshape(QUANTILE_COUNT, output_count),
        calibration_row_count=check_integer("rows", stored["rows"]),
        **{name: arrays[f"intervals/{key}"].reshape(output_count) for key, name in INTERVAL_ARRAY_KEYS.items()},
    )
