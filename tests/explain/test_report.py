import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import cross_val_score

from flashmlp import FlashMLPError, MLPClassifier, Network, TabularClassifier, TabularRegressor
from flashmlp.explain import plots
from flashmlp.explain.linear_baseline import compute_linear_scores

SCRIPT_NAME, MATHTEXT_NAME, CJK_NAME = (
    "<script>document.title='run'</script>",
    "$\\frac{a$ in US$",
    "每平方米的平均成交价格与面积",
)
LONG_NAME = "a_very_long_name_" * 8
# Appended to a copy of the page. It lists the labels that overflow their figure or overlap other labels.
LAYOUT_CHECK_SCRIPT = """<script>
const defects = [];
for (const width of [328, 1168]) {
  document.body.style.width = width + "px";
  if (document.body.scrollWidth > document.body.clientWidth) defects.push("too wide for " + width);
  for (const plot of document.querySelectorAll("svg")) {
    const frame = plot.getBoundingClientRect();
    const texts = [...plot.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
    texts.forEach(([label, a], index) => {
      if (a.left < frame.left - 6 || a.right > frame.right + 6 || a.bottom > frame.bottom + 6) defects.push(label);
      for (const [otherLabel, b] of texts.slice(index + 1)) {
        const overlapX = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const overlapY = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (overlapY > 2 && overlapX > (a.width > a.height ? -1 : 2)) defects.push(label + " / " + otherLabel);
      }
    });
  }
}
document.body.textContent = JSON.stringify({
  defects, title: document.title, text: document.body.textContent, plotCount: document.querySelectorAll("svg").length,
  scriptCount: document.scripts.length - 1,
});
</script>"""


@pytest.fixture(scope="module", params=["classifier", "regressor"])
def report_path(request, tmp_path_factory):
    """A report on 80 columns, and 26 classes, with names that need escaping or eliding."""
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(1500, 80)),
        columns=[SCRIPT_NAME, MATHTEXT_NAME, CJK_NAME, LONG_NAME, *map("c{}".format, range(76))],
    )
    signal = frame.iloc[:, :5] @ [3, 2.5, 2, 2, 2]
    frame["c0"] = np.array([SCRIPT_NAME, MATHTEXT_NAME, CJK_NAME, LONG_NAME])[np.digitize(frame["c0"], [-0.7, 0, 0.7])]
    labels = np.array([SCRIPT_NAME, MATHTEXT_NAME, CJK_NAME, LONG_NAME, "_hidden", *map("class {}".format, range(21))])
    is_classifier = request.param == "classifier"
    frame[target := SCRIPT_NAME + CJK_NAME + LONG_NAME] = (
        labels[pd.qcut(signal, 26, labels=False)] if is_classifier else 1e5 * signal
    )
    model = (TabularClassifier if is_classifier else TabularRegressor)("fast", random_state=0).fit(frame[:1000], target)
    model.report(path := tmp_path_factory.mktemp(request.param) / "report.html", frame[1000:], target)
    return path


def test_the_report_is_one_small_file_with_escaped_names(report_path):
    page = report_path.read_text("utf-8")
    assert report_path.stat().st_size < 1_000_000
    assert "<script" not in page
    assert not re.findall(r"""(?:href|src)=["'](?!#|data:)|url\((?!#)""", page)
    assert f">{MATHTEXT_NAME}</text>" in html.unescape(page)
    assert 'id="seen"' not in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_no_label_is_clipped_or_overlaps_in_a_browser(report_path, tmp_path):
    # Without the Content-Security-Policy, an injected script would run, as the layout check does.
    page = re.sub("<meta http-equiv.*>", "", report_path.read_text("utf-8"))
    page = page.replace("</body>", LAYOUT_CHECK_SCRIPT + "</body>")
    (tmp_path / "page.html").write_text(page, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    layout = json.loads(html.unescape(re.search("<body.*?>(.*)</body>", dom, re.DOTALL)[1]))
    assert (layout["defects"], layout["scriptCount"]) == ([], 0)
    assert layout["title"].startswith(f"A model of {SCRIPT_NAME}{CJK_NAME}")
    assert layout["plotCount"] >= 12
    assert re.search(r"against\s+\S+ for a linear model and\s+\S+ for guessing", layout["text"])


def test_the_report_warns_about_training_rows(price_model, generate_homes, tmp_path):
    price_model.report(tmp_path / "r.html", *generate_homes(4000, 0))
    page = " ".join((tmp_path / "r.html").read_text("utf-8").split())
    assert "These are rows that the model was trained on" in page
    assert f"RMSE is <strong>{price_model.model_.record.scores['rmse']:.3g}</strong>" in page


def test_the_linear_model_reaches_the_noise_of_a_linear_target(price_model, generate_homes):
    noise_std = np.sqrt(np.mean((2 + 30 * np.linspace(0, 1, 1000) ** 2) ** 2))
    assert compute_linear_scores(price_model.view(*generate_homes(3000, 1)))["rmse"] == pytest.approx(
        noise_std, rel=0.06
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", ["labels", "xor", "no hidden layer", "one class"])
def test_unusual_models_get_a_report(case, tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 2))
    model, X, y = {
        "labels": (MLPClassifier(max_iter=2), X, X > 0),
        "xor": (Network([4], "sigmoid"), [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]),
        "no hidden layer": (Network([], "gaussian"), X[:, :1], X),
        "one class": (TabularClassifier("fast"), X, ["a"] * 60),
    }[case]
    model.fit(X, y).report(tmp_path / "r.html", X, y)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert page.count("<svg") >= 8
    assert 'id="seen"' in page


def test_plots_return_axes_that_hold_the_numbers(price_model, generate_homes):
    X, y = generate_homes(500, 1)
    context, ax = price_model.view(X, y), Figure().subplots()
    assert plots.residuals(context, ax=ax) is ax
    np.testing.assert_allclose(
        ax.collections[0].get_offsets(), np.c_[price_model.predict(X), y - price_model.predict(X)]
    )
    low, high = price_model.predict_interval(X, 0.9)
    coverages = dict(plots.coverage(context, ax=Figure().subplots()).lines[1].get_xydata())
    assert coverages[0.9] == np.mean((low <= y) & (y <= high))
    importance_axes = plots.importance({MATHTEXT_NAME: 2.0, "b": 1.0})
    importance_axes.figure.canvas.draw()
    assert isinstance(importance_axes, Axes)
    assert [bar.get_width() for bar in importance_axes.patches] == [2, 1]


def test_the_confusion_plot_matches_scikit_learn():
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = np.array(["a", "b", "c"])[X.argmax(axis=1)]
    model = Network(loss="softmax", epochs=2, random_state=0).fit(X, y)
    counts = [int(text.get_text()) for text in plots.confusion(model.view(X, y), Figure().subplots()).texts]
    assert counts == confusion_matrix(y, model.predict(X)).ravel().tolist()


def test_a_report_path_must_end_in_html(price_model, generate_homes, tmp_path):
    X, y = generate_homes(30, 1)
    (tmp_path / "homes.csv").write_text("original")
    for path in tmp_path / "homes.csv", tmp_path / "report.pdf", X:
        with pytest.raises(FlashMLPError, match=r"ends in \.html"):
            price_model.report(path, X, y)
    assert [path.read_text(encoding="utf-8") for path in tmp_path.iterdir()] == ["original"]


def test_a_plot_for_another_task_is_rejected(price_model, generate_homes):
    regression_context, classification_context = (
        price_model.view(*generate_homes(30, 1)),
        Network([], "softmax").build(1, 2).view([[0], [1]], [0, 1]),
    )
    for context, unsupported_plots in (
        (regression_context, [plots.confusion, plots.calibration]),
        (classification_context, [plots.residuals, plots.coverage]),
    ):
        for plot in unsupported_plots:
            with pytest.raises(FlashMLPError, match=f"The {plot.__name__} plot is not for"):
                plot(context)


@pytest.mark.parametrize("class_count", [2, 3])
def test_the_linear_model_matches_logistic_regression(class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 3))
    y = (2 * X + rng.gumbel(size=X.shape))[:, :class_count].argmax(axis=1)
    context = Network([], "softmax").build(3, class_count).view(X, y)
    expected = -cross_val_score(LogisticRegression(), X, y, scoring="neg_log_loss").mean()
    assert compute_linear_scores(context)["log_loss"] == pytest.approx(expected, rel=0.03)
