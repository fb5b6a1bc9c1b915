PYTHON ?= python3
VENV ?= .venv
# More arguments for the installer, such as jax==0.12.1 or "jax[cuda13]".
WITH ?=
# A wheel to install in place of the checkout.
WHEEL ?=
ARGS ?=
# A pattern for the directories of installed packages that nothing here imports.
UNUSED_DIRECTORIES ?= tests|examples
BIN = $(VENV)/bin
# The Python of `make gpu`. It needs JAX's CUDA plugin, and the packages that the kit has.
GPU_PYTHON ?= gpu-kit/bin/python
ON_GPU = JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false

.PHONY: demo test test-quick sanitize lint bench corpus gpu-kit gpu gpu-answer gpu-tests gpu-bench

demo: $(VENV)/has-bench
	$(BIN)/python benchmarks/demo.py

test: $(VENV)/has-test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-quick: $(VENV)/has-test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal --quick $(ARGS)

# The tests of the C++ library, under ThreadSanitizer and AddressSanitizer.
sanitize: $(VENV)/has-test
	.ci/sanitize $(BIN)/python

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror src/cachekit/_runtime/cpu/*.cc src/cachekit/_runtime/cpu/*.h
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/suite.py $(ARGS)

corpus: $(VENV)/has-corpus
	$(BIN)/python corpus/run.py $(ARGS)

# An archive for a machine that has NVIDIA's driver and libraries, and no network. It holds
# conda-forge's Python, which runs at any path, so making it needs micromamba.
gpu-kit: $(BIN)/uv
	rm -rf gpu-kit
	micromamba create --quiet --yes --no-pyc -p $(CURDIR)/gpu-kit -c conda-forge python=3.15
	$(BIN)/uv pip install --quiet --python gpu-kit/bin/python . absl-py diffrax "etils[epath]" \
	  hypothesis jax-cuda13-pjrt jax-cuda13-plugin optax pytest pytest-timeout scipy trimesh
	$(BIN)/uv pip install --quiet --python gpu-kit/bin/python --no-deps mujoco-core mujoco-mjx
	tar --create --zstd --file gpu-kit.tar.zst --exclude '*.a' --exclude gpu-kit/include \
	  --exclude gpu-kit/share gpu-kit

# Each part runs even if an earlier one has failed.
gpu:
	$(ON_GPU) $(GPU_PYTHON) -c "import jax; jax.devices('gpu')"
	$(MAKE) --keep-going --jobs=1 gpu-answer gpu-tests gpu-bench

gpu-answer:
	$(ON_GPU) $(GPU_PYTHON) benchmarks/gpu_rollout.py $(ANSWER_ARGS)

gpu-tests:
	$(ON_GPU) JAX_DEFAULT_MATMUL_PRECISION=highest $(GPU_PYTHON) -m pytest \
	  tests/runtime/cuda/test_on_device.py tests/primitive/test_random_programs.py \
	  tests/primitive/test_transformations.py -k "not callback and not on_cpu" $(TEST_ARGS)

gpu-bench:
	$(ON_GPU) $(GPU_PYTHON) benchmarks/suite.py --platform gpu --starts 1 $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

# Tests and benchmarks start many processes, which may not write bytecode. So all of it is made here.
$(VENV)/has-%: $(BIN)/uv pyproject.toml CMakeLists.txt $(wildcard src/cachekit/_runtime/cpu/*.[ch]*)
	$(BIN)/uv pip install --quiet --python $(BIN)/python \
	  --reinstall-package jax-cachekit $(if $(WHEEL),"$(WHEEL)[$*]",--editable ".[$*]") $(WITH)
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x 'site-packages/(.*/)?($(UNUSED_DIRECTORIES))/' $(VENV)/lib || true
	$(BIN)/python -m compileall -q src tests/*.py
	touch $@
