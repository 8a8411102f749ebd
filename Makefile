# Everything is built into .venv and build/, and rebuilt only where it is out of date.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
JOBS := $(shell nproc)
LAUNCHER = -DCMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)
CXX_FILES = $(shell find include src bindings tests examples benchmarks -name '*.[ch]pp')
WITH_SYCL = PYTHONPATH=$$(echo $(VENV)/sycl/lib/python3*/site-packages)
SYCL_STAMP = $(if $(filter x86_64,$(shell uname -m)),$(VENV)/sycl.stamp)

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

.PHONY: demo build package test test-cpp test-python test-sanitizers test-bindings test-slow \
        test-clang test-install test-hub test-threads test-aarch64 test-oclgrind fuzz \
        test-cuda cuda-double test-sycl lint format bench wheel cibuildwheel system-packages clean

demo: package
	$(BIN)/python examples/handoff.py $(ARGS)

# pip and most test suites use only one core, so `make test` runs two targets at a time.
SIDE_BY_SIDE = --jobs=2 --output-sync=target --no-print-directory
test: configure
	$(MAKE) $(SIDE_BY_SIDE) build cuda-double test-sanitizers test-clang $(SYCL_STAMP)
	$(MAKE) $(SIDE_BY_SIDE) test-python test-bindings test-cuda test-sycl test-cpp

test-cpp: build
	cmake --build build/dev --target devferry_tests
	ctest --test-dir build/dev --verbose

test-python: build cuda-double
	$(BIN)/python -m pytest $(ARGS)

# A separate pytest run, because the driver double makes cuda:0 the default device. The DLPack tests
# with PyTorch and JAX are left out, because those libraries cannot use the double's memory.
test-cuda: build cuda-double
	LD_LIBRARY_PATH=$(CURDIR)/build/cuda-double$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	  $(BIN)/python -m pytest tests/python/conformance tests/python/backends/cuda \
	  tests/python/exchange/frameworks --ignore tests/python/exchange/frameworks/test_dlpack_peers.py --devices cpu,cuda:0,cuda:1 $(ARGS)

cuda-double: $(VENV)/build.stamp $(VENV)/headers.stamp
	cmake -S tests/cuda_double -B build/cuda-double -G Ninja $(LAUNCHER) >/dev/null
	cmake --build build/cuda-double

# Intel's runtime has a separate install prefix and pytest run, so that no other tests load it. The
# copies run a second time, by the routes of a GPU.
ifneq ($(SYCL_STAMP),)
test-sycl: build $(SYCL_STAMP)
	$(WITH_SYCL) $(BIN)/python -m pytest tests/python/conformance tests/python/backends/sycl \
	  tests/python/exchange/frameworks tests/python/multiprocess/test_mpi.py::test_between_two_ranks \
	  --devices sycl:0 $(ARGS)
	DEVFERRY_SYCL_DISCRETE=all $(WITH_SYCL) $(BIN)/python -m pytest tests/python/conformance/copies \
	  --ignore tests/python/conformance/copies/test_converting_values.py --devices sycl:0 $(ARGS)
else
test-sycl:
	@echo "Intel's SYCL runtime exists for x86-64 only, so the sycl back end is not tested here."
endif

test-slow: build
	$(BIN)/python -m pytest -m slow

test-install: build wheel
	rm -rf build/install
	$(SHARE_CCACHE) $(BIN)/python -m pytest -m install $(ARGS)

test-hub: build
	$(BIN)/python -m pytest -m hub

# Configures build/$(1) without the Python extension. $(2) holds extra CMake options.
CONFIGURE_CORE = cmake -S . -B build/$(1) -G Ninja $(LAUNCHER) -DDEVFERRY_TESTS=ON \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1 $(2)
MEMORY_SANITIZERS = address,undefined
CONFIGURE_SANITIZERS = $(call CONFIGURE_CORE,sanitizers,-DDEVFERRY_SANITIZE=$(MEMORY_SANITIZERS))
CORE_TOOLS = system-packages $(VENV)/build.stamp $(VENV)/headers.stamp

define RUN_CORE_TESTS
cmake --build build/$(1) --target devferry_tests
ctest --test-dir build/$(1) --verbose
endef

test-sanitizers: $(CORE_TOOLS)
	$(CONFIGURE_SANITIZERS)
	$(call RUN_CORE_TESTS,sanitizers)

# Adds the Python extension to the build of test-sanitizers.
test-bindings: $(CORE_TOOLS) $(VENV)/test.stamp
	$(CONFIGURE_SANITIZERS) -DDEVFERRY_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)" >/dev/null
	cmake --build build/sanitizers --target _core
	scripts/check-sanitized-bindings build/sanitizers tests/python/exchange/frameworks \
	  tests/python/exchange/test_pyopencl_exchange.py \
	  $(addprefix tests/python/conformance/,exchange memory/test_lifetimes.py errors/test_bad_input.py) \
	  --devices cpu,opencl:1,delayed:0 $(ARGS)

# Compiles the core and runs nothing. Optimization and debug information are off, to keep CI short.
test-clang: system-packages $(VENV)/build.stamp
	cmake -S . -B build/clang -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DDEVFERRY_WERROR=ON \
	  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-O0 -DDEVFERRY_PRECOMPILE_HEADERS=ON
	cmake --build build/clang --target devferry

test-threads: $(CORE_TOOLS)
	$(call CONFIGURE_CORE,threads,-DDEVFERRY_SANITIZE=thread)
	$(call RUN_CORE_TESTS,threads)

# There is no OpenCL driver for the emulated processor, and qemu cannot start threads after a fork.
test-aarch64: export CC = aarch64-linux-gnu-gcc
test-aarch64: export DEVFERRY_TEST_WITHOUT_OPENCL = 1
test-aarch64: export GTEST_FILTER = -Routes.ADiscrete*:*Forked*Workers*
test-aarch64: $(CORE_TOOLS)
	scripts/install-system-packages g++-aarch64-linux-gnu qemu-user googletest
	$(call CONFIGURE_CORE,aarch64,--toolchain cmake/Aarch64.cmake -DCMAKE_CXX_FLAGS=-O1)
	$(call RUN_CORE_TESTS,aarch64)

test-oclgrind: build
	scripts/install-system-packages oclgrind
	scripts/check-oclgrind $(ARGS)

FUZZ_SECONDS ?= 600
PARSERS ?= checkpoint kernel signature
fuzz: $(CORE_TOOLS)
	scripts/install-system-packages libclang-rt-dev
	$(call CONFIGURE_CORE,fuzz,-DCMAKE_CXX_COMPILER=clang++ -DDEVFERRY_SANITIZE=$(MEMORY_SANITIZERS) \
	  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=fuzzer-no-link")
	cmake --build build/fuzz --target $(PARSERS:%=fuzz_%)
	for parser in $(PARSERS); do \
	  mkdir -p build/fuzz/corpus/$$parser && \
	  build/fuzz/tests/fuzz_$$parser -max_total_time=$(FUZZ_SECONDS) -timeout=10 -verbosity=0 \
	    -print_final_stats=1 -artifact_prefix=tests/fuzz/inputs/$$parser/ \
	    build/fuzz/corpus/$$parser tests/fuzz/inputs/$$parser || exit; \
	done

lint: configure cuda-double $(VENV)/test.stamp $(VENV)/lint.stamp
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

bench: build $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run.py $(ARGS)

# pip and `build` unpack the sources into a new temporary folder each time. With the build folder
# inside the sources, and paths made relative, ccache still recognizes the core's files.
SHARE_CCACHE = CMAKE_ARGS=$(LAUNCHER) SKBUILD_BUILD_DIR=build/install CCACHE_BASEDIR=$${TMPDIR:-/tmp}

# `build` makes the sdist, then builds the wheel from it. auditwheel gives the wheel the oldest
# manylinux tag that its symbols allow, which depends on this machine's glibc and libstdc++.
wheel: $(VENV)/wheel.stamp
	rm -rf build/dist dist
	$(SHARE_CCACHE) $(BIN)/python -m build --outdir build/dist
	auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

cibuildwheel: $(VENV)/cibuildwheel.stamp
	cibuildwheel $(ARGS)

clean:
	rm -rf build dist wheelhouse $(VENV)

# An editable install of the package as users get it. It needs no driver and no system package.
package: $(VENV)/package.stamp
	$(INSTALL_EXTENSION)

# Like `package`, with the test back end linked in.
build: configure $(VENV)/test.stamp
	$(INSTALL_EXTENSION)

# STRICT gives pip's initial build -Werror too. Adding the flag later would recompile everything.
.PHONY: configure
configure: STRICT = -Ccmake.define.DEVFERRY_WERROR=ON
configure: system-packages $(VENV)/package.stamp $(VENV)/headers.stamp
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
	$(PIP) --no-build-isolation --editable . -Cbuild-dir=build/dev -Ccmake.args=$(LAUNCHER) $(STRICT)
	@touch $@

$(VENV)/sycl.stamp: pyproject.toml | $(VENV)/package.stamp $(VENV)/test.stamp
	$(WITH_SYCL) $(PIP) --group sycl --prefix $(VENV)/sycl --no-warn-script-location
	@touch $@

# Any other stamp installs the dependency group of that name from pyproject.toml.
.PRECIOUS: $(VENV)/%.stamp
$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(PIP) --group $*
	@touch $@
