import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runstore.storage import fs
from tests.fuzz.targets import Targets

pytestmark = pytest.mark.filterwarnings("ignore")

HOSTILE = st.sampled_from(
    [
        *(None, True, 0, -1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, float("nan"), 1e300),
        *("", "../..", "/", "\0", "O", "x" * 5000, "0" * 64, b"", b"\xff"),
        *([], [[]], [2**62, 2**62], {}, {1: 2}, {"attempt": 2**64 - 1, "seq": -1}),
        msgspec.msgpack.Ext(1, b""),
        msgspec.Raw(b"\xa1\xff"),  # text that is not UTF-8
        msgspec.Raw(b"\x91" * 500 + b"\xc0"),
        msgspec.Raw(b"\x91" * 100_000 + b"\xc0"),
    ]
)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return Targets(tmp_path_factory.mktemp("targets"))


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(fs, "sync", lambda _: None)
    monkeypatch.setattr(fs, "sync_folder", lambda _: None)


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize(
    "name", ["event", pytest.param("commit", marks=pytest.mark.slow), "manifest", "value"]
)
@given(data=st.data())
def test_a_hostile_value_in_any_field_does_no_harm(targets, name, data):
    plain = msgspec.msgpack.decode(data.draw(st.sampled_from(targets.seeds[name])))
    places = list(places_in(plain))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(HOSTILE)
    getattr(targets, name)(msgspec.msgpack.encode(plain))


@pytest.mark.parametrize("name", ["segment", "part", "blob", "manifest"])
@settings(max_examples=settings().max_examples * 2)
@given(data=st.data())
def test_changed_bytes_do_no_harm(targets, name, data):
    changed = bytearray(data.draw(st.sampled_from(targets.seeds[name])))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(changed)))
        changed[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    getattr(targets, name)(bytes(changed))
