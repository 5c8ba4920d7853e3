"""The operations that turn predictions into what `predict` returns. Each export target translates them."""

from dataclasses import dataclass

from flashmlp.array_types import Array


@dataclass(frozen=True)
class Identity:
    def apply(self, predictions: Array) -> Array:
        return predictions


@dataclass(frozen=True)
class Threshold:
    """1 in each column whose probability exceeds `value`, and 0 elsewhere."""

    value: float = 0.5

    def apply(self, predictions: Array) -> Array:
        return (predictions > self.value).astype(int)


@dataclass(frozen=True, eq=False)
class ArgMax:
    """One column that holds the label with the highest probability."""

    labels: Array

    def apply(self, predictions: Array) -> Array:
        labels: Array = self.labels[predictions.argmax(axis=1, keepdims=True)]
        return labels


type Decision = Identity | Threshold | ArgMax
