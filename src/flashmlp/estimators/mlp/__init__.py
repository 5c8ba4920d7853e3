"""The drop-in replacements for scikit-learn's MLPs. docs/scikit-learn.md lists what is added and what differs."""

from flashmlp.estimators.mlp.classifier import MLPClassifier
from flashmlp.estimators.mlp.regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
