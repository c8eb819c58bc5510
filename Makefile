PYTHON ?= python3
BIN := .venv/bin
ARGS ?= mrpc --devices 2

.PHONY: run test lint

run: .venv/.ready
	$(BIN)/python -m parity.run $(ARGS)

test: .venv/.ready
	$(BIN)/python -m pytest -n 2 $(TESTS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
