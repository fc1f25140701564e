PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST = $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: generate test test-all lint format bench

$(VENV)/.optgen: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.optgen requirements/test.txt requirements/peers.txt
	$(PIP) --requirement requirements/test.txt
	$(PIP) --no-deps --requirement requirements/peers.txt
	touch $@

generate: $(VENV)/.optgen
	$(BIN)/optgen generate specs --out generated

test: $(VENV)/.tests
	$(PYTEST)

test-all: $(VENV)/.tests
	OPTGEN_WIDE=1 $(PYTEST)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet .
	$(BIN)/mypy

format: $(VENV)/.tests
	$(BIN)/ruff check --fix-only --quiet --extend-exclude generated .
	$(BIN)/black --quiet --exclude '/(\.|build|generated|specs)' .
