# Everything is built into .venv and build/, and rebuilt only where it is out of date.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
JOBS := $(shell nproc)
LAUNCHER = -DCMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)
CXX_FILES = $(shell find include src bindings tests examples benchmarks -name '*.[ch]pp')
WITH_SYCL = PYTHONPATH=$$(echo $(VENV)/sycl/lib/python3*/site-packages)

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

.PHONY: demo build package test test-cpp test-python test-sanitizers test-slow test-install \
        test-hub test-cuda cuda-double test-sycl lint format bench system-packages clean

demo: package
	$(BIN)/python examples/handoff.py $(ARGS)

test: test-cpp test-python test-cuda test-sycl test-sanitizers

test-cpp: build
	cmake --build build/dev --target devferry_tests
	ctest --test-dir build/dev --verbose

test-python: build cuda-double
	$(BIN)/python -m pytest $(ARGS)

# A run of its own, because the double makes cuda:0 the default device.
test-cuda: build cuda-double
	LD_LIBRARY_PATH=$(CURDIR)/build/cuda-double$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	  $(BIN)/python -m pytest tests/python/conformance tests/python/cuda_backend \
	  --devices cpu,cuda:0,cuda:1 $(ARGS)

cuda-double: $(VENV)/build.stamp $(VENV)/nvidia.stamp
	cmake -S tests/cuda_double -B build/cuda-double -G Ninja $(LAUNCHER) >/dev/null
	cmake --build build/cuda-double

# A run of its own, and a prefix of its own, so that no other run loads Intel's runtime.
ifeq ($(shell uname -m),x86_64)
test-sycl: build $(VENV)/sycl.stamp
	$(WITH_SYCL) $(BIN)/python -m pytest tests/python/conformance tests/python/sycl_backend \
	  tests/python/test_dlpack_peers.py --devices sycl:0 $(ARGS)
else
test-sycl:
	@echo "Intel's SYCL runtime exists for x86-64 only, so the sycl back end is not tested here."
endif

test-slow: build
	$(BIN)/python -m pytest -m slow

test-install: build
	$(BIN)/python -m pytest -m install

test-hub: build $(VENV)/hub.stamp
	$(BIN)/python -m pytest -m hub

test-sanitizers: system-packages $(VENV)/build.stamp $(VENV)/nvidia.stamp
	cmake -S . -B build/sanitizers -G Ninja $(LAUNCHER) -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS_DEBUG="-g1" -DDEVFERRY_TESTS=ON -DDEVFERRY_SANITIZE=address,undefined
	cmake --build build/sanitizers --target devferry_tests
	ctest --test-dir build/sanitizers --verbose

lint: configure cuda-double $(VENV)/lint.stamp
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	scripts/run-clang-tidy build/dev $(filter-out tests/cuda_double/%,$(filter %.cpp,$(CXX_FILES)))
	scripts/run-clang-tidy build/cuda-double $(filter tests/cuda_double/%.cpp,$(CXX_FILES))

format: $(VENV)/lint.stamp
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

bench: system-packages
	scripts/bench $(ARGS)

clean:
	rm -rf build $(VENV)

# The package as users get it, which needs no driver and no system package. Python files are used
# in place.
package: $(VENV)/package.stamp
	$(INSTALL_EXTENSION)

# The same, with the test back end linked in.
build: configure $(VENV)/test.stamp
	$(INSTALL_EXTENSION)

.PHONY: configure
configure: system-packages $(VENV)/package.stamp $(VENV)/nvidia.stamp
	cmake build/dev $(LAUNCHER) -DDEVFERRY_TESTS=ON -DDEVFERRY_WERROR=ON >/dev/null

define INSTALL_EXTENSION
cmake --build build/dev --target _core
cmake --install build/dev --component python \
  --prefix "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"
endef

system-packages:
	@scripts/install-system-packages

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"

$(VENV)/package.stamp: $(VENV)/build.stamp
	$(PIP) --no-build-isolation --editable . -Cbuild-dir=build/dev -Ccmake.args=$(LAUNCHER)
	@touch $@

$(VENV)/sycl.stamp: pyproject.toml | $(VENV)/package.stamp
	$(WITH_SYCL) $(PIP) --group sycl --prefix $(VENV)/sycl --no-warn-script-location
	@touch $@

# One stamp for each other dependency group of pyproject.toml.
.PRECIOUS: $(VENV)/%.stamp
$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(PIP) --group $*
	@touch $@
