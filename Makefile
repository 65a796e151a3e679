PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
READY := .venv/ready
# uv finds or downloads the right Python. Where it is missing, the locked release is installed into the checkout.
LOCAL_UV := .uv/bin/uv
UV := $(shell uv --version >/dev/null 2>&1 && command -v uv || echo $(LOCAL_UV))
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version $(PYTHON_VERSION) --generate-hashes --no-header --no-annotate

.PHONY: demo test test-thorough lint bench lock crds reference prices

demo: $(READY)
	$(BIN)/outgate demo

test: lint
	tests/run.sh

# Adds the faults and capture modes that take too long for every run.
test-thorough: export OUTGATE_TEST_THOROUGH = 1
test-thorough: test

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	bench/run.sh

reference: $(READY)
	$(BIN)/python -m docs.generator

crds: $(READY)
	$(BIN)/outgate crd > crds/agentpolicies.outgate.dev.yaml
	$(BIN)/outgate crd --ceiling > crds/clusteragentpolicies.outgate.dev.yaml
	$(BIN)/outgate crd --preset > crds/clusteragentpresets.outgate.dev.yaml

prices: $(READY)
	$(BIN)/python -m tools.generate_prices
# `make lock UPGRADE=--upgrade` moves every package to its latest release.
lock: $(READY)
	$(COMPILE) $(UPGRADE) pyproject.toml -o requirements/runtime.txt
	$(COMPILE) $(UPGRADE) --group sidecar -c requirements/runtime.txt -o requirements/sidecar.txt
	$(COMPILE) $(UPGRADE) pyproject.toml --group dev -c requirements/runtime.txt -o requirements/dev.txt

# A venv with another Python, or whose interpreter is gone, is rebuilt however recent it is.
ifeq ($(filter $(PYTHON_VERSION).%,$(shell $(BIN)/python --version 2>/dev/null)),)
.PHONY: $(READY)
VENV_OPTION := --clear
endif

$(READY): .python-version pyproject.toml requirements/dev.txt | $(UV)
	$(UV) venv --quiet --python $(PYTHON_VERSION) $(or $(VENV_OPTION),--allow-existing) .venv
	$(UV) pip sync --quiet --python $(BIN)/python --compile-bytecode --require-hashes requirements/dev.txt
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation -e .
	touch $@

# Runs outside the checkout, where pyenv would have python3 follow .python-version even if that version is missing.
$(LOCAL_UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --disable-pip-version-check $$(grep -o '^uv==[^ ]*' requirements/dev.txt)
