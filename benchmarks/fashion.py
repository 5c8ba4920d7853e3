"""Seconds of training until 784-256-128-10 reaches 89% on Fashion-MNIST's test images, with Adam at batch 120.

The images are Zalando Research's, from Debian's dataset-fashion-mnist.
Evaluation, loading and compilation are not timed.
"""

import argparse
import gzip
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from contenders import create_estimator, create_jax_trainer, create_torch_trainer

LAYER_SIZES, BATCH_SIZE, TARGET_ACCURACY, MAX_EPOCH_COUNT = [784, 256, 128, 10], 120, 0.89, 60


def read_split(directory, split):
    images, labels = (
        np.frombuffer(gzip.decompress((directory / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)


def create_estimator_trainer(package, X, y):
    create_estimator(package, LAYER_SIZES, BATCH_SIZE).partial_fit(X[:2400], y[:2400], classes=range(10))
    model = create_estimator(package, LAYER_SIZES, BATCH_SIZE).set_params(random_state=np.random.RandomState(0))
    return lambda: model.partial_fit(X, y, classes=range(10)), model.predict_proba


CONTENDERS = {
    "flashmlp": lambda X, y: create_estimator_trainer("flashmlp", X, y),
    "scikit-learn": lambda X, y: create_estimator_trainer("sklearn.neural_network", X, y),
    "PyTorch bfloat16": lambda X, y: create_torch_trainer(LAYER_SIZES, BATCH_SIZE, X, y, uses_bf16=True),
    "JAX": lambda X, y: create_jax_trainer(LAYER_SIZES, BATCH_SIZE, X, y),
}


def train_to_target(name, directory):
    run_epoch, compute_scores = CONTENDERS[name](*read_split(directory, "train"))
    X, y = read_split(directory, "t10k")
    epoch_seconds, accuracy = [], 0
    while accuracy < TARGET_ACCURACY and len(epoch_seconds) < MAX_EPOCH_COUNT:
        start_time = time.perf_counter()
        run_epoch()
        epoch_seconds.append(time.perf_counter() - start_time)
        accuracy = np.mean(compute_scores(X).argmax(axis=1) == y)
    print(
        f"| {name} | {accuracy:.1%} | {len(epoch_seconds)} | {np.mean(epoch_seconds):.2f} | {sum(epoch_seconds):.1f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--contender", choices=CONTENDERS)
    args = parser.parse_args()
    if args.contender:
        train_to_target(args.contender, args.directory)
    elif not args.directory.is_dir():
        print(f"Skipped: {args.directory} is missing. Install dataset-fashion-mnist, or pass --directory.")
    else:
        print("| | accuracy | epochs | seconds an epoch | total seconds |\n|---|--:|--:|--:|--:|", flush=True)
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        for contender in CONTENDERS:
            subprocess.run(
                [sys.executable, __file__, "--directory", args.directory, "--contender", contender], env=env, check=True
            )
