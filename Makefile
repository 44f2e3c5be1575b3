PYTHON ?= python3
BIN := .venv/bin
LATEST ?= .venv-latest

.PHONY: run test test-latest lint

run: .venv/installed
	$(BIN)/graphfence generate HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --chat \
		--prompt "Why is the sky blue?" --temperature 0 --max-new-tokens 48

# Hundreds of processes import the package, and Python may be set to keep no bytecode.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# The same tests on the newest release of every dependency, which is what `pip install` gives.
# mistral-common is there because transformers loads other tokenizers when it is installed.
test-latest:
	$(PYTHON) -m venv $(LATEST)
	$(LATEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]" \
		mistral-common
	$(LATEST)/bin/python -m compileall -q src
	$(LATEST)/bin/pytest -n 2 --dist loadfile -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes in first, so that no other package chooses its version. Its CPU build names no
# Triton, so the one that matches it is asked for here.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]" "triton<3.8; sys_platform == 'linux'"
	touch $@
