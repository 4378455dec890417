PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Modules are compiled on first use: most of those installed are never imported.
unexport PYTHONDONTWRITEBYTECODE

DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
WORKERS ?= auto
PYTEST := -m pytest -q -n $(WORKERS) --maxprocesses 4 --dist worksteal
# Training, saving, resuming, Brax, Gymnasium and the command.
ON_LOWEST := \
	tests/runs/storage/test_stored_formats.py::test_a_stored_run_opens_acts_and_goes_on \
	tests/runs/storage/test_resume_on_brax.py \
	tests/runs/host/test_runs.py::test_a_resume_starts_fresh_episodes_and_joins_none \
	tests/envs/adapters/test_adapters.py::test_ends_actions_and_evaluation \
	tests/cli/test_command.py::test_bad_input_gets_one_line_before_anything_compiles \
	tests/cli/test_command.py::test_a_run_reports_exports_and_is_never_overwritten
# What reads JAX's traces or internals, the agents and the loop, and saving, resuming and the command.
# Flax's NNX cannot be imported on JAX 0.12, and the Fetch tasks need MuJoCo 3.11.
ON_NEWEST := \
	--ignore tests/networks/test_nnx.py \
	--deselect tests/agents/add_ons/test_joining.py::test_every_preset_is_valid \
	$(addprefix tests/,export kernels networks platform) \
	$(addprefix tests/training/,test_compiled.py test_loop.py test_replicas.py test_resets.py) \
	$(addprefix tests/agents/,test_contract.py test_deterministic.py test_ppo.py add_ons/test_joining.py) \
	tests/envs/physics/test_model_fields.py tests/envs/adapters/test_mjx.py \
	tests/memory/test_replay.py \
	tests/runs/storage/test_stored_formats.py::test_a_stored_run_opens_acts_and_goes_on \
	tests/analysis/test_videos.py \
	tests/cli/test_command.py

.PHONY: demo test test-slow test-newest test-lowest test-warp test-all matrix lint notebooks api benchmark

demo: $(INSTALLED)
	$(BIN)/jaxrl train ppo --env brax:ant --out $(DEMO)
	$(BIN)/jaxrl render $(DEMO)

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -n auto -m "slow and not exhaustive and not warp"

# JAX and MuJoCo are upgraded apart from the rest, since gymnax and the Fetch tasks hold them back.
test-newest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python "$$(.ci/newest-python)" .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --editable '.[dev]'
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade jax 'mujoco<4' 'mujoco-mjx<4'
	.venv-newest/bin/python -c 'import jax, mujoco, sys; print(sys.version, jax.__version__, mujoco.__version__)'
	.venv-newest/bin/python $(PYTEST) -m "not slow or newest" $(ON_NEWEST)

# The tests' own tools have no bounds, and keep their pins. The command's tests read ONNX files.
test-lowest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable '.[onnx]' \
		$$(grep -E '^(hypothesis|pytest|pytest-xdist|tensorboard)==' constraints.txt)
	.venv-lowest/bin/python .ci/check_lowest.py
	.venv-lowest/bin/python $(PYTEST) -m "not exhaustive" -k "not playground and not gymnax" $(ON_LOWEST)

# Its version of Warp would slow down every start in .venv.
test-warp: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-warp
	grep -v '^warp-lang==' constraints.txt | $(BIN)/uv pip install --quiet --python .venv-warp \
		--constraint - --editable '.[warp]' hypothesis pytest tensorboard
	.venv-warp/bin/python -m pytest -q tests/envs/adapters/test_warp.py

test-all: $(INSTALLED) test-warp
	$(BIN)/python $(PYTEST) -m "not warp"

matrix: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "" tests/matrix

notebooks: $(INSTALLED)
	$(BIN)/python -m notebooks.execute

api: $(INSTALLED)
	$(BIN)/python -m docs.make_api

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed.performance

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@
