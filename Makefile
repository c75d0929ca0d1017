# Each target sets up .venv by itself. Choose an interpreter with PYTHON=python3.13.
PYTHON ?= python3
BIN := .venv/bin
# The S3 server of the tests.
WEED := $(or $(shell command -v weed),.seaweedfs/bin/weed)
# The other Python that the wheel is tried on.
NEWER := $(or $(shell python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null),.python3.13/bin/python3.13)
# The tests start Python hundreds of times, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo fuzz test test-all lint format schemas reference bench storm

demo: .venv/.demo
	$(BIN)/runstore demo

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow" --ignore tests/system

test-all: test .venv/.system .venv/loggers $(WEED) $(NEWER)
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow --ignore tests/system
	NEWER_PYTHON="$(abspath $(NEWER))" $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder tests/system

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schemas: .venv/.dev
	$(BIN)/python schemas/generate.py

reference: .venv/.dev
	$(BIN)/python -m docs.generate

# The first time, it installs six other trackers and makes its stores, in BENCH_DIR or .bench/.
bench: .venv/.bench
	for name in peers write long_run read checkpoints imports dashboard scale \
		flat_values flat_ranks flat_history flat_keep flat_idle flat_requests; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

storm: .venv/.dev
	$(BIN)/python -m tests.durability.storm

# Each decoder for FUZZ_SECONDS. An input that finds a fault is left in build/.
FUZZ_SECONDS ?= 60
fuzz: .venv/.system
	for target in segment event commit part blob manifest value; do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

# Apart from the rest, since they pin old versions of its packages or bring a plugin for pytest.
.venv/loggers: tests/system/loggers.txt | $(BIN)/pip
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

.seaweedfs/bin/weed:
	@command -v micromamba >/dev/null || { echo "The S3 tests need SeaweedFS: put weed on PATH, or micromamba to install it." >&2; exit 1; }
	rm -rf .seaweedfs
	micromamba create --quiet --yes --prefix "$(CURDIR)/.seaweedfs" --channel conda-forge seaweedfs=4.18

.python3.13/bin/python3.13:
	@command -v micromamba >/dev/null || { echo "The wheel's test needs Python 3.13: put python3.13 on PATH, or micromamba to install it." >&2; exit 1; }
	rm -rf .python3.13
	micromamba create --quiet --yes --prefix "$(CURDIR)/.python3.13" --channel conda-forge python=3.13

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "runstore needs Python 3.11 or later: try PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.demo .venv/.dev .venv/.system .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
