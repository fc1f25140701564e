PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CONSTRAINTS ?= constraints.txt
PIP = $(BIN)/pip install --quiet --constraint $(CONSTRAINTS)
C_FILES = $(wildcard optgen/templates/c/*.[ch] tests/devices/*.c)
PYTEST = $(BIN)/pytest --numprocesses auto --dist worksteal

# The tests import a small part of what they install, so Python compiles it on first use.
LAZY_PIP = $(PIP) --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: generate test test-all test-versions fuzz mutants sanitize test-cross typeset resolve lint format bench bench-all race

# Targets share the environment and generated/, and the long ones use every core anyway.
.NOTPARALLEL:

$(VENV)/.optgen: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.optgen requirements/test.txt requirements/peers.txt
	$(LAZY_PIP) --requirement requirements/test.txt
	$(LAZY_PIP) --no-deps --requirement requirements/peers.txt
	touch $@

generate: $(VENV)/.optgen
	$(BIN)/optgen generate specs --out generated
	$(BIN)/optgen generate lion --plain --out examples/vendored
	mkdir -p build
	draft=build/catalogue-$$$$.md && $(BIN)/optgen explain specs --markdown > $$draft && \
		mv $$draft docs/catalogue.md

test: $(VENV)/.tests
	$(PYTEST)

test-all: $(VENV)/.tests
	$(PIP) --requirement requirements/wide.txt
	OPTGEN_WIDE=1 $(PYTEST)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet .
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy

# The installed torch may be a CPU build, which asks for less than the registry's does.
PLATFORMS = x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-pc-windows-msvc
RESOLVE = MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet \
	--python $(BIN)/python --constraints $(CONSTRAINTS)
resolve: $(PLATFORMS:%=resolve-%)

resolve-%: $(VENV)/.tests
	$(RESOLVE) --python-platform $* --all-extras pyproject.toml requirements/test.txt > /dev/null
	$(RESOLVE) --python-platform $* --no-deps requirements/peers.txt > /dev/null

format: $(VENV)/.tests
	$(BIN)/ruff check --fix-only --quiet --extend-exclude generated .
	$(BIN)/black --quiet --exclude '/(\.|build|generated|specs|optgen/frozen)' .
	$(BIN)/clang-format -i $(C_FILES)

fuzz: $(VENV)/.tests
	OPTGEN_FUZZ_EXAMPLES=2000 OPTGEN_FUZZ_COMPILED=100 $(PYTEST) \
		tests/compiler/test_fuzz.py tests/compiler/test_python_oracle.py

mutants: $(VENV)/.tests
	$(BIN)/python -m tests.checker.sweep $(SPECS)

# Python itself is not built with the sanitizers, so their library must be loaded first.
sanitize: $(VENV)/.tests
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 CC=gcc \
	OPTGEN_CFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all" \
	$(BIN)/pytest --capture=sys -m "not inductor" -k "not vectorises" \
		tests/native/test_kernels.py tests/native/test_c_products.py \
		tests/memory/test_state_dtype.py tests/memory/test_rounding.py

# On Debian: apt-get install gcc-aarch64-linux-gnu qemu-user gcc-mingw-w64-x86-64 wine
test-cross: $(VENV)/.tests
	$(BIN)/pytest tests/devices/cross.py $(ARGS)

# On Debian: apt-get install --no-install-recommends texlive-latex-base
typeset: $(VENV)/.tests
	$(BIN)/python -m tests.explaining.typeset $(SPECS)

# Several GB for each version.
TORCH_VERSIONS ?= 2.11.0 2.16.0
test-versions: $(TORCH_VERSIONS:%=test-torch-%)

test-torch-%: INSTALL = $(BIN)/uv pip install --quiet --python .venv-$*/bin/python \
	--constraints build/constraints-$*.txt
test-torch-%: $(VENV)/.tests
	mkdir -p build
	sed 's/^torch==.*/torch==$*/; /^triton==/d' constraints.txt > build/constraints-$*.txt
	$(PYTHON) -m venv .venv-$*
	$(INSTALL) --editable . --requirements requirements/test.txt
	$(INSTALL) --no-deps --requirements requirements/peers.txt
	$(PYTEST:$(BIN)/%=.venv-$*/bin/%)

bench: $(VENV)/.tests
	$(BIN)/python -m benchmarks.targets
	$(BIN)/python -m benchmarks.matrices

bench-all: bench
	$(BIN)/python -m benchmarks.plain
	$(BIN)/python -m benchmarks.bandwidth
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.peers --plot build/adamw.png
	$(BIN)/python -m benchmarks.low_memory
	$(BIN)/python -m benchmarks.sharded
	$(BIN)/python -m benchmarks.launches

# About half an hour, on one core.
race: $(VENV)/.tests
	$(BIN)/python -m benchmarks.catalogue_race $(ARGS)

include gpu.mk
