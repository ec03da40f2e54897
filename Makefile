# Every target sets up what it needs in $(VENV). Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# A strict editable install is a tree of links, which type checkers can follow.
EDITABLE := --config-settings editable_mode=strict --editable
SOURCES := $(sort $(shell find core storage actors runtime sim console -type f -not -name '*.pyc'))

LOWEST := $(VENV)-lowest
# The tests that lean hardest on each dependency.
LOWEST_TESTS := tests/core tests/runtime/test_schedules.py tests/runtime/test_encrypted.py \
	tests/runtime/plugins/test_telemetry.py tests/storage/test_conformance.py tests/sim/test_scripts.py \
	tests/console/test_api.py tests/console/test_commands.py tests/integrations/test_hatchet.py \
	tests/storage/test_redis.py tests/storage/test_redis_setup.py

DOCS := $(VENV)-docs
# The tests start hundreds of processes, each of which would otherwise compile perdure again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lowest lint docs bench chaos chaos-orders hunt mutants install dev FORCE

demo: install
	$(BIN)/perdure demo

test: dev
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest $(LOWEST_TESTS) $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p perdure
	$(BIN)/lint-imports

docs: $(DOCS)/installed
	$(DOCS)/bin/mkdocs $(or $(ARGS),build)

bench: dev
	$(BIN)/python -m benchmarks $(ARGS)

chaos: dev
	$(BIN)/python -m tests.chaos $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.chaos.orders)

chaos-orders: dev
	$(BIN)/python -m tests.chaos.orders $(ARGS)

hunt: dev
	$(BIN)/python -m tests.sim.hunt $(ARGS)

mutants: dev $(VENV)/mutation-tools
	$(BIN)/python -m tests.mutants $(ARGS)

install: $(VENV)/installed
dev: $(VENV)/tools $(VENV)/installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/tools: pyproject.toml | $(BIN)/python
	$(PIP) install $(EDITABLE) '.[dev]'
	@touch $@

$(VENV)/mutation-tools: | $(BIN)/python
	$(PIP) install 'cosmic-ray>=8.9' 'coverage>=7.10'
	@touch $@

$(VENV)/installed: pyproject.toml $(VENV)/sources
	$(PIP) install $(EDITABLE) .
	@touch $@

$(LOWEST)/installed: pyproject.toml tests/lowest.py $(VENV)/sources
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip --quiet --disable-pip-version-check install --no-compile \
		--requirement $(LOWEST)/requirements.txt $(EDITABLE) .
	@touch $@

# The reference is read from the source, so perdure's dependencies are not needed. ruff formats its signatures.
$(DOCS)/installed: pyproject.toml $(VENV)/sources
	$(PYTHON) -m venv $(DOCS)
	$(DOCS)/bin/python -m pip --quiet --disable-pip-version-check install \
		'mkdocs>=1.6.1' 'mkdocs-material>=9.8.3' 'mkdocstrings-python>=2.0.12' 'ruff>=0.12'
	$(DOCS)/bin/python -m pip --quiet --disable-pip-version-check install --no-deps $(EDITABLE) .
	@touch $@

# Rewritten only when a file comes or goes, which is when the links must be made again.
$(VENV)/sources: FORCE | $(BIN)/python
	@echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@
