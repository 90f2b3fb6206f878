PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD := pyproject.toml setup.py $(wildcard tnt/accelerate/cpu/*.cpp tnt/accelerate/cpu/*.h)

.PHONY: demo test lint

demo: $(VENV)/.has-sklearn
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra, and again whenever the kernels or the dependencies change.
$(VENV)/.has-%: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
