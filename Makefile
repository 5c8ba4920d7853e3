# PYTHON selects the interpreter (default: the first Python 3.14 or later found), and VENV the environment's directory.
VENV ?= .venv
BIN := $(VENV)/bin
CANDIDATES := $(if $(PYTHON),'$(PYTHON)',python3 python3.14 python3.15 python)
PRINT_EXECUTABLE := import sys; sys.version_info >= (3, 14) or sys.exit(1); print(sys.executable)

# If pyenv lacks the version in .python-version, its shims fail in this directory.
# So each candidate is also tried from outside it, and with the version that its name implies.
INTERPRETER = $(shell exec 2>/dev/null; for name in $(CANDIDATES); do \
	"$$name" -c '$(PRINT_EXECUTABLE)' || (cd / && "$$name" -c '$(PRINT_EXECUTABLE)') || \
	PYENV_VERSION=$$(echo "$$name" | tr -cd 0-9.) "$$name" -c '$(PRINT_EXECUTABLE)' && break; done)
NO_INTERPRETER := Python 3.14 or later is required (tried $(CANDIDATES)). Install it, or pass PYTHON=/path/to/python

.PHONY: demo test lint bench venv

demo: $(VENV)/with-core
	$(BIN)/flashmlp demo

test: $(VENV)/with-test
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/speed.py all --chart docs/figures/speed.png
	$(BIN)/python benchmarks/steadiness.py
	$(BIN)/python benchmarks/fashion.py

venv: $(BIN)/pip

# Not bin/python, which exists even after ensurepip has failed.
$(BIN)/pip:
	"$(or $(INTERPRETER),$(error $(NO_INTERPRETER)))" -m venv $(VENV)

# Each stamp file records that the project is installed with that extra.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
