"""The launchers' variables are set by hand, and `jax.distributed.initialize` is a stand-in."""

import os

import pytest

from jaxrl.cli import launch

EIGHT = "0,1,2,3,4,5,6,7"


def slurm(tasks, rank, visible, **others):
    named = {"STEP_NUM_TASKS": 16, "STEP_TASKS_PER_NODE": tasks, "LOCALID": rank} | others
    return {f"SLURM_{name}": x for name, x in named.items()} | {"CUDA_VISIBLE_DEVICES": visible}


def mpi(ranks, rank, visible):
    named = {"SIZE": 16, "LOCAL_SIZE": ranks, "LOCAL_RANK": rank}
    variables = {f"OMPI_COMM_WORLD_{name}": x for name, x in named.items()}
    return variables | {"CUDA_VISIBLE_DEVICES": visible}


CASES = {
    "a task per node": (slurm("1(x2)", 0, "0,1,2,3", GPUS_ON_NODE=4), [0, 1, 2, 3]),
    "part of a node": (slurm("1(x2)", 0, "5,7", GPUS_ON_NODE=2), [0, 1]),
    "a task per GPU": (slurm("8(x2)", 5, EIGHT, GPUS_ON_NODE=8), [5]),
    "a bound GPU": (slurm("8(x2)", 5, "5", GPUS_ON_NODE=8, GPUS_PER_TASK=1), [0]),
    "a GPU in a cgroup": (slurm("8(x2)", 5, "0"), [0]),
    "two of a shared list": (slurm("4(x2)", 3, EIGHT, GPUS_ON_NODE=8), [6, 7]),
    "two asked for but unbound": (slurm("4", 1, EIGHT, GPUS_ON_NODE=8, GPUS_PER_TASK=2), [2, 3]),
    "four bound": (slurm("2(x2)", 1, "4,5,6,7", GPUS_ON_NODE=8), [0, 1, 2, 3]),
    "two bound of a type": (slurm("2", 1, "0,1", GPUS_PER_TASK="a100:2"), [0, 1]),
    "uneven nodes": (slurm("2(x3),1", 0, "0,1,2,3", GPUS_ON_NODE=4), [0, 1]),
    "no list": (slurm("2", 1, None, GPUS_ON_NODE=4), [2, 3]),
    "AMD": (slurm("2", 1, None) | {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
    "a rank per node": (mpi(1, 0, "GPU-a,GPU-b"), [0, 1]),
    "a rank per GPU": (mpi(8, 3, EIGHT), [3]),
    "a narrowed rank": (mpi(8, 3, "3"), [0]),
    "two a rank": (mpi(4, 1, EIGHT), [2, 3]),
    "mpirun in an allocation": (slurm("1(x2)", 0, EIGHT) | mpi(8, 3, EIGHT), [3]),
    "the user's choice": (slurm("1", 0, EIGHT) | {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
    "no GPU": (slurm("2", 1, ""), None),
}


@pytest.fixture
def chosen_ids(monkeypatch):
    def join(variables):
        calls = []
        monkeypatch.setattr("jax.distributed.initialize", lambda *_, **named: calls.append(named))
        for name in list(os.environ):
            if name.startswith(("SLURM_", "OMPI_")) or name.endswith("_VISIBLE_DEVICES"):
                monkeypatch.delenv(name)
        for name, value in variables.items():
            if value is not None:
                monkeypatch.setenv(name, str(value))
        flags = dict.fromkeys(("distributed", "coordinator", "num_processes", "process_id"))
        launch.join_processes(flags)
        (call,) = calls
        return call.get("local_device_ids")

    return join


@pytest.mark.parametrize("case", CASES)
def test_a_task_takes_its_share_of_the_gpus(case, chosen_ids):
    variables, expected = CASES[case]
    assert chosen_ids(variables) == expected


def test_without_a_list_the_machines_gpus_are_counted(chosen_ids, tmp_path, monkeypatch):
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidia3", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    monkeypatch.setattr("jaxrl.cli.local_gpus._DEVICE_FILES", tmp_path)
    assert chosen_ids(mpi(2, 1, None)) == [2, 3]
