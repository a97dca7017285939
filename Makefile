MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
TESTS := not slow

.PHONY: setup serve lint pytest test test-all gpu

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: setup
	$(BIN)/onward serve $(MODEL) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "$(TESTS)" $(ARGS)

# The linters run while the tests wait for their kernels to compile.
test test-all: setup
	$(MAKE) --jobs 2 lint pytest $(if $(filter test-all,$@),TESTS=)

# Installs nothing, so that it also runs offline on a machine's own Python.
gpu: SOURCES := $(CURDIR)/protocol:$(CURDIR)/scheduler:$(CURDIR)/worker:$(CURDIR)/server
gpu:
	PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(firstword $(wildcard $(BIN)/python) $(PYTHON)) bench/gpu.py $(ARGS)
