"""Run programs from Python."""
