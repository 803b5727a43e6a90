PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-system lint benchmark

run: .venv/installed
	$(BIN)/cortexserve serve $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not system" $(ARGS)

test-system: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m system $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@ .venv/installed
