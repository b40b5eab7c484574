PYTHON ?= python3
BIN := .venv/bin

.PHONY: test-gpu test-cuda fuzz-cuda demo test test-library test-torch docs lint format ulps fuzz fuzz-all fuzz-ints fuzz-types fuzz-flow fuzz-elements fuzz-state fuzz-views fuzz-grids fuzz-parsers bench \
	site serve-site test-derivatives corpus bench-serving torch-libraries torch-operators torch-models bytecode clean

demo: .venv/core
	$(BIN)/python examples/demo.py

test: lint bytecode
	$(BIN)/pytest -n auto

# Compiles every case of the library's differential tests, in every dtype.
test-library: .venv/dev
	TREADLE_TEST_ALL=1 $(BIN)/pytest -n auto tests/library/test_numpy_table.py tests/library/test_numpy_ufuncs.py \
		tests/library/test_linalg_extremes.py tests/tracing/draws/test_methods.py

# The PyTorch tests on the oldest release that Treadle supports and on the newest that pip finds,
# each in an environment of its own. `make test-torch TORCH=2.14.1` picks one.
TORCH ?= 2.13.0 newest
TORCH_ENVS ?= $(HOME)/.cache/treadle-torch

test-torch: $(addprefix test-torch-,$(TORCH))

test-torch-%:
	test -d $(TORCH_ENVS)-$* || $(PYTHON) -m venv $(TORCH_ENVS)-$*
	$(TORCH_ENVS)-$*/bin/pip install -q -U "torch$(if $(filter newest,$*),,==$*)" -e ".[test-torch]"
	$(TORCH_ENVS)-$*/bin/pytest tests/pytorch $(ARGS)

# Other versions and platforms, each in an environment of its own: see docs/platforms.md.
# `make test-matrix ARGS="--quick 12 3.14-newest-core"` runs a sample of the tests in one of them.
.PHONY: test-matrix test-windows test-aarch64 test-install
test-matrix test-windows test-aarch64 test-install: test-%: .venv/platforms
	$(BIN)/python tools/platforms.py $* $(ARGS)

# Compiles each function's first and second derivatives, and tries them at all its special points.
test-derivatives: .venv/dev
	TREADLE_TEST_ALL=1 $(BIN)/pytest -n auto tests/transforms/test_special_points.py

# On a machine with an NVIDIA GPU and a driver for CUDA 13: the back end's tests, on the device.
# `make test-gpu UNDER="compute-sanitizer --tool racecheck --error-exitcode 1"` checks them too.
test-gpu: .venv/gpu
	TREADLE_TEST_GPU=1 TREADLE_TEST_ALL=1 $(UNDER) $(BIN)/pytest tests/backends/cuda $(ARGS)

# With no GPU: every workload, gradient and example in the simulator, and through ptxas.
test-cuda: .venv/dev
	TREADLE_TEST_ALL=1 $(BIN)/pytest -n auto tests/backends/cuda

# Random programs in the simulator, with each one's kernels assembled by ptxas.
fuzz-cuda: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.kernels $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m fuzz.kernels --shrunk --first 10000 --count 300 $(ARGS)

docs: .venv/dev
	$(BIN)/python tools/list_functions.py
	$(BIN)/python tools/draw_pictures.py

# The manual as a web site, in build/site. A broken link is an error.
site: .venv/site
	$(BIN)/python tools/gather_site.py
	$(BIN)/zensical build --clean --strict

serve-site: site
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site 8000

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# The math functions' errors, for every float32 and many float64s. It takes about an hour.
ulps: .venv/dev
	$(BIN)/python tests/ulps.py $(ARGS)

# Random programs against NumPy. Each fault is shrunk and printed.
fuzz: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# 100,000 programs from all of these testers. It takes over two hours.
fuzz-all: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.everything $(ARGS)

# Random programs that mix Python numbers with narrow dtypes.
fuzz-types: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.mixtures $(or $(ARGS),100 1000)

# Random programs of `try`, generators and containers, against plain Python.
fuzz-flow: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.flows $(or $(ARGS),7 200)

# Random loops over single elements, each on arrays of many lengths.
fuzz-elements: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.elements $(or $(ARGS),0 2000)

# Random programs that read and change state outside them, which also changes between calls.
fuzz-state: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.worlds $(or $(ARGS),0 5000)

# Random programs of Python ints, many more than `make test` tries.
fuzz-ints: .venv/dev
	$(BIN)/python tests/fuzz/integers.py 0 2000

# Random chains of views and copies, many more than `make test` tries.
fuzz-views: .venv/dev
	TREADLE_FUZZ_CASES=20000 $(BIN)/pytest tests/tracing/source/test_random_views.py

# Random stencils, masked loops and loops over columns, against NumPy.
fuzz-grids: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.grids $(or $(ARGS),100 1000)

# Damaged HTTP bodies and saved files, many more than `make test` tries.
fuzz-parsers: .venv/dev
	TREADLE_FUZZ_CASES=50000 $(BIN)/pytest tests/serving/test_http_fuzz.py tests/saving/test_saving.py
	TREADLE_FUZZ_CASES=30000 $(BIN)/pytest tests/saving/test_edited_files.py
	TREADLE_FUZZ_CASES=30000 TREADLE_GUARD_PAGES=start $(BIN)/pytest tests/saving/test_edited_files.py

# Functions from other people's libraries, against plain Python. `ARGS="--failed scipy"` runs fewer.
corpus: .venv/corpus
	PYTHONPATH=tests $(BIN)/python -m corpus $(ARGS)

# `make bench SUITE=gradients ARGS="--rounds 3"` runs benchmarks/gradients.py.
SUITE ?= run

bench: .venv/$(or $(filter gpu kernels,$(SUITE:library_%=%)),bench) bytecode
	$(BIN)/python benchmarks/$(SUITE).py $(ARGS)

# The peers pin their own dependencies, so they get an environment of their own.
PEERS ?= $(HOME)/.cache/treadle-serving-peers

bench-serving: .venv/dev $(PEERS)/bin/mosec
	$(BIN)/python benchmarks/serving.py --peers $(PEERS)/bin/python $(ARGS)

$(PEERS)/bin/mosec:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -q mosec litserve numpy

# These two take minutes, and the second downloads 1.4 GB of weights.
torch-operators: .venv/dev
	$(BIN)/python tests/operator_database.py $(ARGS)

# spikingjelly asks for torchvision, which breaks transformers unless it is of PyTorch's own build.
torch-libraries: .venv/torch-libraries
	$(BIN)/pip install -q --no-deps spikingjelly==2.0.0
	$(BIN)/python tests/torch_libraries.py $(ARGS)

torch-models: .venv/dev
	$(BIN)/python tests/pretrained.py $(ARGS)

# As an installed package has, even where Python is told to write none.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q src

clean:
	rm -rf .venv build dist .cache .*_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these files records that one set of dependencies is installed.
.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev .venv/bench .venv/gpu .venv/corpus .venv/kernels .venv/platforms .venv/site .venv/torch-libraries: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
