PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile

.PHONY: demo test quick exhaustive docs

demo: .venv/.demo
	$(BIN)/python -m fusestep demo

# mypy uses one core, so it runs beside the tests.
test: .venv/.dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & types=$$!; $(PYTEST) -m "not exhaustive"; tests=$$?; wait $$types && exit $$tests

quick: .venv/.dev
	$(PYTEST) -m "not slow"

exhaustive: .venv/.dev
	$(PYTEST) -m exhaustive

# It fails on a broken link. Then: python -m http.server -d build/site
docs: .venv/.docs
	rm -rf build/pages && mkdir -p build/pages/examples
	cp -r *.md docs build/pages && cp examples/*.py build/pages/examples
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

# torch goes first, so that no other package picks its version.
.venv/.torch:
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	touch $@

.venv/.demo: .venv/.torch pyproject.toml
	$(PIP) -e ".[demo]"
	touch $@

.venv/.docs: .venv/.torch pyproject.toml
	$(PIP) -e ".[docs]"
	touch $@

# These peers need nothing but torch; timm's dependencies would bring torchvision.
PEERS := timm==1.0.32 adv-optm==2.5.16 dadaptation==3.2 prodigyopt==1.1.2 torch-ema==0.3 \
	torch-optimi==0.3.3 galore-torch==1.0 apollo-torch==1.0.3 lion-pytorch==0.2.5 torchao==0.18.0 \
	opt-einsum==3.4.0 prodigy-plus-schedule-free==2.0.1

.venv/.dev: .venv/.torch pyproject.toml
	$(PIP) -e ".[dev]"
	$(PIP) --no-deps $(PEERS)
	touch $@ .venv/.docs

# `check` on an emulated platform, and its bits against this machine's. docs/reference/platforms.md says what each needs.
.PHONY: arm windows

arm: .venv/.demo
	PYTHON=$(BIN)/python tests/platforms/arm.sh

windows: .venv/.demo
	PYTHON=$(BIN)/python tests/platforms/windows.sh

# The quick tests on the oldest and the newest Python and torch, each with the Triton that it brings.
.PHONY: versions oldest newest
TESTS ?= -m 'not slow'
WITH = PEERS="$(PEERS)" TESTS="$(TESTS)" tests/platforms/versions.sh

versions:
	$(MAKE) oldest
	$(MAKE) newest

# torchao cannot be imported beside torch 2.6, and takes transformers down with it.
oldest: PEERS := $(filter-out torchao%,$(PEERS))
oldest:
	$(WITH) 3.10 torch==2.6.0 llvmlite==0.44.0

newest:
	$(WITH) 3.14 torch==2.16.0
