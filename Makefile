# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The demo gets the CUDA backend where there is an NVIDIA driver.
DEMO_EXTRAS := examples $(if $(shell command -v nvidia-smi),cuda)

.PHONY: demo test campaign lint docs

demo: $(DEMO_EXTRAS:%=$(VENV)/.has-%)
	$(BIN)/python examples/mnist.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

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

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[$*]"
	touch $@
