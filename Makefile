PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint policy bench chaos constraints

demo: .venv/.runtime
	$(BIN)/effect-gateway demo

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench.throughput

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.runtime

# Needs uv. Its lock file names registry hosts, so only the export is kept.
constraints:
	uv export --quiet --all-extras --no-hashes --no-annotate --no-header --no-emit-project \
		--output-file constraints.txt
	rm uv.lock
