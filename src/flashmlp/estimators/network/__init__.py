"""`Network`: any architecture, from layers."""

from flashmlp.estimators.network.estimator import Network

__all__ = ["Network"]
