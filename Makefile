PYTHON ?= python3
BIN := .venv/bin

PAGES := labextension/prebuilt/package.json
NPM := PATH="$(CURDIR)/$(BIN):$$PATH" npm --prefix labextension
WITH_BROWSER := tests/browser/with-chromium
IN_BED := tests/cluster/in-bed
IN_KUBERNETES := tests/kubernetes/kubebed
SIDE_BY_SIDE := --jobs 3 --keep-going --output-sync --no-print-directory
# How many test processes a suite has. Each of the cluster's gets a test bed. Three keep two cores
# busy. With four on two cores, nodes start too slowly for the tests of Slurm's time limits.
WORKERS ?= 3
CHOSEN := -m 'not slow'
# Large packages and folders of which we import little or nothing.
SELDOM_USED := /(tests?|moto|mypy|cfnlint|debugpy|pip|transformers/models|ray/(rllib|serve|llm))/
FROM_CONDA := .venv-openmpi5/installed .venv-python27/installed

.PHONY: setup demo lab docs lint engines system-packages soak bench
.PHONY: check test test-quick test-pages test-local test-cluster test-kubernetes

setup: $(PAGES)

# pip would compile every file on one core, which takes longer than all the rest of the set-up.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(SELDOM_USED)' .venv/lib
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
# The import compiles the modules that are used, or each process of the test would do so.
.venv-tensorflow/installed:
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/pip install --quiet --no-compile tensorflow-cpu==2.22.0
	env -u PYTHONDONTWRITEBYTECODE .venv-tensorflow/bin/python -c 'import tensorflow.compat.v1'
	touch $@

.venv-openmpi5/installed: PACKAGE := openmpi=5.0.11
.venv-python27/installed: PACKAGE := python=2.7
.venv-apptainer/installed: PACKAGE := apptainer=1.4.5
$(FROM_CONDA) .venv-apptainer/installed:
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

# The local tests need the test bed's Open MPI too.
system-packages:
	$(IN_BED) true
	$(WITH_BROWSER) true
	$(IN_KUBERNETES) fetch

# The loop for a change.
check: setup
	$(MAKE) $(SIDE_BY_SIDE) lint test-pages test-quick

test:
	$(MAKE) $(SIDE_BY_SIDE) setup engines system-packages
	$(MAKE) --keep-going --no-print-directory lint-and-cluster test-kubernetes test-local

# The cluster's tests often wait, and the checks that run no tests use those moments.
.PHONY: lint-and-cluster
lint-and-cluster:
	$(MAKE) $(SIDE_BY_SIDE) --jobs 2 test-cluster lint docs test-pages test-wheel

test-quick:
	EXAMPLES=20 $(BIN)/pytest tests/unit

test-pages:
	$(NPM) test

# Files are handed out in their order, so the short unit tests come last and even out the ends.
test-local:
	EXAMPLES=40 $(WITH_BROWSER) $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder \
		$(CHOSEN) --ignore tests/cluster --ignore tests/kubernetes

# Where there can be no test bed, the first command says why, and fails only in CI.
test-cluster:
	bed=$$($(IN_BED) echo built) || exit; test -z "$$bed" || $(BIN)/pytest \
		$(CHOSEN) --dist load --maxschedchunk 1 \
		--tx '$(WORKERS)*popen//python=$(IN_BED) $(BIN)/python' tests/cluster

# One process, since some of these tests stop the bed's kubelet and API server.
test-kubernetes:
	$(IN_KUBERNETES) $(BIN)/pytest $(CHOSEN) tests/kubernetes

.PHONY: test-slow
test-slow: setup engines system-packages
	$(MAKE) --keep-going CHOSEN='-m slow' test-cluster test-kubernetes test-local

.PHONY: soak-kubernetes
soak-kubernetes: setup .venv-apptainer/installed
	$(IN_KUBERNETES) $(BIN)/pytest tests/kubernetes/soak.py

.venv-slurm/installed:
	rm -rf $(@D)
	tests/cluster/bed/fetch-slurm trixie $(@D)
	touch $@

.PHONY: soak-sites
SITE_TESTS := tests/soak/sites.py tests/cluster/test_slurm_sites.py
soak-sites: setup .venv-slurm/installed
	$(IN_BED) $(BIN)/pytest $(SITE_TESTS)
	TESTBED_SLURM="$(CURDIR)/.venv-slurm" $(IN_BED) $(BIN)/pytest $(SITE_TESTS) tests/cluster/test_slurm.py

# The minor releases before those in .venv. They use its copies of what they depend on.
.venv-frameworks/installed: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) \
		transformers==5.26.0 lightning==2.5.6 pytorch-lightning==2.5.6
	touch $@

.PHONY: soak-frameworks
soak-frameworks: setup .venv-frameworks/installed
	SEEDS=5 $(BIN)/pytest tests/soak/frameworks.py
	FRAMEWORKS_PATH="$(CURDIR)/.venv-frameworks" \
		$(BIN)/pytest tests/integration/test_frameworks.py tests/soak/frameworks.py
	$(BIN)/hf download --quiet distilbert/distilgpt2 --include '*.json' --include '*.txt' \
		--include model.safetensors
	$(BIN)/pytest tests/soak/tour.py

# It goes on from the parts that have passed at this commit.
.PHONY: soak-faults
soak-faults: setup
	$(IN_BED) true
	$(BIN)/pytest --verbose --dist load --maxschedchunk 1 \
		--tx '4*popen//python=$(IN_BED) $(BIN)/python' tests/soak/long.py

soak: setup test-slow soak-sites soak-frameworks soak-kubernetes
	FAULTS=$${FAULTS:-2500} $(MAKE) soak-faults
	SEEDS=20 $(BIN)/pytest tests/integration/test_elastic_faults.py -k seeded_random_faults
	SEEDS=10 $(BIN)/pytest tests/integration/test_elastic_models.py -k real_models
	SEEDS=5 $(BIN)/pytest tests/integration/soak_models.py
	SEEDS=8 $(BIN)/pytest tests/soak/sharding.py
	$(BIN)/pytest tests/soak/corpus.py
	EXAMPLES=300 $(BIN)/pytest tests/unit

# For a machine with a GPU. It needs no .venv and no network. ONLY names some of the checks.
.PHONY: test-gpu gpu-libraries
test-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu $(ONLY)

# Puts what `test-gpu` needs besides torch into the repository, to be copied along with it.
gpu-libraries:
	$(PYTHON) -m pip install --quiet --upgrade --constraint constraints.txt \
		--target tests/gpu/libraries cloudpickle numpy nvidia-ml-py pathspec psutil

bench: setup .venv-torchft/installed
	$(WITH_BROWSER) $(BIN)/python -m tests.benchmarks $(ONLY)
	$(IN_BED) $(BIN)/python -m tests.benchmarks $(ONLY)
	$(IN_KUBERNETES) $(BIN)/python -m tests.benchmarks $(ONLY)

# The headline figures, in about five minutes.
.PHONY: bench-quick
bench-quick: setup .venv-torchft/installed
	ROUNDS=3 PAIRS=4 $(BIN)/python -m tests.benchmarks recovery growth loop_overhead empty_cell diagnosis

.PHONY: test-wheel
test-wheel: .venv/installed
	$(WITH_BROWSER) $(BIN)/python -m tests.install --quick pinned

# Not part of `test`, since it downloads three more environments. ONLY=wheel, git or conda picks one.
.PHONY: test-install
test-install: .venv/installed
	$(WITH_BROWSER) $(BIN)/python -m tests.install $(or $(ONLY),wheel git conda)
