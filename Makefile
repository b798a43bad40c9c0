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

# Needs opa. The build is committed, so that the gateway runs without it.
policy:
	opa test policies
	cd policies && opa build -t wasm -e gateway/batch/decisions default.rego lib -o build.tar.gz
	tar -xzOf policies/build.tar.gz /policy.wasm > policies/default.wasm 2>/dev/null
	rm policies/build.tar.gz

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
