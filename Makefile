PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo notebooks check-install test test-all lint bench bench-quick setup

demo: $(READY)
	$(BIN)/sudoku-interp localise

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-all: $(VENV)/.extras
	$(BIN)/pytest
	$(MAKE) check-install

check-install: $(READY)
	$(BIN)/python tools/check_install.py

notebooks: $(VENV)/.jupyter
	$(BIN)/jupyter lab --config=notebooks/lab.json notebooks/1_tour.ipynb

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

$(VENV)/.jupyter: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt --editable ".[jupyter]"
	touch $@

$(VENV)/.extras: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt --editable ".[jupyter,ecosystem]"
	touch $@

# torch goes in first and alone, so that pip takes the pinned build before anything asks for a newer one.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt --editable ".[dev]"
	touch $@
