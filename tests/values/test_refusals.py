"""Whatever a value raises, it is one of our errors or a warning, and the rest is stored."""

import dataclasses
import io
import numbers
from collections.abc import Mapping

import numpy as np
import PIL.Image
import pytest

import runstore
from tests.support import ours


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


ERRORS = [ZeroDivisionError, TypeError, OSError, StopIteration, MemoryError, UnprintableError]


def failing(error, *bases, methods):
    def fail(*_, **__):
        raise error

    members = {name: property(fail) if name == "shape" else fail for name in methods}
    return type("Failing", bases, members)()


def with_bad_entry(error):
    class Entries(Mapping):
        def __getitem__(self, key):
            if key == "bad":
                raise error
            return 1

        def __iter__(self):
            return iter(["before", "bad", "after"])

        def __len__(self):
            return 3

    return Entries()


def bad_values(error):
    return [
        failing(error, methods=["shape"]),
        failing(error, numbers.Number, methods=["__float__", "__str__"]),
        failing(error, Mapping, methods=["__getitem__", "__iter__", "__len__"]),
        failing(error, list, methods=["__iter__", "__len__"]),
    ]


@pytest.mark.parametrize("error", ERRORS)
def test_log_names_the_value_and_stores_the_rest(init, error):
    run = init(echo=True, quiet=False)
    calls = [{"before": 1, "bad": value, "after": 1} for value in bad_values(error)]
    for step, values in enumerate([*calls, with_bad_entry(error)]):
        with pytest.raises(runstore.Error, match=f"cannot log 'bad'.*{error.__name__}") as raised:
            run.log(values)
        assert isinstance(raised.value.__cause__, error)
        with pytest.warns(runstore.RunstoreWarning, match=f"'{step}bad'.*skipped"):
            run.log(values, prefix=str(step), skip_invalid=True)
        assert run.last(f"{step}before") == run.last(f"{step}after") == 1
        assert len(run.history("before")) == len(run.history("after")) == step + 1


def test_a_picture_that_fails_to_load_costs_only_itself(run):
    noise = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    PIL.Image.fromarray(noise).save(file := io.BytesIO(), "png")
    with pytest.raises(runstore.Error, match=r"'cut'.*truncated"):
        run.log({"cut": PIL.Image.open(io.BytesIO(file.getvalue()[:999])), "x": 1, "t": "text"})
    assert (run.last("x"), run.last("t")) == (1, "text")


def test_a_mapping_that_cannot_list_its_keys_is_refused(run):
    with pytest.raises(runstore.Error, match="ZeroDivisionError"):
        run.log(bad_values(ZeroDivisionError)[2])


@pytest.mark.parametrize("error", ERRORS)
def test_a_config_entry_becomes_the_errors_name_with_a_warning(init, store, error):
    name, config = f"<{error.__name__}>", {"lr": 1, "nested": with_bad_entry(error)}
    with pytest.warns(runstore.RunstoreWarning) as caught:
        init(config=config | {"list": [*bad_values(error), 2]})
    (message,) = ours(caught)
    assert "'nested.bad'" in message
    assert "'list.3'" in message
    nested = {"before": 1, "bad": name, "after": 1}
    assert store.run("r").config == {"lr": 1, "nested": nested, "list": [name] * 4 + [2]}


@pytest.mark.parametrize("error", [ZeroDivisionError, AttributeError])
def test_a_property_of_a_config_costs_only_itself(run, error):
    class Settings:
        lr = 1

        @property
        def steps(self):
            raise error

    with pytest.warns(runstore.RunstoreWarning, match="'steps'"):
        run.config.update(Settings())
    assert run.config == {"lr": 1, "steps": f"<{error.__name__}>"}


def test_a_field_that_was_never_set_is_none(init):
    fields = [("later", int, dataclasses.field(init=False))]
    assert init(config=dataclasses.make_dataclass("Settings", fields)()).config == {"later": None}


def test_a_config_that_cannot_be_read_at_all_is_refused(init, root):
    with pytest.raises(runstore.Error, match="ZeroDivisionError"):
        init(config=failing(ZeroDivisionError, methods=["to_dict"]))
    assert not list(root.iterdir())


def test_meters_and_scores_name_the_value(run):
    bad = bad_values(ZeroDivisionError)[1]
    with pytest.raises(runstore.Error, match=r"'bad'.*ZeroDivisionError"):
        run.meters(1).add({"bad": bad})
    with pytest.raises(runstore.Error, match=r"score.*ZeroDivisionError"):
        run.checkpoint(score=bad)


@pytest.mark.parametrize(
    "name", ["Image", "Animation", "Histogram", "Table", "PointCloud", "Mesh", "Audio", "Stats"]
)
def test_the_value_types_raise_our_errors(name):
    more = {"Mesh": [[[0, 1, 2]]], "Audio": [8000]}.get(name, [])
    with pytest.raises(runstore.Error, match="ZeroDivisionError"):
        getattr(runstore, name)(failing(ZeroDivisionError, methods=["__getattr__"]), *more)
