"""Fast, accurate feedforward networks, on vector kernels compiled from Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flashmlp.legacy_pickles import register_removed_modules
from flashmlp.version import __version__ as __version__

if TYPE_CHECKING:
    from flashmlp.errors import DivergenceError as DivergenceError
    from flashmlp.errors import FlashMLPError as FlashMLPError
    from flashmlp.estimators.mlp import MLPClassifier as MLPClassifier
    from flashmlp.estimators.mlp import MLPRegressor as MLPRegressor
    from flashmlp.estimators.network import Network as Network
    from flashmlp.estimators.persistence import load as load
    from flashmlp.estimators.tabular import TabularClassifier as TabularClassifier
    from flashmlp.estimators.tabular import TabularRegressor as TabularRegressor
    from flashmlp.formulas.activations import unit as unit
    from flashmlp.formulas.losses import output as output
    from flashmlp.model.layers import *  # noqa: F403
    from flashmlp.tables import ReadOptions as ReadOptions


# Imported on first use, so that the command line does not wait for scikit-learn.
_PUBLIC_NAMES = {
    "errors": "DivergenceError FlashMLPError",
    "estimators.mlp": "MLPClassifier MLPRegressor",
    "estimators.network": "Network",
    "estimators.persistence": "load",
    "estimators.tabular": "TabularClassifier TabularRegressor",
    "formulas.losses": "output",
    "formulas.activations": "unit",
    "model.layers": "Activation Add Columns Concat Dense Dropout Embedding LayerNorm Periodic PiecewiseLinear "
    "RobustScale Scale SmoothClip",
    "tables": "ReadOptions",
}
_MODULES = {name: module for module, names in _PUBLIC_NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)

register_removed_modules()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'flashmlp' has no attribute {name!r}")
    return getattr(import_module(f"flashmlp.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
