PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled as they are first imported, which spares the many that never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements-dev.txt
# The pins are for CUDA 13, which needs driver 580 and compute capability 7.5. Older ones get 12.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NF == 2 && ($$1 + 0 < 580 || $$2 + 0 < 7.5) { old = 1 } END { print old ? 12 : 13 }')
# Where there is a driver, CuPy comes with the CUDA libraries that it needs.
CUPY := $(shell nvidia-smi -L >/dev/null 2>&1 && echo "'cupy-cuda$(CUDA)x[ctk]'")
# A package's builds for the two share their files, so they cannot be installed side by side.
OTHER_CUDA := $(foreach n,$(filter-out $(CUDA),12 13),cupy-cuda$(n)x rmm-cu$(n) librmm-cu$(n))
# GPU containers often run as root, which Jupyter refuses unless told.
AS_ROOT = $(if $(filter 0,$(shell id -u)),--allow-root)

# Tests that read the whole card must have it to themselves.
PARALLEL := $(if $(CUPY),,--numprocesses 2 --dist loadgroup)
GPU_PARALLEL = $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo --numprocesses 6 --dist loadgroup)
TWIN := MEMEXPLORER_RECORDER=python $(BIN)/pytest $(PARALLEL) -m "(cupy or standin) and not host"
RECORDER_TESTS := $(patsubst %,tests/test_%.py,controls cupy_pools histories holders measuring rmm)
RECORDER_TESTS += tests/stress --ignore tests/stress/test_faults.py
PROPERTIES := $(BIN)/pytest tests/rewrite/plan/test_notebooks.py --numprocesses auto --timeout 900

.PHONY: lab test lint test-pins test-gpu test-long test-matrix test-sanitizers bench

lab: .venv/.lab
	$(BIN)/jupyter lab $(AS_ROOT) notebooks/tour.ipynb

# Each worker has one core, on which the idle threads of the other's BLAS would spin.
test: export OPENBLAS_NUM_THREADS := 1
test: export OMP_NUM_THREADS := 1
test: lint
	$(BIN)/pytest $(PARALLEL)
	MEMEXPLORER_HISTORIES=3 $(TWIN) $(RECORDER_TESTS) -k "not eight_threads"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest --nbmake $(PARALLEL) notebooks

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Asks the public index whether the pins fit together, and downloads only their metadata.
# pip would take a local wheel first, such as a CPU build of PyTorch, which needs other packages.
test-pins: .venv/.dev
	for python in 3.11 3.12 3.13 3.14; do \
		echo 'cupy-cuda13x[ctk]' | $(BIN)/uv pip compile - requirements-*.txt pyproject.toml \
			--extra lab --extra dask --only-binary :all: --no-config --quiet \
			--python-version $$python --python-platform x86_64-manylinux_2_28 >/dev/null || exit; \
	done

# Installs nothing: it uses the packages that $(PYTHON) already has.
test-gpu:
	nvidia-smi -L
	$(PYTHON) setup.py --quiet build_ext --inplace
	MEMEXPLORER_CELLS=12 MEMEXPLORER_FAILING=40 $(PYTHON) -m pytest $(GPU_PARALLEL) -m "(gpu or cupy) and not whole_card"
	$(PYTHON) -m pytest -m whole_card
	MEMEXPLORER_RECORDER=python $(PYTHON) -m pytest tests/test_cupy_pools.py

# Every stress in full, and the plans of generated notebooks: 5,000 on NumPy, and 300 on a GPU.
test-long: .venv/.dev
	MEMEXPLORER_FULL=1 $(BIN)/pytest tests/stress $(PARALLEL) --timeout 1800 -rP
	MEMEXPLORER_RECORDER=python $(BIN)/pytest tests/stress -k "eight_threads and cupy"
	MEMEXPLORER_FULL=1 $(BIN)/pytest $(PARALLEL) -m long
	MEMEXPLORER_FULL=1 $(BIN)/pytest $(PARALLEL) tests/spill/test_spill_histories.py
	$(TWIN) --ignore tests/rewrite --ignore tests/stress
	$(BIN)/python benchmarks/soak.py
	MEMEXPLORER_PARTS=40 MEMEXPLORER_HISTORIES=1000 $(BIN)/pytest tests/test_histories.py $(PARALLEL)
	MEMEXPLORER_FAILING=200 $(BIN)/pytest tests/test_failing_cells.py $(PARALLEL)
	MEMEXPLORER_PARTS=20 MEMEXPLORER_CELLS=5000 $(PROPERTIES) -k test_numpy
	MEMEXPLORER_PARTS=10 MEMEXPLORER_CELLS=300 $(PROPERTIES) -k test_gpu
	MEMEXPLORER_PARTS=10 MEMEXPLORER_WHOLE=300 $(BIN)/pytest tests/rewrite/plan/test_whole_generated.py $(PARALLEL)

test-matrix:
	tests/matrix/stacks.sh $(STACKS)

test-sanitizers: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" tests/matrix/sanitizers.sh

bench: .venv/.dev
	$(BIN)/python benchmarks/everyday.py
	$(BIN)/python benchmarks/scaling.py
	$(INSTALL) matplotlib numba scikit-learn xarray
	$(BIN)/python benchmarks/crowded.py
	$(BIN)/python benchmarks/dashboard.py
	$(if $(CUPY),$(BIN)/python benchmarks/overhead.py)
	PYTHONPATH=tests $(BIN)/python benchmarks/libraries.py
	$(if $(CUPY),$(BIN)/python benchmarks/rewrites.py)
	$(BIN)/python benchmarks/varied.py
	$(BIN)/python benchmarks/hungry.py
	$(BIN)/python benchmarks/whole.py
	$(if $(CUPY),$(BIN)/python benchmarks/spilling.py)
	$(BIN)/python benchmarks/long_notebook.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml requirements-dev.txt $(wildcard memexplorer/core/*.[ch]) | $(BIN)/python
	$(BIN)/python -m pip uninstall --quiet --quiet --yes $(OTHER_CUDA)
	$(INSTALL) --editable '.[lab]' $(CUPY)
	touch $@

# With CUDA 12 the other libraries are left out, and their tests are skipped.
.venv/.dev: .venv/.lab requirements-libraries.txt
ifeq ($(CUDA),13)
	$(INSTALL) --requirement requirements-dev.txt --requirement requirements-libraries.txt
else
	grep -v '^cupy' requirements-dev.txt | $(INSTALL) --requirement /dev/stdin
endif
	touch $@
