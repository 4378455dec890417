"""Installs the peers from PyPI into environments of their own, and runs workers in them."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "benchmarks/peers/scripts"
INSTALLED = ROOT / "benchmarks/.peers"
REQUIREMENTS = {
    "sb3": [
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.2",
        "sbx-rl==0.28.0",
        "torch==2.13.0",
        # The environments in the versions that jaxrl runs with.
        "gymnasium[mujoco]==1.3.0",
        "mujoco==3.11.0",
        "ale-py==0.12.1",
        "gymnasium-robotics==1.4.2",
        "opencv-python-headless",
    ],
    # Neither Rejax nor Brax's trainers run on JAX 0.10.
    "jax-peers": [
        "rejax==0.1.3",
        "brax==0.14.2",
        "jax==0.9.2",
        "gymnax==0.0.9",
        "mujoco==3.11.0",
        "mujoco-mjx==3.11.0",
        "playground==0.2.0",
        "six",
    ],
    "envpool": ["envpool==1.2.5"],
    # It passes arguments that later versions of these two no longer take.
    "rliable": ["rliable==1.2.0", "arch<8", "pandas<3"],
}
ENVIRONMENT_OF = {
    "sb3": "sb3",
    "sbx": "sb3",
    "rejax": "jax-peers",
    "brax": "jax-peers",
    "envpool": "envpool",
    "rliable": "rliable",
}
PACKAGES = {
    "jaxrl": ["jaxrl", "jax", "flax", "optax", "brax", "gymnax"],
    "sb3": ["stable-baselines3", "sbx-rl", "torch", "jax"],
    "rejax": ["rejax", "brax", "gymnax", "jax"],
}


def python_for(library):
    """The interpreter that has the library, installed on first use."""
    if library not in ENVIRONMENT_OF:
        return sys.executable
    name = ENVIRONMENT_OF[library]
    folder, wanted = INSTALLED / name, "\n".join(REQUIREMENTS[name])
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {', '.join(REQUIREMENTS[name])}", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], check=True)
        stamp.write_text(wanted)
    return python


def with_cache_in(folder, source=ROOT):
    """The environment variables of a process with no other cache, and the jaxrl in `source`."""
    inherited = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    return inherited | {"XDG_CACHE_HOME": str(folder), "PYTHONPATH": str(source)}


def run_worker(library, script, *arguments, cache=None, source=ROOT):
    """Runs a script of `scripts/` in a fresh process, and returns the JSON of its last line."""
    command = [python_for(library), SCRIPTS / script, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        variables = with_cache_in(cache or scratch, source)
        done = subprocess.run(
            command, cwd=scratch, env=variables, capture_output=True, text=True, check=False
        )
    if done.returncode:
        raise RuntimeError(f"{script} failed for {library}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    return (
        f"{model}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"
    )


def print_machine():
    """The hardware, and the versions in each environment that is installed."""
    print(f"Hardware: {hardware()}")
    for library, names in PACKAGES.items():
        if library == "jaxrl" or (INSTALLED / ENVIRONMENT_OF[library]).exists():
            versions = run_worker(library, "versions.py", *names)["versions"]
            print(", ".join(f"{name} {number}" for name, number in versions.items()))
