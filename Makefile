PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Each core has a worker, so a library's own threads would only spin against the other workers.
# Without bytecode, each process that a test starts would compile netkiln again.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --dist worksteal

demo: $(VENV)/.installed
	$(BIN)/netkiln build resnet18

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev $(VENV)/.installed-tensorflow
	$(PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.speed --networks today main --threads 1 2
	$(BIN)/python -m benchmarks.speed --networks today main --precision int8
	$(BIN)/python -m benchmarks.speed --networks small
	$(BIN)/python -m benchmarks.speed --networks today --precision bf16

# How the generated C differs from that of BASE.
BASE ?= HEAD
replay: $(VENV)/.installed
	$(BIN)/python -m benchmarks.replay $(BASE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@ $(VENV)/.installed

.PHONY: demo test test-slow lint docs bench replay
