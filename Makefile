PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# cu12 or cu13, by what the driver supports; empty without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | awk 'match($$0, /CUDA Version: [0-9]+/) \
	{ print substr($$0, RSTART + 14, RLENGTH - 14) + 0 < 13 ? "cu12" : "cu13" }')
# The tests compile the CUDA kernels even without a GPU, wherever NVIDIA ships the compiler.
COMPILER := $(or $(CUDA),$(if $(filter Linux,$(shell uname -s)),cu13))
extras = $(addprefix $(VENV)/.with-,$(1))

.PHONY: run test test-portable lint
.NOTPARALLEL:

run: $(VENV)/.installed $(call extras,$(CUDA))
	$(BIN)/python -m numbakern

# TEST_REPORT names a file for a JUnit report.
test: $(call extras,test examples $(COMPILER))
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(if $(TEST_REPORT),--junitxml="$(TEST_REPORT)")

# Compiles for a processor with no particular instructions, which selects the portable SIMD form.
test-portable: $(call extras,test)
	NUMBA_CPU_NAME=generic $(BIN)/python -m pytest -n auto --maxprocesses 8 -m "kernels and not gpu"

lint: $(call extras,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.with-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/.installed
