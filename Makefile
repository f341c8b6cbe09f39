PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_VENV ?= .venv-bench

.PHONY: help demo test soak lint brokers bench

help:
	@echo "make demo     watch Tidegate meet an overload; needs no broker"
	@echo "make test     run the tests; pass pytest options in ARGS"
	@echo "make soak     run the long fault tests"
	@echo "make lint     check style, types and import rules"
	@echo "make brokers  keep Kafka and RabbitMQ running for repeated test runs"
	@echo "make bench    compare speed with the bare clients and the peers; pass options in ARGS"

# The tests start hundreds of workers, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/.installed
	$(BIN)/tidegate demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(or $(ARGS),--numprocesses 4)

soak: $(VENV)/.installed-dev
	$(BIN)/pytest -m soak $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

brokers: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.brokers

bench:
	@$(MAKE) --no-print-directory --silent VENV=$(BENCH_VENV) $(BENCH_VENV)/.installed-bench
	@$(BENCH_VENV)/bin/python -m benchmarks.speed $(ARGS)

# The benchmark starts its brokers with the tests' code. A peer that fails to install is shown as missing.
$(VENV)/.installed-bench: pyproject.toml $(VENV)/.installed-peers
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[kafka,rabbitmq]' aio-pika uvloop pytest testcontainers
	@touch $@

$(VENV)/.installed-peers: benchmarks/speed/peers.txt | $(BIN)/pip
	rm -rf $(VENV)/peers
	set -f; grep -v '^#' $< | while read -r peer; do \
		$(BIN)/pip install --quiet --disable-pip-version-check --no-warn-conflicts \
			--target "$(VENV)/peers/$${peer%%[[=]*}" $$peer || true; \
	done
	@touch $@

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "Tidegate needs Python 3.15 or newer, and $(PYTHON) is $$($(PYTHON) --version 2>&1 | grep '^Python' || echo missing)."; \
		echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.15"; \
		exit 1; } >&2
	$(PYTHON) -m venv $(VENV)
