import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runstore.values.state import chunking, tree
from runstore.values.state.manifest import Manifest
from tests.support import blob_files

Moments = namedtuple("Moments", "mean variance")
Phase = enum.Enum("Phase", "WARMUP DECAY")

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}, key=str
)


@pytest.fixture
def round_trip(blobs, blob_writer):
    def through(value, like=None):
        digest = (
            chunking.TreeWriter().save(blob_writer(), {"state": tree.encode("state", value)}).digest
        )
        return Manifest(blobs, digest).load("state", None if like is None else tree.StateOf(like))

    return through


@pytest.mark.parametrize(
    "value",
    [
        (1, (2, [3, (4,)])),
        {0: "int", "0": "str", (1, 2): "tuple", None: 1, 1.5: 2, b"k": 3},
        Counter({10: 1, 20: 2}),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        deque([1, 2], maxlen=5),
        deque(maxlen=0),
        [{1}, frozenset({2}), range(1, 9, 2), bytearray(b"x"), b"\xff", 1 + 2j],
        [2**64, -(2**63) - 1, 2**128 + 1, 2**64 - 1, True, 1, 1.0],
        [math.nan, math.inf, -0.0, "\ud800", "é\n", ""],
        [Path("a/b"), Decimal("0.1"), Fraction(1, 3)],
        [datetime(2026, 1, 1, tzinfo=UTC), timedelta(-1, 2, 3)],
        [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        [np.float32(0.1), np.float64(0.1), np.int8(3), np.bool_(True), np.str_("a")],
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_state_keeps_its_types(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


def test_an_integer_too_long_to_print_is_kept(round_trip):
    assert round_trip(10**5000) == 10**5000


@pytest.mark.slow
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: (
            st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.integers(), inner)
        ),
        max_leaves=20,
    )
)
def test_any_plain_tree_comes_back(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_torch_dtype_keeps_its_bits(round_trip, dtype):
    raw = torch.arange(32, dtype=torch.uint8) % (2 if dtype == torch.bool else 255)
    loaded = round_trip(raw.view(dtype))
    assert loaded.dtype == dtype
    assert loaded.view(torch.uint8).equal(raw)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.arange(12.0).reshape(3, 4)[:, 1],
        torch.arange(12.0)[3::20],
        torch.ones(1).expand(2, 3),
        torch.tensor([1 + 2j]).conj(),
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_unusual_tensors_come_back_equal(round_trip, tensor):
    torch.testing.assert_close(round_trip(tensor), tensor.detach(), rtol=0, atol=0)


def test_a_channels_last_tensor_keeps_its_layout(round_trip):
    tensor = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    loaded = round_trip(tensor)
    assert loaded.equal(tensor)
    assert loaded.stride() == tensor.stride()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_stay_sparse(round_trip, layout):
    loaded = round_trip(torch.eye(3).to_sparse(layout=layout))
    assert loaded.layout == layout
    assert loaded.to_dense().equal(torch.eye(3))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array(1.0),
        np.empty((0, 2)),
        np.array(["a", "bc"]),
        np.array(["2026-01-01"], "datetime64[D]"),
        np.array([(1, [2.0, 3.0])], [("n", "i4"), ("xy", "f8", (2,))]),
        np.ones(3, jnp.bfloat16),
        jnp.ones((2, 2), jnp.bfloat16),
    ],
    ids=lambda array: str(array.dtype),
)
def test_numpy_and_jax_arrays_come_back_exactly(round_trip, array):
    loaded = round_trip(array)
    assert (type(loaded), loaded.dtype, loaded.shape) == (type(array), array.dtype, array.shape)
    assert loaded.tobytes() == array.tobytes()


@pytest.mark.parametrize("algorithm", ["threefry2x32", "rbg"])
def test_jax_keys_draw_the_same(round_trip, algorithm):
    key = jax.random.key(3, impl=algorithm)
    assert jax.random.bits(round_trip(key)) == jax.random.bits(key)


def test_a_weak_jax_scalar_stays_weak(round_trip):
    assert (round_trip(jnp.asarray(0.1)) * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


def test_a_modules_version_metadata_is_kept(round_trip):
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert round_trip(state)._metadata == state._metadata == {"": {"version": 2}}


def test_classes_come_from_the_live_object_and_are_never_imported(round_trip):
    value = {"moments": [Moments(1, 2)], "phase": Phase.DECAY}
    loaded = round_trip(value, like={"moments": [Moments(0, 0)], "phase": Phase.WARMUP})
    assert loaded == value
    assert type(loaded["moments"][0]) is Moments
    bare = round_trip(value)
    assert (bare["moments"][0].variance, bare["phase"]) == (2, Phase.DECAY.value)
    assert type(bare["moments"][0]) is not Moments


def test_a_large_array_is_chunked_and_shared_and_small_ones_lie_together(
    round_trip, root, monkeypatch
):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 1 << 20)
    large = np.random.default_rng(0).random(300_000)  # three chunks
    assert (round_trip([large, *(np.full(9, n) for n in range(50))])[0] == large).all()
    assert len(blob_files(root)) == 3 + 1 + 1
    round_trip({"elsewhere": large})
    assert len(blob_files(root)) == 5 + 1


@pytest.mark.parametrize(
    "value",
    [len, object(), np.array([None]), np.ma.array([1, 2]), torch.ones(1, device="meta")],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_its_path_before_any_write(round_trip, root, value):
    with pytest.raises(TypeError, match=r"cannot store state\['groups'\]\[1\]"):
        round_trip({"weights": np.ones(1 << 20), "groups": [0, value]})
    assert not list(root.iterdir())


def test_a_cycle_is_refused(round_trip):
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(TypeError, match="holds itself"):
        round_trip(cycle)
