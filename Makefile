PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench gpu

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

gpu: .venv/.test
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU.')"
	$(BIN)/python -m pytest -q -m cuda
	$(BIN)/python benchmarks/speed.py --only peer
	$(BIN)/python benchmarks/public.py examples --images 512 --device cuda
	$(BIN)/python benchmarks/throughput.py --only feeding
	$(BIN)/python benchmarks/training.py rate

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) ".[$*]"
	touch $@
