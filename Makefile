# Each target sets up what it needs, in .venv. That takes Python 3.10 or later and a C compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
CMAKE_ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
BUILT := pyproject.toml CMakeLists.txt $(shell find edgeattn plugins kernels_cl -type f \
	\( -name '*.[ch]' -o -name '*.cl' -o -name CMakeLists.txt -o -path 'plugins/example/*.py' \))

.PHONY: run test test-all lint sanitize bench install clean

run: install
	$(BIN)/edgeattn run "$(MODEL)" "$(PROMPT)"

test: install
	$(PYTEST)

# Also the long grids: hours, on two cores.
test-all: install
	$(PYTEST) --slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that enter our C, under ASan and UBSan. Needs GCC. The next target rebuilds without them.
sanitize: $(BIN)/python
	rm -f .venv/installed
	CMAKE_ARGS="$(CMAKE_ARGS) -DEDGEATTN_SANITIZE=ON" $(INSTALL) --editable '.[test]' ./plugins/example
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 $(PYTEST) -m native --dist=load

bench: install
	$(INSTALL) threadpoolctl
	$(BIN)/python benchmarks/attention.py

install: .venv/installed

.venv/installed: $(BUILT) | $(BIN)/python
	CMAKE_ARGS="$(CMAKE_ARGS)" $(INSTALL) --editable '.[test]' ./plugins/example
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

clean:
	rm -rf .venv build
