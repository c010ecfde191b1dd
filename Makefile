PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo lint test bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# A peer for the benchmarks. Its pins clash with Ray's, so it has an environment of its own.
.venv-torchft/installed: constraints.txt
	$(PYTHON) -m venv .venv-torchft
	.venv-torchft/bin/pip install --quiet --constraint constraints.txt \
		torchft==0.2.0 numpy opentelemetry-sdk==1.39.0
	touch $@

demo: setup
	$(BIN)/clustersession demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --ignore tests/cluster
	tests/cluster/in-bed $(BIN)/pytest tests/cluster

bench: setup .venv-torchft/installed
	$(BIN)/python -m tests.benchmarks $(ONLY)
	tests/cluster/in-bed $(BIN)/python -m tests.benchmarks $(ONLY)
