# Each target installs what it needs into $(VENV). Only Python 3.11 or later and make are assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More arguments for the target's command: make test ARGS="-k reload", make bench ARGS="enqueue --json out.json"
ARGS ?=

.PHONY: run test lint chaos bench
.NOTPARALLEL:

run: $(VENV)/.installed
	$(BIN)/walq-supervise --config configs/queue.toml $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 3 $(ARGS)

# mypy reads the packages that the tests and benchmarks import.
lint: $(VENV)/.installed-lint $(VENV)/.installed-test $(VENV)/.installed-bench
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks configs
	$(BIN)/lint-imports

chaos: $(VENV)/.installed-test
	$(BIN)/python -m tests.chaos --backend sqlite $(ARGS)
	$(BIN)/python -m tests.chaos --backend postgres $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "walq needs Python 3.11 or later: set PYTHON to one")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
