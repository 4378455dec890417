"""Counts the launches of a chunk on a GPU, which need not be there, and its kernels on a CPU."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from typing import NamedTuple
from unittest import mock

from benchmarks.peers.workers import INSTALLED, ROOT, run_worker
from benchmarks.speed.regression import unpack

_FOR_BOTH = {"preset": False, "steps": 10**7, "learning_rate_decay": "linear"}
# Settings that every commit reads alike, unlike a preset.
FIXED = {
    "ppo": _FOR_BOTH
    | {"num_envs": 4096, "update_every": 16, "batch_size": 8192, "epochs": 4}
    | {"hidden": [128, 128], "critic_hidden": [256, 256], "normalize_reward": True},
    "td3": _FOR_BOTH
    | {"num_envs": 512, "updates_per_step": 4, "batch_size": 4096, "n_step": 3}
    | {"critic_layer_norm": True, "normalize_obs": True},
}
ON_CPU = [
    ("td3", "Pendulum-v1", {}),
    ("sac", "Pendulum-v1", {}),
    ("ppo", "CartPole-v1", {}),
    ("ppo", "brax:ant", {"preset": "brax:ant,quick"}),
    *(
        (name, "brax:ant", FIXED["td3"] | {"num_envs": 128, "batch_size": 256})
        for name in ("td3", "sac")
    ),
]
PARTS = "environment step", "update", "actor's update", "rest of an iteration"
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%[\w.-]+ = (?:\(.*?\)|\S+) ([\w-]+)\((.*)")


class Block(NamedTuple):
    """A computation: what it launches whenever it runs, its loops, and what it only may run."""

    launches: list[str]
    loops: list["Block"]
    branches: list["Block"]

    def has(self, word):
        return any(word in launch for launch in self.launches)


def computations(hlo):
    """Each computation's `(opcode, rest of the line)`, with the entry's under "ENTRY"."""
    found = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY)? ?%([\w.-]+) \(", line):
            instructions = found[header[1] or header[2]] = []
        elif instruction := _INSTRUCTION.match(line):
            instructions.append((instruction[1], instruction[2]))
    return found


def _called(found, rest):
    return [name for name in re.findall(r"%([\w.-]+)", rest.partition(")")[2]) if name in found]


def read_block(found, name="ENTRY"):
    block = Block([], [], [])
    for opcode, rest in found[name]:
        inner = _called(found, rest)
        if opcode == "while":
            test, body = (read_block(found, each) for each in inner)
            # A loop that counts runs its test with each pass. Any other stands for a branch.
            fused = [x for _, line in found[inner[0]] for x in _called(found, line)]
            is_counted = any("direction=LT" in str(found[x]) for x in (inner[0], *fused))
            (body if is_counted else block).launches.extend(test.launches)
            (block.loops if is_counted else block.branches).append(body)
        elif opcode == "conditional":
            idle, *others = sorted((read_block(found, x) for x in inner), key=_work)
            block.launches.extend(idle.launches)
            block.branches.extend(others)
        elif opcode not in _FREE:
            block.launches.append(f"{opcode} {rest[:2000]}")
    return block


def _work(block):
    return sum(not launch.startswith("copy") for launch in block.launches)


def launches_by_part(hlo):
    """Copies count. With one step an iteration, that step is in the rest."""
    blocks = read_block(computations(hlo)).loops
    counts = dict.fromkeys(PARTS, 0)
    is_outermost = True
    while blocks:
        for block in blocks:
            part = PARTS[-1]
            if block.has("xla.gpu.ptx") and not is_outermost:
                part = PARTS[0]
            elif (block.has("gemm") or block.has("cublas")) and not block.loops:
                part = PARTS[1]
                counts[PARTS[2]] += sum(len(branch.launches) for branch in block.branches)
            counts[part] += len(block.launches)
        blocks = [loop for block in blocks for loop in block.loops]
        is_outermost = False
    return counts


def outermost_thunks(thunks):
    return re.findall(r"(?m)^(?:\d+: )?(k[A-Z]\w+)", thunks)


def is_one_graph(thunks):
    return outermost_thunks(thunks) == ["kCommandBuffer"]


def cpu_kernels(hlo):
    """What XLA compiles or calls, without copies. A call that it compiles whole counts once."""
    found = computations(hlo)

    def count(name):
        total = 0
        for opcode, rest in found[name]:
            if opcode in ("while", "conditional") or (opcode == "call" and "small" not in rest):
                total += sum(map(count, _called(found, rest)))
            else:
                total += opcode not in (*_FREE, "copy")
        return total

    return count("ENTRY")


def cuda_compiler():
    """A folder with JAX's plug-in, which in the environment itself would slow down every start."""
    version = metadata.version("jaxlib")
    folder = INSTALLED / f"cuda-{version}"
    if not (stamp := folder / "installed.txt").exists():
        packages = [f"jax-cuda12-{part}=={version}" for part in ("plugin", "pjrt")]
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        subprocess.run(
            [*install, "--quiet", "--no-deps", "--target", folder, *packages], check=True
        )
        stamp.touch()
    return folder


def compile_chunks(devices, runs, source=ROOT):
    """For each `(algorithm, env, settings)` and each device, XLA's `hlo`, and a card's `thunks`."""
    if devices != ["CPU"]:
        source = f"{source}{os.pathsep}{cuda_compiler()}"
    # The plug-in compiles without becoming a backend.
    with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu", XLA_FLAGS=""):
        os.environ.pop("JAX_DISABLE_MOST_OPTIMIZATIONS", None)
        arguments = map(json.dumps, (devices, runs))
        return run_worker("jaxrl", "jaxrl_launches.py", *arguments, source=source)


def print_gpu(label, cards, runs, source=ROOT):
    for (algorithm, *_), of_run in zip(runs, compile_chunks(cards, runs, source), strict=True):
        for card, text in zip(cards, of_run, strict=True):
            counts = " | ".join(str(x or "") for x in launches_by_part(text["hlo"]).values())
            graph = "yes" if is_one_graph(text["thunks"]) else "no"
            print(f"| {label} | {algorithm} | {card} | {counts} | {graph} |", flush=True)


def print_cpu(sources):
    print(f"\n| Kernels on a CPU | {' | '.join(sources)} |\n|---|{'--:|' * len(sources)}")
    by_source = [compile_chunks(["CPU"], ON_CPU, source) for source in sources.values()]
    for (algorithm, env, _), *texts in zip(ON_CPU, *by_source, strict=True):
        print(
            f"| {algorithm}, {env} | {' | '.join(str(cpu_kernels(x['hlo'])) for (x,) in texts)} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--presets", nargs="*", default=["ppo", "td3", "sac"], metavar="ALGORITHM")
    parser.add_argument("--env", default="brax:ant", help="The task of the presets.")
    parser.add_argument("--cards", nargs="+", default=["H100"], choices=["H100", "T4"])
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        sources = {"now": ROOT}
        if asked.against:
            unpack(asked.against, earlier)
            sources[asked.against] = earlier
        print(f"| Launches | Algorithm | Card | {' | '.join(PARTS)} | one graph |")
        print(f"|---|---|---|{'--:|' * len(PARTS)}---|")
        print_gpu("preset", asked.cards, [(name, asked.env, {}) for name in asked.presets])
        fixed = [(name, "brax:ant", settings) for name, settings in FIXED.items()]
        for label, source in sources.items():
            print_gpu(f"fixed settings, {label}", asked.cards, fixed, source)
        print_cpu(sources)
