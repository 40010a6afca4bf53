PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint study bench peers

demo: .venv/ready
	$(BIN)/upweight demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/ready
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Parity, learning and resume. In one process, since a fast path gives notice of a fault only once.
DEVICE ?= cuda
test-gpu: .venv/ready
	$(BIN)/pytest --device=$(DEVICE) -m any_device

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# As in: make study SST2=downloads/sst2 IWSLT=downloads/iwslt
study: .venv/ready
	$(BIN)/python -m study "$(SST2)" "$(IWSLT)"

# .venv has TRL. The other peers lie over it, so that all sides have one torch and transformers.
TRL_WITH_PPO := .venv-peers/trl-1.12.0

peers: $(TRL_WITH_PPO)/ready .venv-peers/liger/ready

# Options for benchmarks/run.py go in BENCH, as in: make bench BENCH="dpo --runs 1"
bench: export HF_HUB_DISABLE_TELEMETRY = 1
bench: peers
	PYTHONPATH=benchmarks $(BIN)/pytest -q benchmarks --ignore benchmarks/test_ppo_agreement.py
	PYTHONPATH=benchmarks:$(TRL_WITH_PPO) $(BIN)/pytest -q benchmarks/test_ppo_agreement.py
	$(BIN)/python benchmarks/run.py $(BENCH)

.venv-peers/trl-%/ready: | .venv/ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) trl==$*
	touch $@

.venv-peers/liger/ready: | .venv/ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) liger-kernel==0.8.7
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 -e '.[dev]'
	touch $@
