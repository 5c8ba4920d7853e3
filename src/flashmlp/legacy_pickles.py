"""Migrate pickles of flashmlp 0.1.0, which name its internal classes, to the versioned state.

An import hook supplies those of its modules that no longer exist. Their classes are plain records, whose attributes
have the names that format version 1 uses as keys. This file imports nothing heavy until such a pickle is loaded.
"""

import sys
from abc import ABC
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PICKLE_STATE_KEY = "_flashmlp_state"


class _Record:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The pickled object has no attribute {name!r}.")


def _convert_component(component: Any, kind: str, state: Mapping[str, Any]) -> None:
    """An activation or a loss may be anywhere in a pickle, such as in a search grid, so it is converted in place."""
    from flashmlp.inference.model_file.networks import decode_component

    nodes = state["formula"] and state["formula"].nodes
    converted = decode_component({**state, "kind": kind, "settings": dict(state["settings"]), "formula": nodes})
    vars(component).update(vars(converted))
    component.__class__ = type(converted)


class _Unit:
    def __setstate__(self, state: Mapping[str, Any]) -> None:
        _convert_component(self, "Unit", state)


class _Output(ABC):  # noqa: B024 (Assigning `__class__` needs the base class that Loss has.)
    def __setstate__(self, state: Mapping[str, Any]) -> None:
        _convert_component(self, "Output", state)


# Each is a stand-in class, or the path of the present definition.
_REMOVED_MODULES: dict[str, dict[str, Any]] = {
    "estimators.mlp_classifier": {"MLPClassifier": "flashmlp:MLPClassifier"},
    "estimators.mlp_course": {"Course": _Record},
    "estimators.mlp_regressor": {"MLPRegressor": "flashmlp:MLPRegressor"},
    "estimators.options": {"_factors": _Record, "Epoch": "flashmlp.estimators.arguments:Epoch"},
    "formulas.outputs": {"Output": _Output},
    "formulas.units": {"Unit": _Unit},
    "inference.ensemble": {"Ensemble": _Record},
    "inference.intervals": {"Intervals": _Record},
    "inference.network": {"FittedNetwork": _Record},
    "inference.table_model": {"Record": _Record, "TableModel": _Record},
    "model.plan": {"Buffer": "flashmlp.ir.plan:Buffer"},
    "tables.column": {"Vocabulary": _Record},
    "tables.schema": {"Feature": _Record, "Input": _Record, "Schema": _Record},
    "tables.targets": {"Target": _Record},
    "training.descent": {"Descent": _Record, "_Engine": _Record},
    "training.settings": {"Training": _Record},
}


class _RemovedModuleFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, relative_name = name.partition(".")
        return ModuleSpec(name, self) if package == "flashmlp" and relative_name in _REMOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from pkgutil import resolve_name

        for name, definition in _REMOVED_MODULES[module.__name__.partition(".")[2]].items():
            setattr(module, name, resolve_name(definition) if isinstance(definition, str) else definition)


def register_removed_modules() -> None:
    sys.meta_path.append(_RemovedModuleFinder())


def migrate_pickle_state(old_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state of a 0.1.0 estimator as `__getstate__` gives it today."""
    attributes, arrays = dict(old_state), dict[str, Any]()
    attributes.pop("_loss", None)
    state: dict[str, Any] | None = None
    if descent := attributes.pop("_descent", None):
        state = {"model": _convert_network(descent.network, arrays), "optimizer": _convert_optimizer(descent, arrays)}
    elif network := attributes.pop("_network", None):
        course, has_positional_classes = attributes.pop("_course", None), attributes.pop("_classes_come_third", False)
        state = {
            "model": _convert_network(network, arrays),
            "optimizer": course and _convert_optimizer(course.descent, arrays),
            "warm_start": course and _convert_warm_start(course, has_positional_classes),
        }
    elif model := attributes.pop("model_", None):
        state = {"model": _convert_tabular_model(model, arrays)}
    private_keys = attributes.keys() & {"_flat", "_left", "_sketch", "_one_of_many", "_sparse_labels"}
    private_attributes = {key: attributes.pop(key) for key in private_keys}
    stored = {"version": 1, "attributes": private_attributes, "state": state, "arrays": arrays}
    return attributes | {PICKLE_STATE_KEY: stored}


def _convert_network(network: _Record, arrays: dict[str, Any], prefix: str = "network") -> dict[str, Any]:
    from flashmlp.inference.model_file.networks import encode_component, encode_layer

    architecture, parameters = network.arguments
    fields = vars(architecture)  # It has the present class, but the attributes of 0.1.0.
    arrays.update({f"{prefix}/{name}": values for name, values in parameters.items()})
    layers = [encode_layer(layer) for layer in fields["layers"][:-1]]
    return {"architecture": fields | {"layers": layers, "output": encode_component(fields["output"])}, "arrays": prefix}


def _convert_optimizer(descent: _Record, arrays: dict[str, Any]) -> dict[str, Any]:
    for index, slot in enumerate(descent.state.values()):
        arrays.update({f"slots/{index}/{name}": values for name, values in slot.items()})
    rules = {(): "sgd", ("velocity",): "momentum", ("square",): "rmsprop", ("mean", "square"): "adam"}
    return {
        "seed": descent.seed,
        "low_precision_threshold": descent.bfloat16_floor,
        "has_slots": bool(descent.state),
        "slot_rule": rules[tuple(descent.state)],
        "step_count": descent.steps,
        "epoch_count": descent.epochs_done,
        "total_weight": descent.weight_seen,
        "total_row_count": descent.rows_seen,
    }


def _convert_warm_start(course: _Record, has_positional_classes: bool) -> dict[str, Any]:
    return {
        "random_state": course.stream,
        "monitored_metric": course.watching,
        "best_value": course.lowest,
        "no_improvement_count": course.waited,
        "rate_reduction_count": course.cuts,
        "split_key": course._asked,
        "split": course._split,
        "row_order": course._order,
        "has_positional_classes": has_positional_classes,
    }


def _convert_tabular_model(model: _Record, arrays: dict[str, Any]) -> dict[str, Any]:
    from flashmlp.inference.model_file.networks import encode_component

    if intervals := model.intervals:
        keys = "centre", "scale", "power", "positive", "quantiles"
        arrays.update({f"intervals/{key}": getattr(intervals, key) for key in keys})
        sizer = intervals.sizer and _convert_ensemble(intervals.sizer, arrays, "intervals/sizer")
        intervals = {"sizer": sizer, "rows": intervals.rows}
    return {
        "schema": vars(model.schema) | {"inputs": [vars(column) for column in model.schema.inputs]},
        "target": vars(model.target),
        "ensemble": _convert_ensemble(model.ensemble, arrays, "ensemble"),
        "loss": encode_component(model.loss),
        "record": vars(model.record),
        "intervals": intervals,
    }


def _convert_ensemble(ensemble: _Record, arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    arrays.update({f"{prefix}/factors": ensemble.factors, f"{prefix}/offset": ensemble.offset})
    members = [_convert_network(member, arrays, f"{prefix}/{index}") for index, member in enumerate(ensemble.members)]
    return vars(ensemble) | {"members": members, "arrays": prefix}
