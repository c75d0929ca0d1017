import json
import math
from pathlib import Path

import attrs
import ml_collections
import pydantic
import pytest
import yaml

from runstore.values.config.plain import plain_config
from tests.support import python

EXPECTED = {"lr": 0.001, "net": {"name": "é", "sizes": [1, 2]}}
FILES = {
    "c.yaml": "lr: 1e-3\nnet:\n  name: é\n  sizes: [1, 2]\n",
    "c.JSON": '{"lr": 1e-3, "net": {"name": "é", "sizes": [1, 2]}}',
    "c.toml": 'lr = 1e-3\n[net]\nname = "é"\nsizes = [1, 2]\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_and_kept(init, store, name, encoding):
    Path(name).write_text(FILES[name], encoding, newline="\r\n")
    assert init(config=name).config == store.run("r").config == EXPECTED
    store.run("r").export_file(name, "copy")
    assert Path("copy").read_bytes() == Path(name).read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16-be"),
        lambda text: f"```\n{text}\n```\n".encode(),
        lambda text: text.replace("e: é", "e:\xa0é").replace("lr = ", "lr\xa0=\xa0").encode(),
        lambda text: text.replace("2]}}", "2,]}, /* sizes, } */ } // the end").encode(),
    ],
    ids=["old line ends", "no mark", "fenced", "no-break spaces", "comments"],
)
@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_the_same(name, change):
    Path(name).write_bytes(change(FILES[name]))
    assert plain_config(name) == EXPECTED


def test_tagged_yaml_is_data_and_nothing_is_run(init):
    Path("c.yml").write_text(
        "a: !!python/object/apply:os.mkdir [made]\nb: !!python/object:x.Y {n: 1}\n"
        "c: !!python/name:torch.nn.ReLU ''\nd: !!python/tuple [1]\ne: !ref x\nf: 1234e56"
    )
    expected = {
        "a": ["made"],
        "b": {"n": 1},
        "c": "torch.nn.ReLU",
        "d": [1],
        "e": "x",
        "f": "1234e56",
    }
    assert (init(config=Path("c.yml")).config, Path("made").exists()) == (expected, False)


@pytest.mark.parametrize(
    ("name", "content", "kind", "cause"),
    [
        ("c.yaml", None, FileNotFoundError, "no config file"),
        ("c.ini", b"", ValueError, "not a .yaml, .json or .toml"),
        ("c.yaml", b"a: 1\n b: 2", ValueError, "line 2"),
        ("c.json", b'{"a": }', ValueError, "line 1"),
        ("c.toml", b"a = ", ValueError, "cannot read"),
        ("c.yaml", b"a: \xe9", ValueError, "save it as UTF-8"),
        ("c.json", b"[1]", ValueError, "not a list"),
    ],
)
def test_a_bad_file_is_named_and_no_run_is_made(init, root, name, content, kind, cause):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(kind, match=cause):
        init(config=name)
    assert not list(root.iterdir())


@pytest.mark.parametrize(("name", "load"), [("o.yaml", yaml.safe_load), ("o.json", json.loads)])
def test_an_export_reads_back_the_same(init, store, name, load):
    config = EXPECTED | {"tiny": 1e-20, "text": "1e-3", "no": "no", "inf": math.inf, "none": None}
    run = init(config=config)
    for source in (run, store.run("r")):
        source.export_config(name)
        assert load(Path(name).read_text()) == config
    assert init(id="again", config=name).config == config


def test_attrs_pydantic_and_ml_collections(init):
    net = attrs.make_class("Net", ["name", "sizes"], slots=True)("é", (1, 2))
    model = pydantic.create_model("Settings", lr=(float, 1e-3), net=(dict, EXPECTED["net"]))()
    forms = [{"lr": 1e-3, "net": net}, model, ml_collections.FrozenConfigDict(EXPECTED)]
    assert [init(id=str(n), config=form).config for n, form in enumerate(forms)] == [EXPECTED] * 3


def test_absl_flags_come_without_absls_own(store):
    script = """
        import ml_collections, runstore
        from absl import app, flags
        from ml_collections import config_flags
        flags.DEFINE_float("lr", 1, "", short_name="l")
        config_flags.DEFINE_config_dict("net", ml_collections.ConfigDict({"depth": 1}))
        app.run(lambda _: runstore.init(id="r", config=flags.FLAGS).finish())
    """
    result = python(script, "-l", "2", "--net.depth=3")
    assert store.run("r").config == {"lr": 2, "net": {"depth": 3}}, result.stderr


def test_a_later_update_survives_a_resume_with_the_first_config(init, store):
    with init(config={"opt": {"lr": 1, "decay": 0}}) as run:
        run.config.opt.lr = 0.5
    with init(config={"opt": {"lr": 1, "decay": 0}, "new": 1}) as run:
        assert run.config == store.run("r").config == {"opt": {"lr": 0.5, "decay": 0}, "new": 1}
    with pytest.warns(Warning, match="has changed: opt.lr"):
        assert init(config={"opt": {"lr": 2}}).config.opt.lr == store.run("r").config.opt.lr == 2
