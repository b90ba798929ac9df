# Each target sets up .venv first. TORCH picks the PyTorch build: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch>=2.11
BIN := .venv/bin
# Without these, glibc maps and unmaps each large tensor, and the tests wait for page faults.
MALLOC := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824
PYTEST := $(MALLOC) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
# Most installed modules are never imported, so pip compiles none, and Python must keep those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo lint bench sanitize

test: .venv/ready
	$(PYTEST) $(ARGS)

demo: .venv/ready
	$(BIN)/python examples/train.py $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/python -m bench $(ARGS)

sanitize: .venv/ready
	PATH=$(CURDIR)/$(BIN):$$PATH test/sanitize/run $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)' --editable '.[dev]'
	touch $@
