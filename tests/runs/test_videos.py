import io

import av
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.runs.views.film import Film
from tests.probes import small
from tests.runs.tools import train


def frames_of(content):
    with av.open(io.BytesIO(content)) as file:
        (stream,) = file.streams
        assert (stream.codec_context.name, stream.pix_fmt) == ("h264", "yuv420p")
        return [frame.to_ndarray(format="rgb24") for frame in file.decode()], stream.average_rate


def test_an_mp4_has_the_pictures_at_their_speed_whatever_their_size():
    film = Film("", 0.1, 2, ".mp4")
    for shade in (0, 100, 200):
        film.add(np.full((21, 33, 3), shade, np.uint8))
    frames, rate = frames_of(film.finish())
    assert rate == 5
    np.testing.assert_allclose([x.mean() for x in frames], [0, 100, *[200] * 5], atol=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [("py:tests.robots:Puck", {}), ("brax:inverted_pendulum", {"env.backend": "spring"})],
)
def test_a_simulator_is_filmed_without_a_display(env, settings, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    settings |= {"env.max_episode_steps": 4, "env.history": 2, "env.randomize.body_mass": "1,2"}
    run = train(small("ppo"), env, steps=16, eval_every=0, **settings)
    recording = run.render(tmp_path / "a.mp4", explore=True)
    assert recording._repr_html_().startswith("<video")
    frames, _ = frames_of((tmp_path / "a.mp4").read_bytes())
    gif = np.array(Image.open(io.BytesIO(run.render(format="gif").content)).convert("RGB"))
    for red, _, blue in (np.moveaxis(x.astype(int), -1, 0) for x in (frames[0], gif)):
        # Sky and floor are bluish, and the robot is red or brown.
        rows, columns = np.nonzero(red > blue + 25)
        assert 0.003 < len(rows) / red.size < 0.5
        assert abs(columns.mean() - 240) < 60
    assert (frames[0] != frames[-1]).any()
    with pytest.raises(jaxrl.InputError, match=r"as \.html or \.gif or \.mp4, not as"):
        run.render(tmp_path / "a.avi")
