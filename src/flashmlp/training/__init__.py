"""The training loop, with its solvers, monitors and step runners. Start with loop.py."""
