PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/ready
	$(BIN)/upweight demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/ready
	$(BIN)/pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Options for benchmarks/run.py go in BENCH, as in: make bench BENCH="dpo --runs 1"
bench: .venv-bench/ready
	.venv-bench/bin/pytest -q benchmarks
	.venv-bench/bin/python benchmarks/run.py $(BENCH)

.venv/ready: PACKAGES = -e '.[dev]'
.venv-bench/ready: PACKAGES = -e . pytest trl==1.20.0

%/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --constraint constraints.txt torch==2.13.0 $(PACKAGES)
	touch $@
