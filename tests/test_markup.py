import base64
import io
import re

import numpy as np
import PIL.Image

import runstore

HOSTILE = '"><script>alert(1)</script>'


def picture_in(value):
    (data,) = re.findall(r'src="data:image/png;base64,(.*?)"', value._repr_html_())
    return PIL.Image.open(io.BytesIO(base64.b64decode(data)))


def test_logged_text_stays_text_in_every_display(init, store):
    run = init(name=HOSTILE, config={HOSTILE: HOSTILE}, tags=[HOSTILE])
    run.register(**{HOSTILE: {"w": np.ones(1)}})
    run.log({HOSTILE: 0.25, f"{HOSTILE}2": "text"})
    run.checkpoint(name=HOSTILE)
    for shown in (
        run,
        store,
        store.run("r"),
        store.run("r").checkpoint(),
        runstore.Image(np.zeros((2, 2)), HOSTILE),
        runstore.Animation(np.zeros((2, 5, 5)), caption=HOSTILE),
        runstore.Audio(np.zeros(8), 8000, HOSTILE),
        runstore.Table({HOSTILE: [HOSTILE]}),
        runstore.PointCloud(np.eye(3), caption=HOSTILE),
    ):
        assert "<script" not in shown._repr_html_()
        assert "&lt;script&gt;alert(1)" in shown._repr_html_()


def test_a_run_shows_its_status_metrics_and_checkpoints(init, store):
    assert "No runs yet" in store._repr_html_()
    with init(config={"opt": {"lr": 0.5}}, maximize="acc") as run:
        run.log({"acc": 0.75}, step=7)
        run.checkpoint()
    words = " ".join(re.sub("<.*?>", " ", store.run("r")._repr_html_()).split())
    for part in ("status finished", "opt.lr 0.5", "acc 0.75 0.75 0.75", "7 0.75 True"):
        assert part in words


def test_a_long_table_is_cut():
    shown = runstore.Table({"n": range(1020)})._repr_html_()
    assert (shown.count("<tr>"), "and 1,000 more" in shown) == (21, True)


def test_pictures_keep_their_pixels_and_frames():
    picture = picture_in(runstore.Image(np.array([[0, 128]], np.uint8)))
    assert (picture.size, picture.getpixel((127, 0))) == ((128, 64), (128, 128, 128, 255))
    frames = np.linspace(0, 1, 3)[:, None, None] * np.ones((3, 5, 5))
    assert picture_in(runstore.Animation(frames, layout="THW")).n_frames == 3


def test_levels_of_more_than_a_byte_go_from_black_to_white():
    for levels in (np.array([[300, 900]], np.uint16), np.array([[0.25, 0.5, np.nan]], np.float32)):
        shown = np.asarray(picture_in(runstore.Image(PIL.Image.fromarray(levels))))
        assert shown[0, [0, 64], 0].tolist() == [0, 255]


def test_a_mesh_shows_its_nearest_face():
    square = np.array([[-1, -1, 0], [1, -1, 0], [0, 1, 0.0]])
    near, far = square + np.array([0, 0, 0.1]), square
    colors = [[255, 0, 0]] * 3 + [[0, 0, 255]] * 3
    mesh = runstore.Mesh(np.vstack([near, far]), [[0, 1, 2], [3, 4, 5]], colors)
    red, _, blue, _ = picture_in(mesh).getpixel((180, 180))
    assert (red > 100, blue) == (True, 0)


def test_a_histogram_has_a_bar_for_each_bin_that_is_not_empty():
    for values, bars in (([0, 0, 1], 2), ([], 0)):
        (data,) = re.findall(r'base64,(.*?)"', runstore.Histogram(values)._repr_html_())
        assert base64.b64decode(data).count(b"h1V1z") == bars
