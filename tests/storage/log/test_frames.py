from hypothesis import given
from hypothesis import strategies as st

from runstore.storage.log import frames

SALT = 7
BODIES = [b"first", b"\xffRS\x01 looks like a frame", b"third\0\0\0"]
DATA = b"".join(frames.frame(SALT, seq, body) for seq, body in enumerate(BODIES))
ENDS = [end for _, end, _, _ in frames.scan(SALT, DATA)]


def found_in(data):
    return [(seq, body) for _, _, seq, body in frames.scan(SALT, data)]


def test_a_cut_at_any_offset_keeps_the_whole_frames_and_is_a_torn_tail():
    for cut in range(len(DATA) + 1):
        whole = [end for end in ENDS if end <= cut]
        assert found_in(DATA[:cut]) == list(enumerate(BODIES))[: len(whole)]
        assert frames.is_torn(SALT, DATA[max(whole, default=0) : cut], 0)


def test_any_flipped_bit_costs_only_its_frame_and_is_not_taken_for_a_torn_tail():
    for offset in range(len(DATA)):
        hit = sum(end <= offset for end in ENDS)
        for bit in range(8):
            data = bytearray(DATA)
            data[offset] ^= 1 << bit
            assert found_in(bytes(data)) == [f for f in enumerate(BODIES) if f[0] != hit]
            if hit == len(BODIES) - 1:
                assert not frames.is_torn(SALT, bytes(data[ENDS[-2] :]), ENDS[-2])


def test_zeros_after_a_power_cut_are_a_torn_tail():
    assert found_in(DATA + bytes(4096)) == list(enumerate(BODIES))
    assert frames.is_torn(SALT, bytes(4096), 100)
    half = frames.frame(SALT, 0, b"x" * 100)[:50]
    assert frames.is_torn(SALT, half + bytes(4096), 512 - 50)
    assert not frames.is_torn(SALT, half + bytes(4096), 0)  # not from a sector's edge


def test_a_frame_of_another_log_is_not_ours():
    assert found_in(frames.frame(SALT + 1, 0, b"body")) == []


def test_the_checksum_covers_every_byte_of_the_sequence_number():
    assert found_in(DATA[:16] + b"\xff" * 4 + DATA[20 : ENDS[0]]) == []


def test_no_one_block_takes_both_copies():
    data = frames.frame_twice(SALT, 0, b"body")
    for start in range(len(data)):
        assert (0, b"body") in found_in(data[:start] + b"?" * 4096 + data[start + 4096 :])


@given(
    st.lists(st.binary(max_size=40) | st.just(frames.MAGIC)).map(b"".join),
    st.integers(0, frames.MAX_SEQ),
)
def test_a_frame_is_found_after_any_garbage(garbage, seq):
    assert found_in(garbage + frames.frame(SALT, seq, b"body")) == [(seq, b"body")]
