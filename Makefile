PYTHON ?= python3
BIN := .venv/bin

PAGES := labextension/prebuilt/package.json
NPM := PATH="$(CURDIR)/$(BIN):$$PATH" npm --prefix labextension
WITH_BROWSER := tests/browser/with-chromium

.PHONY: setup demo lab lint test bench

setup: $(PAGES)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# pip copies the extension once, so the copy makes way for a link to what is built here.
$(PAGES): .venv/installed $(shell find labextension/src labextension/style -type f)
	$(NPM) run build
	rm -rf .venv/share/jupyter/labextensions/clustersession
	ln -s ../../../../labextension/prebuilt .venv/share/jupyter/labextensions/clustersession

# A peer for the benchmarks. Its pins clash with Ray's, so it has an environment of its own.
.venv-torchft/installed: constraints.txt
	$(PYTHON) -m venv .venv-torchft
	.venv-torchft/bin/pip install --quiet --constraint constraints.txt \
		torchft==0.2.0 numpy opentelemetry-sdk==1.39.0
	touch $@

demo: setup
	$(BIN)/clustersession demo

lab: setup
	$(BIN)/jupyter lab --notebook-dir notebooks notebooks/1-first-steps.ipynb

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(NPM) run lint

test: lint
	$(NPM) test
	$(WITH_BROWSER) $(BIN)/pytest --ignore tests/cluster
	tests/cluster/in-bed $(BIN)/pytest tests/cluster

bench: setup .venv-torchft/installed
	$(WITH_BROWSER) $(BIN)/python -m tests.benchmarks $(ONLY)
	tests/cluster/in-bed $(BIN)/python -m tests.benchmarks $(ONLY)
