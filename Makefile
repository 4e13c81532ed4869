PYTHON ?= python3
BIN := .venv/bin
MOCK_CUDA := $(BIN)/python -m tests.gpu.standin
NATIVE := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test test-gpu lint docs bench host-cost report

demo: .venv/installed
	$(BIN)/sdekern demo

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -rfEs

# Runs only the GPU tests, on the mock CUDA runtime. `make test` includes them.
test-gpu: .venv/dev-installed
	OMP_NUM_THREADS=1 $(MOCK_CUDA) $(BIN)/python -m pytest tests/gpu

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/site. A broken link or docstring fails the build.
docs: .venv/dev-installed
	$(BIN)/python -m mkdocs build --strict

bench: .venv/dev-installed
	$(BIN)/python -m pytest benchmarks -q --results benchmarks/results/cpu.json

host-cost: .venv/dev-installed
	SDEKERN_STANDIN_VALUES=0 $(MOCK_CUDA) $(BIN)/python -m pytest benchmarks/test_host_cost.py -q \
		--results benchmarks/results/host_cost.json

report: .venv/dev-installed
	$(BIN)/python -m benchmarks.report

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[all]"
	touch $@

# k-diffusion is a peer for tests and benchmarks, which need none of its training libraries.
.venv/dev-installed: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	$(BIN)/python -m pip install --no-deps k-diffusion==0.1.1.post1
	touch .venv/installed $@
