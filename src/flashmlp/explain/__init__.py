"""Explain a fitted model: column importance, contributions, a diagnosis of its training, and an HTML report.

    context = ExplanationContext.from_table(model, table, targets=table)
    compute_importance(context), diagnose_training(context), write_report("report.html", context)
    compute_contributions(model, context.x)

Only the report and `flashmlp.explain.plots` load Matplotlib.
"""

from flashmlp.explain.columns import Dependence, compute_importance, compute_partial_dependence
from flashmlp.explain.context import ExplanationContext, compute_hidden_features
from flashmlp.explain.diagnosis import Finding, diagnose_training
from flashmlp.explain.report import write_report
from flashmlp.explain.rows import Contributions, compute_contributions, compute_jacobian

__all__ = [
    "Contributions",
    "Dependence",
    "ExplanationContext",
    "Finding",
    "compute_contributions",
    "compute_hidden_features",
    "compute_importance",
    "compute_jacobian",
    "compute_partial_dependence",
    "diagnose_training",
    "write_report",
]
