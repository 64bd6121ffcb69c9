PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# The rehearsal copies a GPU node's software into its own environment.
GPU_PYTHON ?= python3.12
GPU_VENV ?= .venv-gpu
DEVICE ?= cuda
BENCH ?= --out probes/results/benchmarks-gpu.json

.PHONY: reference demo notebooks check-install check-lowest test test-all lint bench bench-quick setup gpu-wheels gpu-check gpu-rehearsal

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
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/run.py --quick

bench: $(VENV)/.bench
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/run.py --out probes/results/benchmarks.json

gpu-wheels: $(READY)
	rm -rf out/wheels
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --platform manylinux2014_x86_64 \
		-r benchmarks/gpu-wheels.txt -c constraints.txt --dest out/wheels

# This runs on the node's own Python, with whatever out/wheels adds to it.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/models:$(CURDIR)/out/site
gpu-check:
	$(if $(wildcard out/wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target out/site out/wheels/*.whl)
	SUDOKU_TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest tests/test_cuda.py $(MORE_TESTS)
	$(PYTHON) benchmarks/run.py --device $(DEVICE) --only sweeps --only training $(BENCH)

gpu-rehearsal: gpu-wheels $(GPU_VENV)/.ready
	$(MAKE) gpu-check PYTHON=$(GPU_VENV)/bin/python DEVICE=cpu BENCH=--tiny MORE_TESTS=tests/engine/test_devices.py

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
