PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The newest JAX with the tools of development; and fnets from git, with each dependency at its lower bound.
NEWEST = .venv-newest
OLDEST = .venv-oldest
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode
PYTEST = pytest -q -n 2 --dist worksteal

# The three promises, export, traced channels, and the code that looks inside JAX's traces.
ON_EVERY_JAX = tests/test_promises.py tests/test_parallel.py tests/ops/test_sweep.py tests/export \
	$(addprefix tests/concurrency/test_,callbacks.py linen.py programs.py traced.py) \
	$(addprefix tests/,ops/test_masks.py test_checks.py test_compiling.py test_environment.py test_mixing.py)

# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu install-for-gpu run-on-gpu
.PHONY: test test-slow test-rest test-newest test-stock lint notebooks check-bundles check-across-jax check-installs

demo: $(VENV)/.installed
	$(BIN)/fnets demo

test: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m slow

test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/$(PYTEST) -m "newest or not slow" $(ON_EVERY_JAX)

test-stock: $(NEWEST)/.installed
	FNETS_TEST_COMPILER=stock $(NEWEST)/bin/$(PYTEST) -m twin

# With test and test-stock, this makes every test.
test-rest: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m "slow and not twin"

# A GPU machine often has JAX and PyTorch already, and no network, so its own Python is used if that can run fnets.
# Otherwise this installs what it needs, with JAX's plugin for any NVIDIA GPU. Without one it runs small, on the CPU.
gpu:
	if $(PYTHON) -c "import flax, optax, safetensors, tokenizers, torch, xdist, pytest_timeout" 2>/dev/null; \
	then $(MAKE) run-on-gpu GPU_PYTHON=$(PYTHON); \
	else $(MAKE) install-for-gpu && $(MAKE) run-on-gpu GPU_PYTHON=$(BIN)/python; fi

install-for-gpu: $(VENV)/.installed-dev
	if command -v nvidia-smi; then $(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[cuda]'; fi

run-on-gpu: export PYTHONPATH = $(CURDIR)
run-on-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
run-on-gpu:
	$(GPU_PYTHON) benchmarks/gpu.py
	FNETS_TEST_COMPILER=stock $(GPU_PYTHON) -m pytest -q -n 4 tests/test_promises.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

check-bundles: $(VENV)/.installed-dev
	$(BIN)/python .ci/check_bundles.py

check-across-jax: $(OLDEST)/.installed $(NEWEST)/.installed
	$(BIN)/python .ci/across_jax.py $(OLDEST)/bin/python $(NEWEST)/bin/python

check-installs: $(OLDEST)/.installed $(NEWEST)/.installed
	.ci/try_out $(OLDEST)
	XDG_CACHE_HOME=$(abspath $(NEWEST))/cache $(NEWEST)/bin/fnets demo

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable '.[dev]'
	touch $@

# Transformers is there to show that the two can be installed together.
$(NEWEST)/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python '>=3.12' $(NEWEST)
	$(INSTALL) --python $(NEWEST)/bin/python --editable '.[dev]' transformers
	touch $@

# It is made on every run, since it holds the last commit.
.PHONY: $(OLDEST)/.installed
$(OLDEST)/.installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(OLDEST)
	$(INSTALL) --python $(OLDEST)/bin/python --resolution lowest-direct --requirement pyproject.toml
	$(INSTALL) --python $(OLDEST)/bin/python --no-deps --refresh-package fnets "git+file://$(CURDIR)"
	ls $(OLDEST)/lib/*/site-packages/fnets/py.typed
