# Each target sets up .venv first. TORCH picks the PyTorch build: make test TORCH=torch==2.11.0
PYTHON ?= python3
# A later Python has no builds of the pinned versions, and so gets the newest.
PINNED := python_version < "3.15"
TORCH ?= torch==2.13.0; $(PINNED)
PINS := --constraint constraints.txt
VENV := .venv
NEWEST := .venv-newest
BIN := $(VENV)/bin
# Without these, glibc maps and unmaps each large tensor, and the tests wait for page faults.
MALLOC := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824
PYTEST := $(MALLOC) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
# Most installed modules are never imported, so pip compiles none, and Python must keep those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-newest pins demo lint bench sanitize verify

test: $(VENV)/ready
	$(PYTEST) $(ARGS)

test-newest:
	rm -rf $(NEWEST)
	$(MAKE) test VENV=$(NEWEST) PINS= $(if $(filter file,$(origin TORCH)),TORCH=torch)

pins:
	$(NEWEST)/bin/python .ci/pins.py '$(PINNED)' constraints.txt

demo: $(VENV)/ready
	$(BIN)/python examples/train.py $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/ready
	$(BIN)/python -m bench $(ARGS)

sanitize: $(VENV)/ready
	PATH=$(CURDIR)/$(BIN):$$PATH test/sanitize/run $(ARGS)

verify: $(VENV)/ready
	PYTHONPATH=test/helpers $(BIN)/python -m proofs $(ARGS)

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile $(PINS) '$(TORCH)' --editable '.[dev]'
	touch $@
