PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/vqtok encode examples/coffee.jpg -o demo/coffee.npy --force
	$(BIN)/vqtok decode demo/coffee.npy --force
	$(BIN)/vqtok stats examples/coffee.jpg --report demo/report.html --force

test: .venv/.test
	$(BIN)/python -m pytest -q -n 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python benchmarks/speed.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) ".[$*]"
	touch $@
