# Every target makes the virtual environment that it needs.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PACKAGES := collector commander configs coordinator core entry learner policy

.PHONY: run test test-docker test-slurm test-ray lint bench

run: $(VENV)/installed
	$(BIN)/muster run cartpole_ppo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 2

test-docker: $(VENV)/installed-dev
	$(BIN)/pytest -m docker

test-slurm: $(VENV)/installed-dev
	$(BIN)/pytest -m slurm

test-ray: $(VENV)/installed-dev $(VENV)/installed-ray
	$(BIN)/pytest -m ray

# Each folder X installs as muster.X. The link shows mypy and editors the same.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../.. build/typing/muster
	$(BIN)/mypy $(addprefix -p muster.,$(PACKAGES))

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.speed

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
