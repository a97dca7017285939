MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup serve lint test gpu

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

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Installs nothing, so that it also runs offline on a machine's own Python.
gpu: SOURCES := $(CURDIR)/protocol:$(CURDIR)/scheduler:$(CURDIR)/worker:$(CURDIR)/server
gpu:
	PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(firstword $(wildcard $(BIN)/python) $(PYTHON)) bench/gpu.py $(ARGS)
