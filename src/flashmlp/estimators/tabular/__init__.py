"""The estimators that take a raw table. docs/tabular.md describes every option."""

from flashmlp.estimators.tabular.estimators import TabularClassifier, TabularRegressor, fit_tabular_estimator

__all__ = ["TabularClassifier", "TabularRegressor", "fit_tabular_estimator"]
