PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The property sweep, and every comparison of a kernel with its plain twin.
KERNEL_TESTS = tests/ops tests/layers tests/models/test_ngram.py

.PHONY: demo gpu test test-slow test-stock test-newest lint notebooks check-iree check-across-jax check-installs

demo: $(VENV)/.installed
	$(BIN)/fnets demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-stock: $(VENV)/.installed-dev
	FNETS_TEST_COMPILER=stock $(BIN)/pytest -q -n 2 --dist worksteal $(KERNEL_TESTS)

test-newest: $(VENV)/.installed-dev
	$(BIN)/python .ci/newest_jax.py $(KERNEL_TESTS)

# With an NVIDIA GPU, this installs JAX's plugin for it. Without one it runs small, on the CPU.
gpu: $(VENV)/.installed-dev
	if command -v nvidia-smi; then $(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[cuda]'; fi
	FNETS_TEST_COMPILER=stock XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -q -n 2 tests/test_promises.py
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

check-iree: $(VENV)/.installed-dev
	$(BIN)/python examples/check_iree.py

check-across-jax: $(VENV)/.installed-dev
	$(BIN)/python .ci/across_jax.py

check-installs: $(VENV)/.installed-dev
	$(BIN)/python .ci/installs.py

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@
