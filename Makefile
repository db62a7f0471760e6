PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml .python-version $(wildcard buildtools/*.py) $(shell find csrc -type f)

.PHONY: demo test lint docs pages gallery install wheel gpu-check

demo: $(VENV)/.installed
	$(BIN)/pcaug fit --config demo

# One thread for each worker, whose idle threads must not spin against the other's.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal --durations=40

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The documentation site, into build/site. zensical.toml explains the copy.
docs: $(VENV)/.installed-dev
	rm -rf build/site-source
	mkdir -p build/site-source/lightning_pcaug
	cp -R README.md CHANGELOG.md docs examples notebooks sweeps build/site-source
	cp -R lightning_pcaug/configs build/site-source/lightning_pcaug
	$(BIN)/zensical build --clean --strict

# The generated pages and pictures, which are committed.
pages: $(VENV)/.installed
	$(BIN)/python docs/scripts/commands.py
	$(BIN)/python docs/scripts/gallery.py --page-only

gallery: $(VENV)/.installed
	$(BIN)/python docs/scripts/gallery.py

install: $(VENV)/.installed

# A portable wheel, into dist/. Needs micromamba, mamba or conda.
wheel:
	bash buildtools/wheel.sh

# Works offline, with the packages that $(PYTHON) already has. ROOT names ModelNet40's directory.
gpu-check:
	PYTHON="$(PYTHON)" ROOT="$(ROOT)" bash benchmarks/gpu-check.sh

$(BIN)/python:
	PYTHON="$(PYTHON)" bash buildtools/create-environment.sh $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ $(VENV)/.installed
