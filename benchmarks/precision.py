"""Test error of an MLP with precision="auto" relative to "float32", over five seeds, on a directory of tables.

The directory is as for accuracy.py. Inputs are one-hot encoded, and either standardized or unscaled.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import load_tables
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from flashmlp import MLPClassifier, MLPRegressor

SEED_COUNT, MAX_STEP_COUNT = 5, 1000


def compute_test_errors(precision, hidden_layer_sizes, is_classification, X, y):
    X, X_test, y, y_test = train_test_split(
        X, y, test_size=0.25, random_state=0, stratify=y if is_classification else None
    )
    options = {
        "max_iter": min(30, 200 * MAX_STEP_COUNT // len(X)),
        "precision": precision,
        "schedule": "cosine",
        "tol": 0,
    }
    for seed in range(SEED_COUNT):
        model = (MLPClassifier if is_classification else MLPRegressor)(
            hidden_layer_sizes=hidden_layer_sizes, random_state=seed, **options
        )
        model.fit(X, y)
        if is_classification:
            yield log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
        else:
            yield root_mean_squared_error(y_test, model.predict(X_test))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 256])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| table | inputs | auto over float32 | float32's range over its mean |\n|---|---|--:|--:|")
    for name, is_classification, frame, y in load_tables(args.directory):
        raw = pd.get_dummies(frame, dtype=float).fillna(0).to_numpy(float)
        for scaling, X in {"scaled": scale(raw), "raw": raw}.items():
            problem = args.hidden, is_classification, X, y if is_classification else scale(y)
            auto_errors, float32_errors = (
                np.array([*compute_test_errors(precision, *problem)]) for precision in ("auto", "float32")
            )
            ratio, relative_range = np.array([auto_errors.mean(), np.ptp(float32_errors)]) / float32_errors.mean()
            print(f"| {name} | {scaling} | {ratio:.4f} | {relative_range:.4f} |")
