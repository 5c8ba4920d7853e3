"""Write a self-contained HTML report on a model."""

from importlib import resources
from typing import Any

from flashmlp.explain.columns import compute_importance, compute_partial_dependence
from flashmlp.explain.context import ExplanationContext, compute_error_metric, get_primary_member
from flashmlp.explain.diagnosis import DEFAULT_TABULAR_PARAMS, EstimatorParams, diagnose_training
from flashmlp.explain.linear_baseline import compute_linear_scores
from flashmlp.files import PathLike, write_bytes

MAX_SCORED_ROW_COUNT, MAX_DEPENDENCE_PLOT_COUNT, MAX_PLOTTED_TARGET_COUNT = 20_000, 5, 3
METRIC_LABELS = {"log_loss": "log-loss", "rmse": "RMSE", "mae": "MAE", "r2": "R²"}
METRIC_LABELS |= {"label_accuracy": "by label", "quantile_loss": "quantile loss", "share_below": "below"}
PERCENTAGE_METRICS = ("accuracy", "label_accuracy", "share_below")


def write_report(path: PathLike, context: ExplanationContext, params: EstimatorParams = DEFAULT_TABULAR_PARAMS) -> None:
    """`context` needs targets. The diagnosis gives its advice in terms of `params`."""
    from jinja2 import Environment, StrictUndefined

    model, sample = context.model, context.sample_rows(MAX_SCORED_ROW_COUNT, min_row_count=300)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"format_score": _format_score, "format_count": "{:,}".format}
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.render(
        model=model,
        row_count=context.x.shape[0],
        scored_row_count=len(sample.y_true),
        seen_fraction=context.seen_fraction,
        parameter_count=sum(member.architecture.parameter_count for member in model.ensemble.members),
        metric_labels=METRIC_LABELS,
        findings=diagnose_training(context, params),
        **_compare_scores(sample, context.seen_fraction),
        **_render_figures(sample),
    )
    write_bytes(path, page.encode("utf-8", "replace"))


def _format_score(score: float, metric: str) -> str:
    if metric in PERCENTAGE_METRICS:
        return f"{score:.1%}"
    return f"{score:,.0f}" if 1000 <= abs(score) < 1e10 else f"{score:z.3f}" if metric == "r2" else f"{score:.3g}"


def _compare_scores(context: ExplanationContext, seen_fraction: float) -> dict[str, Any]:
    """Return the template's score variables. On training rows, any cross-validation scores come first."""
    model, y, linear_scores = context.model, context.y_true, compute_linear_scores(context)
    sample_scores, baseline_scores = model.compute_scores(y, context.predictions), model.compute_scores(y)
    score_rows = {"This model": sample_scores}
    if seen_fraction and model.record.scores:
        score_rows = {
            "This model, in cross-validation": model.record.scores,
            "This model, on these rows": sample_scores,
        }
    model_scores = next(iter(score_rows.values()))
    score_rows |= ({"A linear model": linear_scores} if linear_scores else {}) | {"Guessing": baseline_scores}
    # A loss with its own metrics estimates another statistic than the linear model's mean.
    is_comparable = not model.loss.compute_row_metrics(y, context.predictions)
    return {
        "score_rows": score_rows,
        "model_scores": model_scores,
        "linear_scores": linear_scores,
        "baseline_scores": baseline_scores,
        "is_linear_better": linear_scores
        and is_comparable
        and compute_error_metric(linear_scores) < compute_error_metric(model_scores),
        "headline_metric": next(iter(sample_scores)),
    }


def _render_figures(context: ExplanationContext) -> dict[str, list[str]]:
    """Return the template's lists of <svg> elements."""
    from flashmlp.explain import plots
    from flashmlp.explain.plot_style import FIGURE_HEIGHT, render_svg

    model, task = context.model, context.model.task
    fit_figures = []
    if any(curves["training"] for curves in model.record.loss_curves):
        fit_figures.append(render_svg(plots.learning_curves, context))
    if "confusion" in task.plot_names:
        height = FIGURE_HEIGHT if len(task.output_names) <= 10 else 4.4
        fit_figures.append(render_svg(plots.confusion, context, height=height))
    if "calibration" in task.plot_names:
        fit_figures.append(render_svg(plots.calibration, context))
    for target_index in range(min(len(task.names), MAX_PLOTTED_TARGET_COUNT)):
        if "residuals" in task.plot_names:
            fit_figures.append(render_svg(plots.residuals, context, target_index))
        if "coverage" in task.plot_names and model.intervals:
            fit_figures.append(render_svg(plots.coverage, context, target_index))

    importances = compute_importance(context)
    importance_figures = [render_svg(plots.importance, importances)]
    for name in list(importances)[:MAX_DEPENDENCE_PLOT_COUNT]:
        if importances[name] > 0:
            dependence = compute_partial_dependence(context, name, MAX_DEPENDENCE_PLOT_COUNT)
            importance_figures.append(render_svg(plots.dependence, dependence))

    layer_count = min(len(get_primary_member(model).architecture.layers), plots.MAX_LAYER_COUNT)
    diagram = render_svg(plots.network, context, height=max(FIGURE_HEIGHT, 0.32 * layer_count + 0.6))
    return {
        "fit_figures": fit_figures,
        "importance_figures": importance_figures,
        "layer_figures": [diagram, render_svg(plots.activations, context), render_svg(plots.gradients, context)],
        "projection_figures": [render_svg(plots.input_space, context), render_svg(plots.learned_space, context)],
    }
