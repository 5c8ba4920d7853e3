"""Coverage and width of intervals on the regression tables of a directory, with a quarter of each as the test set.

The directory is as for accuracy.py.
The width is relative to that of constant-width intervals that cover as many of the same rows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from accuracy import load_tables
from sklearn.model_selection import train_test_split

from flashmlp import TabularRegressor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--only", nargs="+", metavar="TABLE")
parser.add_argument("--preset", default="balanced")
parser.add_argument("--coverage", type=float, default=0.9)
parser.add_argument("--split", type=int, default=0)
args = parser.parse_args()

print("| table | test rows | covered | relative width | fit, seconds |\n|---|---|---|---|---|")
for name, is_classification, frame, y in load_tables(args.directory, args.only):
    if is_classification:
        continue
    X, X_test, y, y_test = train_test_split(frame, y, test_size=0.25, random_state=args.split)
    start_time = time.perf_counter()
    model = TabularRegressor(args.preset, random_state=0).fit(X, y)
    seconds = time.perf_counter() - start_time
    lower, upper = model.predict_interval(X_test, args.coverage)
    coverage = np.mean((lower <= y_test) & (y_test <= upper))
    relative_width = np.mean(upper - lower) / (2 * np.quantile(np.abs(y_test - model.predict(X_test)), coverage))
    print(f"| {name} | {len(y_test):,} | {coverage:.1%} | {relative_width:.2f} | {seconds:.1f} |", flush=True)
