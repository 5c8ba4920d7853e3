"""The array annotation that every layer of the package shares."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
