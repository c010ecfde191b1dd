PYTHON ?= python3
BIN := .venv/bin

PAGES := labextension/prebuilt/package.json
NPM := PATH="$(CURDIR)/$(BIN):$$PATH" npm --prefix labextension
WITH_BROWSER := tests/browser/with-chromium
FROM_CONDA := .venv-openmpi5/installed .venv-python27/installed

.PHONY: setup demo lab docs lint engines test test-local test-cluster soak bench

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

# What the tests of the MPI and roles runtimes run, each in an environment of its own.
.venv-tensorflow/installed:
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/pip install --quiet tensorflow-cpu==2.22.0
	touch $@

.venv-openmpi5/installed: PACKAGE := openmpi=5.0.11
.venv-python27/installed: PACKAGE := python=2.7
$(FROM_CONDA):
	rm -rf $(@D)
	-micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge $(PACKAGE) \
		&& touch $@

# Without micromamba or its packages, the tests that need them skip, and say so.
engines: .venv-tensorflow/installed $(if $(shell command -v micromamba),$(FROM_CONDA))

demo: setup
	$(BIN)/clustersession demo

lab: setup
	$(BIN)/jupyter lab --notebook-dir notebooks notebooks/1-first-steps.ipynb

# The manual, as a site in site/. Any warning fails, such as one for a broken link.
docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . site

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(NPM) run lint

# The two suites spend much of their time waiting, so they run side by side.
test: lint docs engines
	$(NPM) test
	tests/cluster/in-bed true # it installs Open MPI, which the local tests use too
	$(WITH_BROWSER) true
	$(MAKE) --jobs 2 --keep-going --output-sync test-local test-cluster

test-local:
	$(WITH_BROWSER) $(BIN)/pytest --ignore tests/cluster

test-cluster:
	tests/cluster/in-bed $(BIN)/pytest tests/cluster

soak: setup
	tests/cluster/in-bed $(BIN)/pytest --capture no tests/soak/long.py

# For a machine with a GPU. It needs no .venv and no network. ONLY names some of the checks.
.PHONY: test-gpu gpu-libraries
test-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu $(ONLY)

# Puts what `test-gpu` needs besides torch into the repository, to be copied along with it.
gpu-libraries:
	$(PYTHON) -m pip install --quiet --upgrade --constraint constraints.txt \
		--target tests/gpu/libraries cloudpickle nvidia-ml-py pathspec psutil

bench: setup .venv-torchft/installed
	$(WITH_BROWSER) $(BIN)/python -m tests.benchmarks $(ONLY)
	tests/cluster/in-bed $(BIN)/python -m tests.benchmarks $(ONLY)

# Not part of `test`, since it downloads three environments. ONLY=wheel, git or conda picks one.
.PHONY: test-install
test-install: .venv/installed
	$(WITH_BROWSER) $(BIN)/python -m tests.install $(ONLY)
