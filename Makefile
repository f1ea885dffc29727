# Each target makes the environment that it needs, under .venv/. Nothing is installed anywhere else.
PYTHON ?= python3
PYTEST_ARGS ?=
BENCHMARKS ?=

# The extra that suits the driver. With no driver it is empty, and the NumPy path runs.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
CUDA ?= $(if $(DRIVER_CUDA),$(if $(filter 11 12,$(DRIVER_CUDA)),cuda12,cuda13))

comma := ,
DEMO := .venv/demo$(CUDA:%=-%)
TEST := .venv/test$(CUDA:%=-%)
PEERS := .venv/benchmarks$(CUDA:%=-%)
LINT := .venv/lint
DOCS := .venv/docs
# The pinned NVRTC is CUDA 13's, which a CUDA 12 driver cannot use.
COMPILER := $(if $(filter cuda12,$(CUDA)),nvidia-cuda-nvdisasm,-r requirements-test.txt)
CUDA_SOURCES := $(shell find cuda_src tests/emulator -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint format docs benchmarks multi-gpu

demo: $(DEMO)/ready
	@$(DEMO)/bin/python -m cukern demo

# The workers fill the cores, so threads within NumPy or torch would only spin against each other.
test: $(TEST)/ready
	OMP_NUM_THREADS=1 $(TEST)/bin/python -m pytest -n auto --maxprocesses 8 $(PYTEST_ARGS)

# Rewrites the tables of docs/performance.md, and the README's figures and chart. BENCHMARKS may name only some.
benchmarks: $(PEERS)/ready
	set -f; $(PEERS)/bin/python -m benchmarks $(BENCHMARKS)

# For a machine with several GPUs: checks every collective across all of them, and then times them.
GPUS ?= $(shell nvidia-smi --list-gpus | wc -l)
MPIRUN ?= mpirun -n $(GPUS)
multi-gpu: $(TEST)/ready
	$(TEST)/bin/python -m pytest --require-gpu --require-mpi tests/dist
	$(MPIRUN) $(TEST)/bin/python -m benchmarks.collectives --mpi
	$(MPIRUN) $(TEST)/bin/python -m benchmarks.reduce_scatter --mpi
	$(MPIRUN) $(TEST)/bin/python -m benchmarks.data_parallel

lint: $(LINT)/ready
	$(LINT)/bin/ruff check .
	$(LINT)/bin/ruff format --check .
	$(LINT)/bin/mypy
	$(LINT)/bin/clang-format --dry-run --Werror $(CUDA_SOURCES)

format: $(LINT)/ready
	$(LINT)/bin/ruff format .
	$(LINT)/bin/ruff check --fix .
	$(LINT)/bin/clang-format -i $(CUDA_SOURCES)

docs: $(DOCS)/ready
	$(DOCS)/bin/mkdocs build

$(DEMO)/ready: PACKAGES = -e '.$(CUDA:%=[%])'
$(TEST)/ready: PACKAGES = -e '.[test,dist,models$(CUDA:%=$(comma)%)$(CUDA:cuda%=$(comma)nccl%)]' $(COMPILER)
$(PEERS)/ready: PACKAGES = -e '.[test,dist$(CUDA:%=$(comma)%)]' -r requirements-benchmarks.txt
$(LINT)/ready: PACKAGES = -e '.[test]' -r requirements-lint.txt -r requirements-docs.txt
$(DOCS)/ready: PACKAGES = -e . -r requirements-docs.txt
$(LINT)/ready $(DOCS)/ready: requirements-docs.txt
$(PEERS)/ready: requirements-benchmarks.txt

.venv/%/ready: setup.cfg requirements-test.txt requirements-lint.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES)
	@touch $@
