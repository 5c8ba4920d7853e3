"""Test error of a preset on a directory of tables, and an ablation study of its components.

The directory holds NAME.csv.gz for each entry of its datasets.json, which gives "name", "task" and "target".
A quarter of each table is the test set. The error is log-loss for classification and RMSE for regression.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from flashmlp import TabularClassifier, TabularRegressor
from flashmlp.tabular.presets import PRESETS


def load_tables(directory, names=None):
    """Yield each table's name, whether its task is classification, its inputs and its target."""
    for table in json.loads((directory / "datasets.json").read_text()):
        if table["name"] in (names or [table["name"]]):
            frame = pd.read_csv(directory / f"{table['name']}.csv.gz", keep_default_na=False, na_values=[""])
            y = frame.pop(table["target"]).to_numpy()
            yield table["name"], table["task"] != "regression", frame, y


def evaluate_preset(preset, is_classification, frame, y, split_seed):
    X, X_test, y, y_test = train_test_split(
        frame, y, test_size=0.25, random_state=split_seed, stratify=y if is_classification else None
    )
    start_time = time.perf_counter()
    model = (TabularClassifier if is_classification else TabularRegressor)(preset, random_state=0).fit(X, y)
    seconds = time.perf_counter() - start_time
    if not is_classification:
        return root_mean_squared_error(y_test, model.predict(X_test)), np.nan, seconds
    error = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
    return error, np.mean(model.predict(X_test) != y_test), seconds


def generate_ablations(preset):
    def replace_in_templates(**fields):
        return preset._replace(templates=tuple(replace(template, **fields) for template in preset.templates))

    yield "all but the first candidate", preset._replace(templates=preset.templates[:1])
    yield "piecewise-linear encoding", replace_in_templates(bin_count=0)
    yield "periodic embedding", replace_in_templates(frequency_count=0)
    yield "learned embedding gains", replace_in_templates(embedding_gain=1.0, gain_rate_factor=0.0)
    yield "smooth clipping", replace_in_templates(clip_limit=1e6)
    yield "dropout", replace_in_templates(dropout=0.0)
    yield "weight decay", replace_in_templates(weight_decay=0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--split", type=int, default=0)
    parser.add_argument("--ablate", action="store_true")
    args = parser.parse_args()
    tables, errors = list(load_tables(args.directory, args.only)), []
    print("| table | error | error rate | seconds |\n|---|--:|--:|--:|")
    for name, *table in tables:
        error, error_rate, seconds = evaluate_preset(args.preset, *table, args.split)
        errors.append(error)
        print(f"| {name} | {error:.5g} | {error_rate:.4f} | {seconds:.1f} |", flush=True)
    for component, preset in generate_ablations(PRESETS[args.preset]) if args.ablate else ():
        PRESETS["ablated"] = preset
        ratios = np.array([evaluate_preset("ablated", *table, args.split)[0] for _, *table in tables]) / errors
        geometric_mean, worst_table = np.exp(np.log(ratios.clip(0.5, 2)).mean()), tables[ratios.argmax()][0]
        print(f"| without {component} | {geometric_mean:.3f} | {ratios.max():.2f} on {worst_table} |", flush=True)


if __name__ == "__main__":
    main()
