# Every target makes the virtual environment that it needs.

PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PACKAGES := collector commander configs coordinator core entry learner policy worker

.PHONY: run up test test-oldest test-docker test-slurm test-ray lint bench

run: $(VENV)/installed
	$(BIN)/muster run cartpole_ppo

# `docker compose up`, with the run's exit status.
up:
	docker compose up
	exit $$(docker wait $$(docker compose ps --all --quiet coordinator) || echo 1)

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 2

# Python 3.10, with each requirement at its lowest version. Export needs a later torch, so it has a turn of its own.
test-oldest: .venv-oldest-video/installed .venv-oldest-onnx/installed
	.venv-oldest-video/bin/pytest -n 2 --ignore tests/policy/export
	.venv-oldest-onnx/bin/pytest tests/policy/export

test-docker: $(VENV)/installed-dev
	$(BIN)/pytest -m docker

test-slurm: $(VENV)/installed-dev
	$(BIN)/pytest -m slurm

test-ray: $(VENV)/installed-dev $(VENV)/installed-ray
	$(BIN)/pytest -m ray

# Each folder X installs as muster.X. The link shows the checkers and editors the same.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../.. build/typing/muster
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy $(addprefix -p muster.,$(PACKAGES))
	$(BIN)/mypy clients/muster_client.py

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.speed

.venv-oldest-%/installed: setup.cfg
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python docker/requirements.py sweep,test,$* --lowest > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --requirement $(@D)/requirements.txt --editable .
	touch $@

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
