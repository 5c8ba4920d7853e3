"""Layers, the immutable architecture of a network, and its parameters."""
