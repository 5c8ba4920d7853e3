"""A pytest plugin that makes deprecation warnings errors in child processes too."""

import os


def pytest_configure(config):
    # PYTHONWARNINGS accepts only built-in categories.
    filters = [entry for entry in config.getini("filterwarnings") if "." not in entry]
    os.environ["PYTHONWARNINGS"] = ",".join(filters)
