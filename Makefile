PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test quick lint coverage docs check-package check-gpu check-arm

demo: .venv/.core
	$(BIN)/rewardcli demo
	@echo; echo "First put rewardcli on your PATH: source $(BIN)/activate"

test: .venv/.dev .venv/trl-prm
	$(BIN)/pytest --numprocesses 2

quick: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict rewardcli
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_private_names.py rewardcli
	$(BIN)/rewardcli audit rewardcli --fail-on note

coverage: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --cov --cov-report=term-missing:skip-covered --cov-fail-under=90

docs: .venv/.dev
	$(BIN)/python docs/generate.py

check-package: .venv/.dev
	bash .ci/check-package

# Without the first line, every test would skip and the target would pass.
check-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; torch.accelerator.is_available() or sys.exit("torch sees no GPU here.")'
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

check-arm: .venv/.core
	bash .ci/check-arm

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev,hf,math,parquet,signal,tensorboard]"
	touch $@ .venv/.core

# Later releases of TRL have no PRM trainer, so one test reads this copy.
.venv/trl-prm: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ trl==1.10.0
