PYTHON ?= python3
BIN := .venv/bin
PACKAGES := build/packages

.PHONY: demo test lint policy bench chaos constraints frameworks
.PHONY: recovery-test check-policy build/policy.wasm packages test-packages

demo: .venv/.runtime
	$(BIN)/effect-gateway demo

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These three need opa. The build is committed, so that the gateway runs without it.
policy: build/policy.wasm
	cp $< policies/default.wasm

check-policy: build/policy.wasm
	for folder in $(wildcard examples/policies/*/); do \
		opa test --fail-on-empty policies/lib $$folder || exit; done
	@cmp $< policies/default.wasm || { echo "Run 'make policy', and commit its build."; exit 1; }

build/policy.wasm:
	opa test --fail-on-empty policies
	mkdir -p build
	cd policies && opa build -t wasm -e gateway/batch/decisions default.rego lib -o ../$@.tar.gz
	tar -xzPOf $@.tar.gz /policy.wasm > $@

# Installs the product in each way that a user can. Tests reach no package index, so this does.
packages: .venv/.dev
	rm -rf $(PACKAGES)
	$(BIN)/python -m build --quiet --outdir $(PACKAGES) .
	$(BIN)/python -m build --quiet --outdir $(PACKAGES) clients/python
	$(call install,wheel,$(PACKAGES)/effect_gateway-*.whl)
	$(call install,git,"git+file://$(CURDIR)")
	$(call install,client,$(PACKAGES)/effect_client-*.whl)

install = $(BIN)/python -m venv --without-pip $(PACKAGES)/$(1) && $(BIN)/python -m pip \
	--python $(PACKAGES)/$(1) install --quiet --no-compile --constraint constraints.txt $(2)

test-packages: packages
	TEST_PACKAGES_DIR=$(PACKAGES) $(BIN)/pytest tests/test_packaging.py

recovery-test: frameworks
	$(BIN)/python -m examples.recovery_test --trials 10 --output build/recovery-test.json

bench: .venv/.dev
	$(BIN)/python -m bench.throughput

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos --effects 100000 --faults 200

# Named for pip, since a failed attempt leaves a python behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "This needs Python 3.11 or newer. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)"; \
		exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
		echo "$(PYTHON) lacks ensurepip. On Debian or Ubuntu: sudo apt-get install python3-venv"; \
		exit 1; }
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv. The first time, this takes about a minute."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv. The first time, this takes about a minute."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.runtime

# With these installed, `make test` also runs the client's adapters. Temporal's needs its server.
frameworks: .venv/.dev
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[frameworks]'

# Needs uv. Its lock file names registry hosts, so only the export is kept.
constraints:
	uv export --quiet --all-extras --no-hashes --no-annotate --no-header --no-emit-project \
		--output-file constraints.txt
	rm uv.lock
