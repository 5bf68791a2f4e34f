# Each target creates .venv and installs what it needs. Pass options with ARGS, as in
# `make test ARGS="-k graph"`, and choose the interpreter with PYTHON.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt

# The GPU targets have an environment of their own, since .venv may hold a CPU build of torch.
GPU_BIN := $(CURDIR)/.venv/gpu/bin

# `make test-versions` keeps its environments in VERSIONS. With CUDA builds of torch they are large.
VERSIONS ?= $(CURDIR)/.venv/versions
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
UV := $(VERSIONS)/uv/bin/uv

.PHONY: demo test test-quick test-harnesses torchrec lint bench bench-quality
.PHONY: test-gpu bench-gpu gpu-driver gpu-torch
.PHONY: test-versions test-oldest test-newest install-oldest install-newest

demo: .venv/demo.stamp
	"$(BIN)/sparseloom" demo $(ARGS)

# Four workers keep two cores busy, since many tests wait. `ARGS=-n0` runs in one process.
test: .venv/dev.stamp
	"$(BIN)/pytest" -n 4 $(ARGS)

# For work in progress: the files of each part that check the most in the least time.
test-quick: .venv/dev.stamp
	"$(BIN)/pytest" -n 2 @tests/quick.txt $(ARGS)

# Training under torchrun, FSDP, Lightning, accelerate and Ray Train.
test-harnesses: .venv/harnesses.stamp
	"$(BIN)/pytest" -n 2 tests/harnesses $(ARGS)

# Some tests compare with TorchRec, and are skipped without it. This fails unless it can be imported.
torchrec: .venv/torchrec.stamp
	"$(BIN)/python" -c "import torchrec"

# The suite at both ends of the ranges in pyproject.toml. The second runs even if the first fails.
test-versions:
	$(MAKE) --jobs=1 --keep-going test-oldest test-newest

# Each has a kernel cache of its own, since one version of numba discards the files of another.
# --real-start forks no process from a preloaded one, which is slower but hides no fault.
test-oldest test-newest: test-%: install-%
	NUMBA_CACHE_DIR="$(VERSIONS)/$*/kernels" "$(VERSIONS)/$*/bin/pytest" -n 4 --real-start $(ARGS)

# uv, because pip cannot choose the lowest version of a range. --upgrade resolves afresh each time.
# The linters are left out, since their own requirements would raise some of the versions.
install-oldest: CHOICE = --resolution lowest-direct
install-oldest: INTERPRETER = $(OLDEST_PYTHON)
install-newest: CHOICE = --resolution highest
install-newest: INTERPRETER = $(NEWEST_PYTHON)
install-oldest install-newest: install-%:
	$(PYTHON) -m venv "$(VERSIONS)/uv"
	"$(VERSIONS)/uv/bin/python" -m pip install --quiet --constraint constraints.txt uv
	"$(UV)" venv --allow-existing --python "$(INTERPRETER)" "$(VERSIONS)/$*"
	"$(UV)" pip install --python "$(VERSIONS)/$*" --exact --upgrade $(CHOICE) \
		--compile-bytecode --editable ".[demo,test]"

# mypy and import-linter find a package by its folder's name, which for a clone can be anything,
# so they run beside a link named sparseloom.
lint: .venv/dev.stamp
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && \
	ln -s "$(CURDIR)" "$$folder/sparseloom" && cd "$$folder" && \
	"$(BIN)/mypy" --config-file sparseloom/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		sparseloom/*.py $$(dirname sparseloom/*/__init__.py) && \
	"$(BIN)/lint-imports" --no-logo --no-cache sparseloom/pyproject.toml

bench: torchrec .venv/addons.stamp .venv/peers.stamp
	"$(BIN)/python" benchmarks/run.py $(ARGS)

# DATA is a folder with the public files that benchmarks/quality.py names.
bench-quality: .venv/quality.stamp
	"$(BIN)/python" benchmarks/quality.py $(DATA)

test-gpu: gpu-torch
	"$(GPU_BIN)/pytest" -m gpu $(ARGS)

bench-gpu: gpu-torch
	"$(GPU_BIN)/python" benchmarks/gpu.py $(ARGS)

gpu-driver:
	@nvidia-smi -L || { echo "This needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }

# Without this check the tests would pass by skipping.
gpu-torch: .venv/gpu.stamp
	"$(GPU_BIN)/python" -c "from sparseloom.core.device.driver import require_cuda; require_cuda()"

.venv/gpu.stamp: pyproject.toml constraints.txt | gpu-driver
	@echo "Installing into .venv/gpu; the first time takes a few minutes."
	$(PYTHON) -m venv .venv/gpu
	"$(GPU_BIN)/python" -m pip install --quiet --constraint constraints.txt --editable ".[demo,dev]"
	touch $@

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable ".[demo]"
	touch $@

.venv/dev.stamp: .venv/demo.stamp
	$(INSTALL) --editable ".[demo,dev]"
	touch $@

.venv/harnesses.stamp: .venv/dev.stamp
	$(INSTALL) --editable ".[demo,dev,harnesses]"
	touch $@

.venv/peers.stamp: .venv/dev.stamp
	$(INSTALL) faiss-cpu rocksdict
	touch $@

.venv/quality.stamp: .venv/demo.stamp
	$(INSTALL) catboost scikit-learn
	touch $@

# TorchRec's own requirements would bring the CUDA build of FBGEMM.
.venv/torchrec.stamp: .venv/demo.stamp
	$(INSTALL) fbgemm-gpu-cpu tensordict torchmetrics tqdm pyre-extensions iopath
	$(INSTALL) --no-deps torchrec
	touch $@

# A peer in benchmarks. Its TensorFlow needs an older numpy than ours, and Python 3.11.
.venv/addons.stamp: | .venv/pyvenv.cfg
	$(PYTHON) -m venv .venv/addons
	.venv/addons/bin/python -m pip install --quiet \
		tensorflow==2.16.2 tf-keras==2.16.0 tensorflow-recommenders-addons==0.8.1
	touch $@
