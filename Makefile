PYTHON ?= python3
BIN := .venv/bin
LATEST ?= .venv-latest

.PHONY: run test test-gpu test-latest lint

run: .venv/installed
	$(BIN)/graphfence generate HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --chat \
		--prompt "Why is the sky blue?" --temperature 0 --max-new-tokens 48

# Hundreds of processes import the package, and Python may be set to keep no bytecode.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# Every kernel, mode and rank count. It uses the Python that has your CUDA build of PyTorch.
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'there is no GPU')"
	$(PYTHON) -m pytest -n 8 --maxschedchunk 1 -m "gpu and not slow" tests/inference/kernels \
		tests/inference/engine/test_on_gpu.py tests/cli/test_parity.py

# The tests of `make test` on the newest release of every dependency, as `pip install` gives.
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
