PYTHON ?= python3
BIN := .venv/bin
ARGS ?= mrpc --devices 2

.PHONY: run test test-slow test-gpu lint broken

run: .venv/.ready
	$(BIN)/python -m parity.run $(ARGS)

test: .venv/.ready
	$(BIN)/python -m pytest -n 2 $(TESTS)

test-slow: .venv/.ready
	PARITY_SLOW=1 PARITY_NETWORK=1 $(BIN)/python -m pytest -n 2 -m slow $(TESTS)

test-gpu: .venv/.ready
	$(BIN)/python benchmarks/accelerator.py $(GPU_ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A .venv that is half-built, or whose Python has gone, is made afresh.
.venv/.ready: pyproject.toml constraints.txt $(shell $(BIN)/python -c '' 2>/dev/null || echo broken)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Parity needs Python 3.11 or later, and $(PYTHON) is not. Name another: make PYTHON=python3.11" >&2; exit 2; }
	$(BIN)/python -m pip --version >/dev/null 2>&1 && [ -f $@ ] || $(PYTHON) -m venv --clear .venv
	rm -f $@
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
