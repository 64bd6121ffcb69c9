PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# The rehearsal copies the GPU machine's software into its own environment.
GPU_PYTHON ?= python3.12
GPU_VENV ?= .venv-gpu

.PHONY: reference demo notebooks check-install check-lowest test test-all lint bench bench-quick setup gpu-pack gpu-collect gpu-rehearsal

demo: $(READY)
	$(BIN)/sudoku-interp localise

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-all: $(VENV)/.extras
	$(BIN)/pytest
	$(MAKE) check-install check-lowest

reference: $(READY)
	$(BIN)/python docs/reference.py

check-install: $(READY)
	$(BIN)/python tests/check_install.py

check-lowest: $(READY)
	$(BIN)/python tests/check_lowest.py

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
	$(BIN)/python benchmarks/run.py --out probes/results/benchmarks.json

gpu-pack: $(READY)
	$(BIN)/python benchmarks/gpu_pack.py

gpu-collect: $(READY)
	$(BIN)/python benchmarks/gpu_collect.py $(FROM)

gpu-rehearsal: $(READY) $(GPU_VENV)/.ready
	$(BIN)/python benchmarks/gpu_rehearse.py $(GPU_VENV)/bin/python

setup: $(READY)

$(GPU_VENV)/.ready: benchmarks/gpu-host.txt
	$(GPU_PYTHON) -m venv --clear $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet -r benchmarks/gpu-host.txt
	touch $@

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
$(READY): pyproject.toml models/pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt --editable ".[dev]" --editable models
	touch $@
