"""The public import path of classes and functions, by which pickles name them."""

from importlib import import_module
from typing import Any


def mark_public[T](definition: T) -> T:
    """Make pickles name `flashmlp.NAME`, so that they still load after the definition has moved."""
    definition.__module__ = "flashmlp"
    return definition


def get_public_object(name: str) -> Any:
    """Return `flashmlp.NAME`, for a `__reduce__` method in a module that its definition imports."""
    return getattr(import_module("flashmlp"), name)
