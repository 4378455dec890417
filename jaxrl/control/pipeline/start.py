"""The pipeline from experts to students (Wang et al. 2021, arXiv:2103.05046)."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl._platform.files import check_empty_folder
from jaxrl._platform.streams import expendable
from jaxrl.control.assessment import assess
from jaxrl.control.combining import Mixing, Switching
from jaxrl.control.controllers import lqr
from jaxrl.control.falsification import falsify
from jaxrl.control.pipeline.experts import paper_experts, train_experts
from jaxrl.control.pipeline.recipe import read_recipe
from jaxrl.control.pipeline.result import STUDENTS, PipelineResult
from jaxrl.control.pipeline.stage import safest
from jaxrl.core.errors import InputError
from jaxrl.core.values import SEED, read_value
from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.runs.stop_signals import StopSignals

_EXPERTS = 2


def run_pipeline(
    plant: str | Plant,
    experts: Sequence[Any] | None = None,
    *,
    out: str | Path | None = None,
    seed: int = 0,
    progress: bool = True,
    **settings: Any,
) -> PipelineResult:
    """Switches and mixes experts, distils the mixture into two students, and assesses them all.

    Args:
        plant: A `Plant`, or a built-in's name, which brings its tuned settings.
        experts: Runs, policies, or functions in JAX from a state to an input. Default: two that
            are trained, and stopped while they are imperfect.
        out: A new or empty folder for the table, the portraits and the exported networks.
        seed: Seed of the training runs. The table's initial states are the same for all seeds.
        progress: Whether to print each stage's name to standard error.
        **settings: Overrides named `PART.NAME`, where the part is `expert`, `switching`, `mixing`,
            `student` or `robust`, such as `**{"mixing.algorithm": "ddpg"}`.
    """
    built, seed = make_plant(plant), read_value("seed", seed, int, SEED)
    tuned_for, began = built.name if isinstance(plant, str) else None, time.monotonic()
    recipe = read_recipe(built, tuned_for, settings)
    if experts is not None:
        Switching(built, experts)  # The constructor validates the experts.
    if out is not None:
        check_empty_folder(out)
    expert_key, switching_key, mixing_key = jax.random.split(jax.random.key(seed), 3)

    def announce(stage: str) -> None:
        if progress:
            line = f"{time.monotonic() - began:4.0f} s  {stage}"
            print(line, file=expendable(sys.stderr), flush=True)

    if experts is None:
        announce("training the experts")
        given = paper_experts(tuned_for)
        count, band = _EXPERTS - len(given), recipe.expert_safe_rate
        experts = [*train_experts(recipe.expert, count, band, expert_key), *given]
    controllers = {f"expert {number}": expert for number, expert in enumerate(experts, 1)}

    announce("switching")
    switching = Switching(recipe.switching.plant, experts)
    switch = safest(
        recipe.switching.trainer(switching, switching.controller)(switching_key), "switching"
    )
    controllers["switching"] = switching.controller(switch)
    controllers["soft switching"] = switching.controller(switch, soft=True)

    announce("mixing")
    mixing = Mixing(recipe.mixing.plant, experts, max_weight=recipe.max_weight)
    mixer = safest(recipe.mixing.trainer(mixing, mixing.controller)(mixing_key), "mixing")
    teacher = controllers["mixing"] = mixing.controller(mixer)

    announce("distilling")
    controllers.update(zip(STUDENTS, recipe.students.train(teacher, seed), strict=True))

    announce("assessing")
    try:
        controllers["LQR"], no_baseline = lqr(built), None
    except InputError as error:
        no_baseline = str(error)
    result = PipelineResult(
        plant=built,
        seed=seed,
        settings=recipe.settings,
        controllers=controllers,
        assessments={name: assess(built, each) for name, each in controllers.items()},
        unsafe_starts={name: falsify(built, controllers[name]) for name in STUDENTS},
        no_baseline=no_baseline,
    )
    if out is not None:
        announce("saving")
        with StopSignals():
            result.save(out)
    return result
