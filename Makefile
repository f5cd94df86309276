PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements-dev.txt
# Where there is a driver, CuPy comes with the CUDA libraries that it needs.
CUPY := $(shell nvidia-smi -L >/dev/null 2>&1 && echo "'cupy-cuda12x[ctk]'")

.PHONY: lab test lint test-gpu bench

lab: .venv/.lab
	$(BIN)/jupyter lab notebooks/tour.ipynb

test: lint
	$(BIN)/pytest $(if $(CUPY),,--numprocesses 2 --dist loadgroup)
	MEMEXPLORER_RECORDER=python $(BIN)/pytest -m "(cupy or standin) and not host"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest --nbmake notebooks

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing: it uses the packages that $(PYTHON) already has.
test-gpu:
	nvidia-smi -L
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest -m "gpu or cupy"
	MEMEXPLORER_RECORDER=python $(PYTHON) -m pytest tests/test_cupy_pools.py

bench: .venv/.dev
	$(BIN)/python benchmarks/everyday.py
	$(BIN)/python benchmarks/dashboard.py
	$(if $(CUPY),$(BIN)/python benchmarks/overhead.py)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml requirements-dev.txt $(wildcard memexplorer/core/*.[ch]) | $(BIN)/python
	$(INSTALL) --editable '.[lab]' $(CUPY)
	touch $@

.venv/.dev: .venv/.lab
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
