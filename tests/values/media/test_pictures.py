import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

import runstore
from runstore import Animation, Image

HWC = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)


def pixels(data, **options):
    return np.asarray(Image(data, **options).picture)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (HWC, {}),
        (HWC[None], {}),
        (torch.tensor(HWC).permute(2, 0, 1), {}),
        (torch.tensor(HWC / 255, requires_grad=True).float().permute(2, 0, 1), {}),
        (HWC.astype(np.int64), {}),
        (HWC.tolist(), {}),
        (HWC / 127.5 - 1, {"range": (-1, 1)}),
        (HWC.transpose(1, 2, 0), {"layout": "wch"}),
        (PIL.Image.fromarray(HWC), {}),
    ],
)
def test_one_picture_in_any_form_has_the_same_pixels(data, options):
    assert pixels(data, **options).tolist() == HWC.tolist()


def test_grey_bool_bfloat16_and_auto_range():
    assert pixels(np.full((1, 2), 128, np.uint8)).tolist() == [[128, 128]]
    assert pixels(np.array([[True, False]])).tolist() == [[255, 0]]
    assert pixels(torch.tensor([[0, 0.5, 1]], dtype=torch.bfloat16)).tolist() == [[0, 128, 255]]
    assert pixels(np.array([[-5, 5, 20]]), range="auto").tolist() == [[0, 102, 255]]
    assert pixels(np.full((1, 2), 7.0), range="auto").tolist() == [[0, 0]]


def test_a_batch_is_a_grid():
    batch = np.stack([np.full((1, 5, 6), n + 1, np.uint8) for n in range(5)])
    sheet = pixels(batch)
    assert sheet.shape == (5 + 2 + 5, 6 * 3 + 2 * 2)
    assert sheet[::7, ::8].tolist() == [[1, 2, 3], [4, 5, 0]]
    assert pixels(list(batch), columns=1).shape == (33, 6)
    assert pixels([HWC, PIL.Image.new("L", (9, 2), 7)])[0, 11].tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (np.zeros((3, 8, 3)), {}, "layout='CHW' or 'HWC'"),
        (np.zeros((5, 8, 8)), {}, "layout='NHW'"),
        (np.zeros(8), {}, "neither a picture nor a batch"),
        (np.zeros((0, 8)), {}, "no pixels"),
        (np.zeros((2, 8, 8)), {"layout": "CHW"}, "no 2 channels"),
        (np.zeros((8, 8)), {"layout": "CHW"}, "does not name the axes"),
        (np.array([[0.0, 255.0]]), {}, "from 0 to 255, not from 0 to 1: pass range="),
        (np.array([[-1.0, 1.0]]), {}, "from -1 to 1"),
        (np.array([[0, 1000]], np.uint16), {}, "not from 0 to 255"),
        (np.zeros((8, 8)), {"range": (1, 1)}, "range must be"),
        (np.array([[-1, 3]]), {"mask": True}, "whole numbers from 0 to 255"),
        ([], {}, "no picture"),
    ],
)
def test_what_is_ambiguous_or_out_of_range_is_refused(data, options, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        Image(data, **options)
    assert isinstance(raised.value, runstore.Error)


@pytest.mark.parametrize(("value", "said", "level"), [(1.1, "clipped", 255), (np.nan, "NaN", 0)])
def test_an_overshoot_or_a_nan_is_drawn_with_a_warning(value, said, level):
    with pytest.warns(runstore.RunstoreWarning, match=said):
        assert pixels(np.array([[value]])).item() == level


def test_captions_masks_and_figures_come_back(run, maybe_compact):
    labels, figure = np.arange(256).reshape(16, 16), Figure((2, 1), dpi=50, facecolor="red")
    source = HWC.copy()
    image = Image(source, "a cat")
    source[:] = 0
    run.log({"image": image, "mask": Image(labels, mask=True), "figure": figure})
    store = maybe_compact()
    found = store.run("r").results()
    assert (found["image"].info["caption"], found["image"].tobytes()) == ("a cat", HWC.tobytes())
    assert np.asarray(found["mask"]).tolist() == labels.tolist()
    assert len(found["mask"].convert("RGB").getcolors()) == 256
    assert (found["figure"].size, found["figure"].getpixel((0, 0))) == ((100, 50), (255, 0, 0, 255))
    assert store.sql("select meta ->> 'caption' from media where key = 'image'").item() == "a cat"


def test_an_animation_keeps_every_frame_exactly(run, maybe_compact):
    frames = [HWC, HWC, 255 - HWC]
    clip = Animation(torch.tensor(np.stack(frames)).permute(0, 3, 1, 2), fps=4, caption="c")
    run.log({"clip": clip, "list": [PIL.Image.fromarray(frame) for frame in frames]})
    stored = maybe_compact().run("r")
    for key in ("clip", "list"):
        assert [f.tobytes() for f in stored.load(key).frames] == [f.tobytes() for f in frames]
    assert (stored.load("clip").fps, stored.load("clip").caption) == (4, "c")
    for name in ("clip.gif", "clip.png"):
        stored.export_value("clip", name)
        with PIL.Image.open(name) as file:
            file.seek(file.n_frames - 1)
            assert (file.convert("RGB").tobytes(), file.info["duration"]) == (
                frames[2].tobytes(),
                250,
            )


def test_an_automatic_range_is_one_for_a_whole_list():
    frames = Animation([np.eye(2) * 2, np.eye(2) * 10], range="auto").frames
    assert [frame.getextrema() for frame in frames] == [(0, 51), (0, 255)]


def test_range_and_mask_hold_for_pil_images_and_animations_too():
    depth, labels = np.eye(2, dtype=np.float32) * 5, np.eye(2, dtype=np.uint8)
    assert pixels(PIL.Image.fromarray(depth), range=(0, 25)).tolist() == [[51, 0], [0, 51]]
    masks = [Image(PIL.Image.fromarray(labels), mask=True).picture]
    masks += Animation(labels[None], mask=True).frames
    assert [np.asarray(mask.convert("RGB"))[0, 0].tolist() for mask in masks] == [[128, 0, 0]] * 2


def test_a_grid_keeps_a_palettes_transparency():
    picture = PIL.Image.new("P", (1, 1))
    picture.putpalette([255, 0, 0])
    picture.info["transparency"] = 0
    assert pixels([picture, picture])[0, 0].tolist() == [255, 0, 0, 0]


def test_a_list_of_images_is_a_grid_with_their_captions(run):
    run.log({"pair": [Image(HWC, "a"), Image(HWC, "b")]})
    assert (run.last("pair").size, run.last("pair").info["caption"]) == ((14, 5), "a\nb")


def test_a_path_is_refused_with_the_way_to_open_it():
    with pytest.raises(TypeError, match=r"PIL\.Image\.open"):
        Image("a.png")
