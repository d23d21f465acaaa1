VERSION := $(shell cat .python-version)
PYTHON ?= $(or $(shell command -v python$(VERSION)),python3)
BIN := .venv/bin
# Modules are compiled when first used, which is minutes sooner than compiling them all.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# An interpreter's version, as 3.15. Empty if it is missing or older than VERSION.
get_version = $(shell $(1) -c 'import sys; v = sys.version_info[:2]; \
	v < tuple(map(int, "$(VERSION)".split("."))) or print(*v, sep=".")' 2>/dev/null)
PYTHON_VERSION := $(call get_version,$(PYTHON))
VENV_VERSION := $(call get_version,$(BIN)/python)

.PHONY: demo test lint

demo: .venv/plain
	$(BIN)/skerry demo

# Three processes for two cores, because the deployment tests spend much of their time waiting.
test: .venv/full
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: .venv/full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# Packages are installed for one Python version, so a .venv of any other is rebuilt.
EXPECTED_VERSION := $(or $(PYTHON_VERSION),$(VENV_VERSION))
ifneq ($(wildcard .venv/lib/python$(VENV_VERSION)/site-packages/pip),.venv/lib/python$(EXPECTED_VERSION)/site-packages/pip)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	$(if $(PYTHON_VERSION),,$(error Skerry needs Python $(VERSION) or later, which $(PYTHON) is not. \
		Install it, or run: make PYTHON=/path/to/python$(VERSION)))
	$(PYTHON) -m venv --clear .venv

.venv/plain: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

.venv/full: .venv/plain
	$(INSTALL) --editable ".[all,dev]"
	touch $@
