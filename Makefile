# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
SEEDS ?= 0:5000
SEMANTICS := tests/frontend tests/api tests/transforms tests/ops/test_linear_algebra_rules.py \
	tests/properties
# IREE takes about a second to compile each program.
FEWER_SEMANTICS := tests/frontend tests/api tests/properties
BENCHMARKS := race experts idioms scipy_calls scipy_solvers scipy_densities draws gpt2 training resnet programs functions products bandwidth threads memory \
	peak_memory first_call dynamic_shapes views entries graph_size scaling \
	data_sizes gradient_scaling profiling c_export imported sharding

.PHONY: demo test test-system test-thorough conformance test-gpu fuzz lint bench bench-gpu

demo: $(VENV)/installed
	$(BIN)/numfuse demo

# With this PATH, a test that needs one of the system's programs fails on every machine.
test: $(VENV)/installed-dev
	PATH="$(abspath $(BIN))" $(PYTEST) -m "not system and not thorough and not gpu"

# This target and the next need the Debian packages that .ci/run lists.
test-system: $(VENV)/installed-dev
	$(PYTEST) -m "system and not thorough and not gpu"

test-thorough: $(VENV)/installed-dev
	$(PYTEST) -m "thorough and not gpu"
	$(MAKE) conformance BACKEND=xla
	$(MAKE) conformance BACKEND=simulated_gpu:Assembled
	NUMFUSE_TEST_SEEDS=0:4 $(MAKE) conformance BACKEND=iree SEMANTICS="$(FEWER_SEMANTICS)"

conformance: $(VENV)/installed-dev
	$(if $(BACKEND),,$(error name a back end, as in `make conformance BACKEND=xla`))
	NUMFUSE_TEST_BACKEND=$(BACKEND) $(PYTEST) -m "not thorough" $(SEMANTICS)

test-gpu: $(VENV)/installed-dev $(VENV)/installed-gpu-peers
	NUMFUSE_TEST_BACKEND=cuda $(BIN)/python -m pytest tests/backends/cuda $(SEMANTICS)

fuzz: $(VENV)/installed-dev
	NUMFUSE_TEST_SEEDS=$(SEEDS) $(PYTEST) tests/properties

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-pythran $(VENV)/installed-bench
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

bench-gpu: $(VENV)/installed-gpu-peers
	$(BIN)/python benchmarks/gpu.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) .
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) ".[$*]"
	@touch $@
