PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/installed
	$(BIN)/graphfence generate HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --chat \
		--prompt "Why is the sky blue?" --temperature 0 --max-new-tokens 48

# Hundreds of processes import the package, and Python may be set to keep no bytecode.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes in first, so that no other package chooses its version.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
