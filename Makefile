# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The demo gets the CUDA backend where there is an NVIDIA card. CUDA 13 needs driver 580, and sm_75 in every card.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F, \
	'/^[0-9]/ { cards++; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old++ } END { if (cards) print old ? "cuda12" : "cuda" }')
DEMO_EXTRAS := examples $(CUDA_EXTRA)

.PHONY: demo test test-cuda12 campaign lint docs

demo: $(DEMO_EXTRAS:%=$(VENV)/.has-%)
	$(BIN)/python examples/mnist.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

# Compiles the kernels that `LAZYGRAD_TEST_KERNELS=build/kernels make test` has saved. CUDA 12 cannot share an
# environment with the tests' CUDA 13.
test-cuda12:
	$(MAKE) VENV=build/cuda12 build/cuda12/.has-cuda12
	build/cuda12/bin/python tests/helpers/saved_kernels.py 12 build/kernels

campaign: $(VENV)/.has-test
	PYTHONPATH=tests $(BIN)/python -m differential $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-lint
	$(BIN)/python docs/generate_api.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An extra with one version of cuda-bindings replaces the other version.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	@$(if $(filter cuda cuda12 test,$*),rm -f $(VENV)/.has-cuda $(VENV)/.has-cuda12)
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[$*]"
	touch $@
