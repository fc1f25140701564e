# test-gpu and bench-gpu install nothing: they use the torch that $(PYTHON) already has.
PYTHON ?= python3
LINKS = $(CURDIR)/build/links
UNINSTALLED = PYTHONPATH="$(LINKS):$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -P

.PHONY: links test-gpu bench-gpu test-triton

# The package as an install lays it out, with `optgen.optim` and `optgen.specs` inside.
links:
	@rm -rf "$(LINKS)" && mkdir -p "$(LINKS)/optgen"
	@ln -s "$(CURDIR)"/optgen/* "$(LINKS)/optgen"
	@ln -s "$(CURDIR)/generated" "$(LINKS)/optgen/optim"
	@ln -s "$(CURDIR)/specs" "$(LINKS)/optgen/specs"

test-gpu: links
	$(PYTHON) -c "import triton"
	OPTGEN_REQUIRE_GPU=1 OPTGEN_WIDE=1 $(UNINSTALLED) -m pytest -p tests.gpu.bare --import-mode=append -rsfE $(ARGS)

bench-gpu: links
	$(UNINSTALLED) -m benchmarks.gpu $(ARGS)

test-triton: $(VENV)/.tests
	OPTGEN_WIDE=1 $(PYTEST) tests/gpu
