import json

import pytest

from runstore.values import text_files

TEXT = "step,Größe\n1,2\n"


@pytest.mark.parametrize(
    "saved_as", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_encoding_given_is_only_for_files_that_are_not_unicode(saved_as):
    assert text_files.decode(TEXT.encode(saved_as), "cp1252") == TEXT


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        (b"step\n\xe9", None, "line 2 is not UTF-8"),
        (b"\xef\xbb\xbfstep\xe9", "cp1252", "line 1 is not UTF-8"),
        (TEXT.encode("utf-16")[:-1], "cp1252", "is not UTF-16"),
    ],
)
def test_bytes_that_do_not_fit_their_encoding_are_refused(content, encoding, cause):
    with pytest.raises(ValueError, match=cause):
        text_files.decode(content, encoding)


def test_zeros_at_the_start_are_not_taken_for_utf_32():
    assert text_files.decode(bytes(9) + TEXT.encode()) == "\0" * 9 + TEXT


@pytest.mark.parametrize(
    "value", ["NaN", "-Infinity", "1e999", "-0.0", "9" * 400, r'"\ud800"', r'"\udc00 // /* ,]"']
)
def test_json_with_comments_has_the_values_of_plain_json(value):
    parsed = text_files.from_json(f'/* a */ {{"a": [{value},], // b\n}} // c')
    assert repr(parsed) == repr({"a": [json.loads(value)]})


@pytest.mark.parametrize("text", ["[1 2]", "{a: 1}", "[1/**/2]", "{}{}"])
def test_other_text_is_refused_with_its_line(text):
    with pytest.raises(ValueError, match="line 3"):
        text_files.from_json("/* a\n*/\n" + text)
