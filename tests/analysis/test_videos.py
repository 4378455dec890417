import base64
import contextlib
import io
import json
import re
import zlib

import av
import gymnasium
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.envs.base import PipelineEnv, State
from brax.io import mjcf
from PIL import Image, ImageSequence

import jaxrl
from jaxrl.analysis.video.film import Film
from jaxrl.analysis.video.recording import record
from jaxrl.analysis.video.simulator import draw_episode, make_episode
from jaxrl.analysis.video.viewer import viewer_page
from jaxrl.envs.host.rendering import prepare_rendering
from jaxrl.envs.rendering.camera import HEIGHT, WIDTH, ZOOM
from jaxrl.envs.rendering.episode import Episode, simulated_model
from jaxrl.envs.rendering.opengl import Renderer
from jaxrl.envs.rendering.rasterizer import Rasterizer
from jaxrl.envs.rendering.scene import Scene
from jaxrl.envs.wrappers import unwrapped_state
from tests.probes import small
from tests.robots import PUCK

KEY = jax.random.key(0)
RED, GREEN, BLUE = (1, 0, 0), (0, 1, 0), (0, 0, 1)
YELLOW, MAGENTA, CYAN = (1, 1, 0), (1, 0, 1), (0, 1, 1)
# A red ball in green glass, and around it one thing of each other colour.
WORLD = """
<mujoco>
  <asset>
    <material name="yellow" rgba="1 1 0 1"/>
    <mesh name="corner" vertex="0 0 0  0.2 0 0  0 0.2 0  0 0 0.2"/>
  </asset>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <geom type="plane" size="2 2 1"/>
    <site name="hook" pos="-0.5 0 0.6" size="0.05" rgba="0 0 1 1"/>
    <geom type="box" pos="0 0 0.2" size="0.15 0.15 0.15" rgba="0 1 0 0.1"/>
    <geom size="0.4" group="3" rgba="0 0 0 1"/>
    <body name="the ball" pos="0 0 0.2">
      <joint type="slide" axis="1 0 0"/>
      <site name="eye" size="0.001"/>
      <geom name="ball" size="0.1" material="yellow" rgba="1 0 0 1"/>
      <geom type="mesh" mesh="corner" pos="0.3 0 0.2" material="yellow"/>
    </body>
    <body mocap="true"><geom type="ellipsoid" size="0.1 0.05 0.05" rgba="1 0 1 1"/></body>
  </worldbody>
  <tendon>
    <spatial width="0.02" rgba="0 1 1 1"><site site="hook"/><site site="eye"/></spatial>
  </tendon>
</mujoco>
"""
GOAL = np.array([1.2, 0.3, 0.1])


def episode_of(places, xml=WORLD):
    model = mujoco.MjModel.from_xml_string(xml)
    mocap = {"mocap_pos": GOAL[None]} if model.nmocap else {}
    return Episode(model, [{"qpos": np.resize(x, model.nq)} | mocap for x in places])


def where(picture, colour, margin=60):
    """The `[pixel, (x, y)]` at which the channels of a pure colour clearly exceed the others."""
    is_on, picture = np.array(colour, bool), picture.astype(int)
    is_coloured = picture[..., is_on].min(axis=2) > picture[..., ~is_on].max(axis=2) + margin
    return np.argwhere(is_coloured)[:, ::-1]


def projected(view, point, frame=0):
    """A point's pixel, and the pixels in a metre at its depth."""
    right, up, depth = view.axes @ (point - view.targets[frame]) + (0, 0, view.distance)
    scale = HEIGHT / 2 / ZOOM / depth
    return np.array([WIDTH / 2 + scale * right, HEIGHT / 2 - scale * up]), scale


def frames_of(content):
    with av.open(io.BytesIO(content)) as file:
        (stream,) = file.streams
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        frames = list(file.decode())
    return [frame.to_ndarray(format="rgb24") for frame in frames], [x.time for x in frames]


def system_of(page):
    return json.loads(zlib.decompress(base64.b64decode(re.search('system = "(.*)"', page)[1])))


def with_numpy(episode):
    return list(map(Rasterizer(Scene(episode)).draw, range(len(episode.poses))))


def with_mujoco(episode):
    with contextlib.closing(Renderer()) as renderer:
        assert renderer.backend, "these tests need Mesa's EGL and OSMesa: see docs/videos.md"
        return list(renderer.draw(episode))


@pytest.fixture(autouse=True)
def _on_a_server(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("dt", [0.003, 1 / 60, 0.025, 0.3])
def test_both_formats_play_at_the_true_speed_and_hold_the_end(dt):
    gif, mp4 = (Film("", dt, 1, suffix) for suffix in (".gif", ".mp4"))
    for shade in range(0, 250, 10):
        for film in (gif, mp4):
            film.add(np.full((21, 33, 3), shade, np.uint8))
    true_times = dt * gif.stride * np.arange(25)

    frames = ImageSequence.Iterator(Image.open(io.BytesIO(gif.finish())))
    *durations, last = (frame.info["duration"] / 1000 for frame in frames)
    np.testing.assert_allclose(np.cumsum(durations), true_times[1:], atol=0.0051)
    # Browsers slow shorter frames down.
    assert (min(durations) >= 0.02, last) == (True, 1)

    pictures, times = frames_of(mp4.finish())
    np.testing.assert_allclose(times[:25], true_times, rtol=1e-3)
    assert (len(times) - 24) * times[1] == pytest.approx(1, abs=times[1] / 2 + 1e-6)
    shades = np.minimum(10 * np.arange(len(times)), 240)
    np.testing.assert_allclose([x.mean() for x in pictures], shades, atol=3)


@pytest.mark.parametrize("draw", [with_numpy, pytest.param(with_mujoco, marks=pytest.mark.slow)])
def test_a_picture_has_each_thing_in_its_place_size_and_colour(draw):
    episode = episode_of([0, 0.25])
    view = Scene(episode).view
    first, second = draw(episode)
    # Through the glass and the hidden group, and in its own colour, not its material's.
    middle, scale = projected(view, (0, 0, 0.2))
    assert len(where(first, RED)) == pytest.approx(np.pi * (0.1 * scale) ** 2, rel=0.2)
    np.testing.assert_allclose(where(first, RED).mean(axis=0), middle, atol=3)
    places = {
        RED: (0.25, 0, 0.2),
        YELLOW: (0.61, 0.03, 0.46),
        BLUE: (-0.5, 0, 0.6),
        CYAN: (-0.15, 0, 0.41),
        MAGENTA: GOAL,
    }
    for colour, place in places.items():
        pixel, _ = projected(view, place)
        np.testing.assert_allclose(where(second, colour).mean(axis=0), pixel, atol=8)
    x, y = projected(view, (-0.1, -0.15, 0.1))[0].astype(int)
    red, green, _ = second[y, x].astype(int)
    assert 5 < green - red < 50


def test_numpy_covers_the_pixels_that_mujocos_rays_hit():
    """The slab reaches behind the camera, and the cylinder runs through the capsule."""
    geoms = """
      <asset>
        <hfield name="hills" nrow="2" ncol="3" size=".3 .3 .4 1e-3" elevation="0 1 0 0 0 .5"/>
      </asset>
      <worldbody>
        <geom type="box" size="9 9 0.1" pos="0 0 -0.1" rgba="1 0 0 1"/>
        <geom type="hfield" hfield="hills" pos="-0.4 0.6 0.001" rgba="0 1 0 1"/>
        <body pos="0 0 0.3">
          <joint/>
          <geom type="capsule" size="0.1 0.3" euler="0 70 0" rgba="0 0 1 1"/>
          <geom type="cylinder" size="0.12 0.2" euler="50 0 0" rgba="1 1 0 1"/>
        </body>
      </worldbody>"""
    scene = Scene(episode_of([0], f"<mujoco>{geoms}</mujoco>"))
    picture = Rasterizer(scene).draw(0)[::6, ::6]
    right, up, forward = scene.view.axes
    eye = scene.view.targets[0] - scene.view.distance * forward
    hit, expected = np.zeros(1, np.int32), np.zeros(picture.shape, bool)
    for row, column in np.ndindex(picture.shape[:2]):
        across = (6 * column + 0.5 - WIDTH / 2) * right - (6 * row + 0.5 - HEIGHT / 2) * up
        ray = forward + across * ZOOM / (HEIGHT / 2)
        mujoco.mj_ray(scene.model, scene.data, eye, ray, None, True, -1, hit)
        expected[row, column] = scene.model.geom_rgba[hit[0], :3] if hit[0] >= 0 else True
    assert len(np.unique(expected.reshape(-1, 3), axis=0)) == 5
    assert ((picture > 0) != expected).any(axis=2).mean() < 0.005


def test_the_camera_follows_a_robot_beyond_the_floors_edge_and_keeps_its_goal():
    beyond = episode_of([0, 10, 20.1], WORLD.replace('mocap="true"', ""))
    _, middle, last = with_numpy(beyond)
    for picture in (middle, last):
        np.testing.assert_allclose(where(picture, RED).mean(axis=0), (240, 180), atol=60)
    # A grey floor below it, with lines that show the motion.
    assert np.ptp(last[-40:], axis=2).max() == 0
    assert (middle[-40:] != last[-40:]).any()
    with_goal = episode_of([1, 4, 8])
    assert Scene(with_goal).view.follows
    for picture in with_numpy(with_goal):
        assert min(len(where(picture, colour)) for colour in (RED, MAGENTA)) > 10


@pytest.mark.filterwarnings("error")
def test_a_simulation_that_blows_up_stays_at_its_last_pose():
    first, far, *blown = with_numpy(episode_of([0, 1e5, np.nan, 1e30, np.inf]))
    assert min(len(where(picture, RED)) for picture in (first, far)) > 0
    np.testing.assert_array_equal(blown, [far] * 3)


def test_an_offset_that_was_zero_moves_its_geom_and_a_centre_of_mass_does_not():
    nominal = mujoco.MjModel.from_xml_string(PUCK)
    fields = {"geom_pos": [(0, 0, 0), (0, 0.5, 0)], "body_ipos": np.ones((2, 3)), "opt.gravity": 0}
    scene = Scene(Episode(simulated_model(nominal, nominal, fields), [{}]))
    np.testing.assert_allclose(scene.items()[1].place, (0, 0.5, 0.101))
    assert not nominal.geom_pos.any()


def test_the_page_has_the_same_scene():
    system = system_of(viewer_page(Scene(episode_of([0, 0.25])), 0.03))
    geoms = {tuple(np.round(x["rgba"], 2)): x for link in system["geoms"].values() for x in link}
    opaque = [RED, BLUE, YELLOW, MAGENTA, CYAN, (0.5, 0.5, 0.5)]
    assert set(geoms) == {(0, 0, 0, 0), (*GREEN, 0.1), *((*colour, 1) for colour in opaque)}
    last = system["states"]["x"][-1]["pos"]
    places = {RED: (0.25, 0, 0.2), BLUE: (-0.5, 0, 0.6), MAGENTA: GOAL, CYAN: (-0.125, 0, 0.4)}
    for colour, place in places.items():
        geom = geoms[*colour, 1]
        np.testing.assert_allclose(np.add(last[geom["link_idx"]], geom["pos"]), place, atol=1e-5)
    (half_lengths,) = system["stretches"].values()
    np.testing.assert_allclose(half_lengths, np.hypot([0.5, 0.75], 0.4) / 2, atol=1e-5)
    assert "the_ball_1" in system["geoms"]


@pytest.mark.slow
def test_a_backend_without_a_driver_is_passed_over_and_a_crash_loses_no_frame(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", str(tmp_path / "none.json"))
    episode = episode_of([0, 0.1, 0.2, 0.3])
    with contextlib.closing(Renderer()) as renderer:
        assert renderer.backend == "osmesa"
        pictures = draw_episode(episode, renderer)
        first = next(pictures)
        renderer._process.kill()  # noqa: SLF001
        with pytest.warns(UserWarning, match="failed under MUJOCO_GL=osmesa"):
            *_, last = rest = list(pictures)
    expected = with_numpy(episode)
    assert len(rest) == 3
    assert len(where(first, RED)) > 50
    assert (first != expected[0]).any()
    np.testing.assert_array_equal(last, expected[-1])


@pytest.mark.slow
def test_gymnasium_gets_only_a_backend_that_works(monkeypatch):
    env = gymnasium.make("InvertedPendulum-v5").unwrapped
    with monkeypatch.context() as patch:
        # A window, on a machine without a screen.
        patch.setenv("MUJOCO_GL", "glfw")
        with pytest.raises(jaxrl.InputError, match="under MUJOCO_GL=glfw"), prepare_rendering(env):
            pass
    with contextlib.closing(env), prepare_rendering(env):
        env.reset(seed=0)
        assert env.render().std() > 0


class BraxPuck(PipelineEnv):
    def __init__(self):
        super().__init__(mjcf.loads(PUCK), backend="spring")

    def reset(self, rng):
        physics = self.pipeline_init(jnp.zeros(2), jnp.zeros(2))
        return State(physics, physics.qd, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        return state.replace(pipeline_state=self.pipeline_step(state.pipeline_state, action))


def first_scene(env):
    state, _ = jax.jit(env.reset)(KEY, env.params)
    moment = unwrapped_state(env, state, env.params)
    scene = Scene(make_episode(env, [moment]))
    scene.update(0)
    return scene, moment[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Brax System")
def test_braxs_own_backends_show_the_episodes_model():
    env = jaxrl.make_env(BraxPuck(), kernel=False, max_episode_steps=2, geom_size=0.5)
    scene, state = first_scene(env)
    assert scene.items()[1].size[0] == pytest.approx(0.05)
    # No joint moves the ball sideways or turns it, but spring's joints give way.
    physics = state.pipeline_state
    moved = physics.x.replace(pos=np.array([[0, 0.3, 1]]), rot=np.array([[0, 1, 0, 0]]))
    state = state.replace(pipeline_state=physics.replace(x=moved))
    _, ball = Scene(make_episode(env, [(state, None)])).items()
    np.testing.assert_allclose(ball.place, (0, 0.3, 1), atol=1e-6)
    np.testing.assert_allclose(ball.rotation, np.diag([1, -1, -1]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.newest
def test_a_goal_task_shows_its_goal_as_large_as_its_tolerance():
    env = jaxrl.make_env("brax:goal_reacher", backend="spring", kernel=False, tolerance=0.05)
    scene, state = first_scene(env)
    pixel, scale = projected(scene.view, np.array([*state.goal, 0]))
    green = where(Rasterizer(scene).draw(0), GREEN, margin=20)
    np.testing.assert_allclose(green.mean(axis=0), pixel, atol=0.02 * scale)
    assert np.ptp(green[:, 0]) == pytest.approx(0.1 * scale, rel=0.15)


@pytest.mark.slow
def test_a_recording_shows_the_episodes_model_at_its_speed(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "off")
    settings = {"geom_size": 0.5, "opt.timestep": 2, "action_repeat": 3, "history": 2}
    settings |= {"max_episode_steps": 9}
    env, agent = jaxrl.make_env("py:tests.robots:Puck", **settings), small("ppo")
    state = agent.init(KEY, env.spec)

    def recorded(name):
        return record(agent, state, env, KEY, [], explore=True, path=tmp_path / name, format=None)

    system = system_of(recorded("a.html").content.decode())
    assert system["geoms"]["the_ball_1"][0]["size"][0] == pytest.approx(0.05)
    assert system["opt"]["timestep"] == pytest.approx(0.12)
    assert recorded("a.mp4")._repr_html_().startswith("<video")
    pictures, times = frames_of((tmp_path / "a.mp4").read_bytes())
    assert times[1] == pytest.approx(0.12)
    # It falls to the floor, from where a ball twice as large would rest.
    first, last = (where(picture, RED)[:, 1] for picture in (pictures[0], pictures[-1]))
    assert (last.mean() - first.mean()) / np.ptp(first) == pytest.approx(0.5, abs=0.15)
    with pytest.raises(jaxrl.InputError, match=r"as \.html or \.gif or \.mp4, not as"):
        recorded("a.avi")
