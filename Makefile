# Every target builds the environment that it needs. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := -m pip install --quiet --disable-pip-version-check

RUN_ENV := $(VENV)/.run-installed
DEV_ENV := $(VENV)/.dev-installed
STUBS_ENV := .cache/stubs/.installed
LIVE := $(abspath .cache/live)
LIVE_FILES := $(addprefix $(LIVE)/,llama.cpp/.installed ollama/.installed model.gguf)
llama.cpp_VERSION := 9222
ollama_VERSION := 0.24.0
PROTO_TOOLS := .cache/proto-tools/.installed

export PATH := $(abspath $(dir $(PROTO_TOOLS)))/bin:$(PATH)

.DEFAULT_GOAL := help
.PHONY: help run ui test test-postgres chaos lint stubs bench bench-features bench-holds abuse live \
	check-schema check-browser check-mcp check-install check-oldest check-python proto-tools \
	check-first-release compiled

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

run: $(RUN_ENV) ## Open a chat. MODEL=provider:model picks a real model
	@$(BIN)/sojourn chat $(if $(MODEL),--model '$(MODEL)')

ui: $(RUN_ENV) ## Open the inspector in a browser. MODEL is as for run
	@$(BIN)/sojourn ui $(if $(MODEL),--model '$(MODEL)')

test: compiled ## Run the tests. ARGS go to pytest
	$(BIN)/pytest -n auto $(ARGS)

# These suites never open PostgreSQL, so they would only repeat what `make test` has run.
WITHOUT_POSTGRES := cli comparison core examples manual models outages polyglot replay sdk \
	simulation tools

test-postgres: compiled ## Run them on a throw-away PostgreSQL, with the cluster's. Needs initdb
	$(BIN)/python -m tests.postgres $(BIN)/pytest -n auto \
		$(addprefix --ignore=tests/,$(WITHOUT_POSTGRES)) $(ARGS)

chaos: compiled ## Kill servers under load, then check the promises. ARGS=--help
	$(BIN)/python -m tests.chaos --kills 100 $(ARGS)

lint: $(DEV_ENV) ## Check style, types, the direction of imports and the declared dependencies
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry client server
	$(BIN)/deptry client --config client/pyproject.toml --known-first-party sojourn
	$(BIN)/deptry tests benchmarks scripts --ignore DEP002,DEP004

stubs: $(STUBS_ENV) ## Regenerate client/sojourn/v1 from proto/
	$(<D)/bin/python scripts/generate_stubs.py

bench: compiled ## Compare speed with other frameworks. PEERS=fastest|all|none|a,b; ARGS=--help
	$(BIN)/python -m benchmarks.compare $(if $(PEERS),--peers $(PEERS)) $(ARGS)

bench-features: compiled ## Time each feature at small and large sizes. ARGS=--help
	$(BIN)/python -m benchmarks.features $(ARGS)

abuse: compiled ## Time a bystander while another caller abuses the server. ARGS=--help
	$(BIN)/python -m benchmarks.abuse $(ARGS)

bench-holds: $(DEV_ENV) ## Show how long each extreme input holds the event loop. ARGS pick cases
	$(BIN)/python -m benchmarks.holds $(ARGS)

live: $(DEV_ENV) $(LIVE_FILES) ## Talk to llama.cpp and Ollama. Needs micromamba
	LIVE=$(LIVE) $(BIN)/pytest -sv tests/live/check_conversation.py $(ARGS)

check-schema: $(PROTO_TOOLS) stubs ## Lint the schema, and check that the committed stubs match it
	buf lint proto
	@! git status --porcelain client/sojourn/v1 | grep . || \
		{ echo 'These stubs do not match the schema. Run `make stubs` and commit them.'; exit 1; }

check-browser: compiled ## Drive the inspector in a real browser. Needs chromium
	$(BIN)/pytest tests/web/browser/check_*.py $(ARGS)

check-mcp: $(DEV_ENV) ## Test against two public MCP servers. Needs Node.js and npm
	PYTHON=$(PYTHON) scripts/install_mcp_servers.sh
	$(BIN)/pytest tests/tools/third_party/check_public_servers.py

check-first-release: compiled ## Run the first release's SDK and examples. Needs the git history
	$(BIN)/pytest -n 2 tests/compatibility/check_first_release.py $(ARGS)

check-install: check-python ## Install a wheel and a git URL outside the checkout, and run each
	PYTHON=$(PYTHON) scripts/check_install.sh

# The admission tests go first: they check the log, and gRPC writes there once a second loop runs.
check-oldest: compiled ## Run part of the tests on the oldest dependencies that are allowed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .cache/oldest
	$(BIN)/uv pip install --quiet --python .cache/oldest --resolution lowest-direct \
		-e '.[azure,bedrock,postgres,traces,vertex]'
	$(BIN)/uv pip install --quiet --python .cache/oldest --compile-bytecode \
		numpy pandas psutil pytest pytest-asyncio pytest-timeout pytest-xdist trustme
	.cache/oldest/bin/pytest -n auto tests/abuse/test_admission.py tests/sdk \
		tests/conversation/test_bad_input.py tests/models tests/tools tests/operations/test_traces.py

proto-tools: $(PROTO_TOOLS) ## Install buf and grpcurl under .cache/. Needs micromamba

# Under PYTHONDONTWRITEBYTECODE, each of the many servers that tests start would compile itself anew.
compiled: $(DEV_ENV)
	@$(BIN)/python -m compileall -q server client

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Sojourn needs Python 3.11 or later, and '$(PYTHON) -V' says: $$($(PYTHON) -V 2>&1)"; \
		echo 'Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12'; exit 1; } >&2

$(RUN_ENV): pyproject.toml constraints.txt | check-python
	@echo 'Installing Sojourn into $(VENV)'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python $(PIP) --constraint constraints.txt --editable .
	@touch $@

$(DEV_ENV): $(RUN_ENV)
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[dev]'
	@touch $@

$(STUBS_ENV): $(DEV_ENV)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --group stubs
	@touch $@

# Each server has a folder of its own, because Ollama crashes if it finds llama.cpp's libraries.
$(LIVE)/%/.installed:
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge '$*=$($*_VERSION)=cpu*'
	@touch $@

$(LIVE)/model.gguf: tests/live/convert.py | $(DEV_ENV)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LIVE)/tools
	$(BIN)/uv pip install --quiet --python $(LIVE)/tools --group live
	$(LIVE)/tools/bin/hf download HuggingFaceTB/SmolLM2-1.7B-Instruct --local-dir $(LIVE)/weights \
		config.json tokenizer.json tokenizer_config.json model.safetensors
	$(LIVE)/tools/bin/python $< $(LIVE)/weights $@.part
	@mv $@.part $@

$(PROTO_TOOLS):
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		buf=1.66.0 grpcurl=1.9.3
	@touch $@

include examples/polyglot.mk
