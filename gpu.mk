# test-gpu and bench-gpu install nothing: they use the torch that $(PYTHON) already has.
PYTHON ?= python3
LINKS = $(CURDIR)/build/links
UNINSTALLED = PYTHONPATH="$(LINKS):$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -P

.PHONY: links test-gpu bench-gpu rehearse-gpu test-triton test-triton-versions

# The package as an install lays it out, with `optgen.optim` and `optgen.specs` inside.
links:
	@rm -rf "$(LINKS)" && mkdir -p "$(LINKS)/optgen"
	@ln -s "$(CURDIR)"/optgen/* "$(LINKS)/optgen"
	@ln -s "$(CURDIR)/generated" "$(LINKS)/optgen/optim"
	@ln -s "$(CURDIR)/specs" "$(LINKS)/optgen/specs"

test-gpu: links
	$(PYTHON) -c "import triton"
	$(UNINSTALLED) -m tests.gpu.run $(ARGS)

bench-gpu: links
	$(UNINSTALLED) -m benchmarks.gpu $(ARGS)

# Both, on the CPU. Interpreted kernels need more than the usual minutes.
rehearse-gpu: $(VENV)/.tests
	$(MAKE) test-gpu bench-gpu PYTHON=$(BIN)/python ARGS="--rehearse --minutes 120"

test-triton: $(VENV)/.tests
	OPTGEN_WIDE=1 $(PYTEST) tests/gpu --ignore tests/gpu/test_cuda.py

# Each Triton goes into a folder of its own, ahead of the environment's.
TRITON_VERSIONS ?= 3.6.0 newest
TRITON_FOLDER ?= $(CURDIR)/build
test-triton-versions: $(TRITON_VERSIONS:%=test-triton-%)

test-triton-%: $(VENV)/.tests
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --upgrade \
		--target "$(TRITON_FOLDER)/triton-$*" $(if $(filter newest,$*),triton,triton==$*)
	PYTHONPATH="$(TRITON_FOLDER)/triton-$*" OPTGEN_WIDE=1 $(PYTEST) tests/gpu/test_ptx.py $(ARGS)
