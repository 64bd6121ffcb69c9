PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-all lint bench bench-quick setup

demo: $(READY)
	$(BIN)/sudoku-interp localise

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-all: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench-quick: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py --quick

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py --out results/benchmarks.json

setup: $(READY)

$(VENV)/.bench: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt --editable ".[bench]"
	touch $@

# torch goes in first and alone, so that pip takes the pinned build before anything asks for a newer one.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt --editable ".[dev]"
	touch $@
