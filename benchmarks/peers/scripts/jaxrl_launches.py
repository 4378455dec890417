"""Compiles runs' chunks for cards that need not be there, or for the CPU, and writes XLA's text."""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend.core import jaxpr_as_fun

import jaxrl
from jaxrl._platform.compilation import compiler_options
from jaxrl.training.trainer import Trainer

# Compute capability, multiprocessors, threads and bytes of shared memory on each, bytes per second.
CARDS = {"H100": (9, 0, 132, 2048, 232_448, 3.35e12), "T4": (7, 5, 40, 1024, 65_536, 3.2e11)}


def absent_card(name):
    """A device that only compiles. Without the versions, XLA would put no loop into a graph."""
    major, minor, cores, threads, shared, bandwidth = CARDS[name]
    limits = {
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.6,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": cores * 400_000,
        "device_memory_size": 16 * 2**30,
        "memory_bandwidth": int(bandwidth),
        "cuda_compute_capability": f"{{major: {major} minor: {minor}}}",
        "driver_version": '"13.0.0"',
        "runtime_version": '"12.9.0"',
        "compile_time_toolkit_version": '"12.9.0"',
    }
    fields = " ".join(f"{field}: {value}" for field, value in limits.items())
    card = f'platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{{fields}}}'
    card += " dnn_version_info {major: 9 minor: 10}"
    return topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")


class TracedError(Exception):
    pass


def traced_chunk(algorithm, env, settings):
    def stop(trainer, **_):
        raise TracedError(trainer.traced["chunk"])

    try:
        with mock.patch.object(Trainer, "compile", stop):
            jaxrl.train(algorithm, env, progress=False, **settings)
    except TracedError as stopped:
        return stopped.args[0]


def traced_function(algorithm, env, settings):
    """`make_train`, as users call it."""
    num_envs = settings.pop("num_envs")
    agent = getattr(jaxrl, algorithm.upper())(**settings)
    train = jaxrl.make_train(agent, env, steps=2**20, num_envs=num_envs)
    return jax.jit(train).trace(jax.random.key(0))


def lowered_for(card, traced):
    """The program with its donations, on an absent card."""
    mesh = jax.sharding.Mesh(absent_card(card).devices, "card")
    place = jax.NamedSharding(mesh, jax.P())
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in traced.jaxpr.in_avals]
    given = jax.tree.leaves(traced.args_info)
    donated = [index for index, x in enumerate(given, len(types) - len(given)) if x.donated]
    function = jaxpr_as_fun(traced.jaxpr)
    return jax.jit(lambda *x: function(*x), donate_argnums=donated).lower(*types)


def compile_for(device, traced):
    if device == "CPU":
        return {"hlo": traced.lower().compile(compiler_options("cpu")).as_text()}
    with tempfile.TemporaryDirectory() as dump:
        options = compiler_options("gpu") | {"xla_dump_to": dump, "xla_dump_hlo_as_text": True}
        text = lowered_for(device, traced).compile(options).as_text()
        last = max(Path(dump).glob("*thunk_sequence*"), key=lambda path: "after" in path.name)
        return {"hlo": text, "thunks": last.read_text()}


def pretend_to_have_a_gpu():
    """There is no card to try a kernel on."""
    jax.default_backend = lambda: "gpu"
    if importlib.util.find_spec("jaxrl.kernels.simulator"):
        importlib.import_module("jaxrl.kernels.simulator.proof").card = lambda: None
    else:
        vars(importlib.import_module("jaxrl.kernels.cuda"))["_can_launch"] = lambda: True


devices, runs = map(json.loads, sys.argv[1:3])
if devices != ["CPU"]:
    pretend_to_have_a_gpu()
results = []
for algorithm, env, settings in runs:
    trace = traced_function if settings.pop("make_train", False) else traced_chunk
    traced = trace(algorithm, env, settings)
    results.append([compile_for(device, traced) for device in devices])
print(json.dumps(results))
