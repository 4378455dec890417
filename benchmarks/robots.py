"""The simulated robots that kernels are checked and timed on, by names such as `ant/spring`."""

import contextlib
import tempfile

import jaxrl
from jaxrl._platform.quiet import quiet_mujoco

_ANY_BACKEND = [
    "ant",
    "halfcheetah",
    "hopper",
    "humanoid",
    "humanoidstandup",
    "inverted_double_pendulum",
    "inverted_pendulum",
    "pusher",
    "reacher",
    "walker2d",
]
_LEGGED = ["ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "walker2d"]
GO1 = "Go1JoystickFlatTerrain"
_GO1_MESHES = ["calf", "hip", "thigh", "thigh_mirror", "trunk"]


def all_tasks():
    from mujoco_playground import dm_control_suite

    return [
        *(f"{name}/{backend}" for backend in ("spring", "positional") for name in _ANY_BACKEND),
        *(f"{name}/generalized" for name in [*_LEGGED, "swimmer"]),
        "hopper/mjx",
        *dm_control_suite.ALL_ENVS,
        GO1,
    ]


def id_and_settings(task):
    name, _, backend = task.partition("/")
    return (f"brax:{name}", {"backend": backend}) if backend else (f"playground:{name}", {})


def make(task, **settings):
    env_id, own = id_and_settings(task)
    with stand_in_meshes() if task == GO1 else contextlib.nullcontext():
        return jaxrl.make_env(env_id, **own, **settings)


@contextlib.contextmanager
def stand_in_meshes():
    """Within it, Go1's tasks load without a download."""
    with quiet_mujoco():
        from etils import epath
        from mujoco_playground._src import mjx_env

    downloads = mjx_env.MENAGERIE_PATH
    with tempfile.TemporaryDirectory() as folder:
        mjx_env.MENAGERIE_PATH = epath.Path(folder)
        try:
            _write_go1_meshes(mjx_env.MENAGERIE_PATH / "unitree_go1" / "assets")
            yield
        finally:
            mjx_env.MENAGERIE_PATH = downloads


def _write_go1_meshes(folder):
    """They are only drawn, so small cubes spare the download."""
    import trimesh

    folder.mkdir(parents=True)
    for name in _GO1_MESHES:
        trimesh.creation.box(extents=[0.02] * 3).export(str(folder / f"{name}.stl"))
