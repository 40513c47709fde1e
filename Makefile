# Each target sets up what it needs in .venv. The machine needs only Python and Rust.
PYTHON ?= python3
VENV := .venv
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := $(VENV)/bin
# SAELens and sparsify have an environment of their own, with an older transformers.
SAELENS := $(VENV)-saelens
TEST_TOOLS := pytest pytest-xdist hypothesis peft
PARALLEL := --numprocesses auto --maxprocesses 4
# The tests of all that the `hf` extra promises, which is less than `accelerate` needs.
HF_TESTS := tests/harvest tests/atlas/torch tests/cli -k "not accelerate"

.PHONY: demo quick test test-floors lint bench gpu gpu-suite wheel check-installs build

demo: $(VENV)/.has-hf $(VENV)/.has-report build
	$(BIN)/vortex-rs demo --report report.html

quick: $(VENV)/.has-dev build
	$(BIN)/pytest $(PARALLEL) --quiet -m "not slow" -k "not triton"

test: $(VENV)/.has-dev $(SAELENS)/.ready lint
	cargo test --release --workspace
	$(BIN)/pytest $(PARALLEL)
	$(SAELENS)/bin/pytest $(PARALLEL) $(HF_TESTS)

# The oldest release of each dependency that pyproject.toml admits. transformers has two floors.
FLOORS := $(VENV)-floors
INSTALL_FLOORS := $(BIN)/uv pip install --quiet --python $(FLOORS) --resolution lowest-direct \
	--requirements pyproject.toml --extra dask --extra arrow --extra report
test-floors: $(SAELENS)/.ready wheel build
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(INSTALL_FLOORS) --extra hf
	$(BIN)/uv pip install --quiet --python $(FLOORS) $(TEST_TOOLS)
	$(BIN)/uv pip install --quiet --python $(FLOORS) --no-deps dist/*.whl
	$(FLOORS)/bin/pytest $(PARALLEL) $(HF_TESTS)
	$(INSTALL_FLOORS) --extra accelerate
	$(FLOORS)/bin/pytest $(PARALLEL)

lint: $(VENV)/.has-dev build
	cargo fmt --check
	cargo clippy --release --all-targets -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest vortex_rs._native

bench: $(VENV)/.has-bench build
	$(BIN)/python -m benches $(SUITES)

# On Linux, zig links against an old glibc, so that the wheel is portable without a container.
PORTABLE := $(if $(filter Linux,$(shell uname)),--zig --compatibility manylinux2014)
wheel: $(BIN)/uv
	$(BIN)/uv pip install --quiet ziglang
	rm -rf dist
	$(BIN)/maturin build --release --locked --quiet --out dist $(PORTABLE)
	$(BIN)/maturin sdist --out dist

check-installs: wheel
	.ci/check-installs
	.ci/check-resolution

# These need no Rust: they take the extension from python/vortex_rs, and the rest from $(PYTHON).
gpu gpu-suite: export PYTHONPATH := $(CURDIR)/python
gpu:
	$(PYTHON) -m benches gpu

gpu-suite:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 12 -k "triton or chunked or cuda" \
		tests/test_cuda.py tests/torch tests/mamba tests/transformers tests/atlas/torch
	$(PYTHON) -m benches gpu_peers

build: $(BIN)/uv
	$(BIN)/maturin develop --release --uv --quiet

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv maturin

# ggml, a peer in the benchmarks, is to be built for this machine.
$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --requirements pyproject.toml --extra $* --no-binary ggml-python
	touch $@

# It imports vortex_rs from the clone, with the extension that `build` puts there.
$(SAELENS)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirements pyproject.toml \
		--extra hf --extra arrow --extra report --group dictionaries $(TEST_TOOLS)
	echo "$(CURDIR)/python" > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/vortex_rs.pth"
	touch $@
