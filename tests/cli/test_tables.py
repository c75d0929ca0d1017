"""An aligned table spells whole columns at once, and must agree with how one cell is spelt."""

from datetime import UTC, datetime

import polars as pl

from runstore.cli.tables import Format, cell, print_table


def test_columns_are_spelt_as_their_cells_are_and_aligned_by_their_width(capsys):
    time = datetime(2026, 3, 4, 5, 6, 7, 999_999, UTC)
    frame = pl.DataFrame({"t": [time, None], "name": ["\x1b", "損失率"], "n": [-(2**63), None]})
    print_table(frame, Format.table)
    assert capsys.readouterr().out.splitlines() == [
        "t                        name                       n",
        "-----------------------  ------  --------------------",
        "2026-03-04 05:06:07 UTC  \\x1b    -9223372036854775808",
        "                         損失率",
    ]
    assert list(map(cell, frame.row(0))) == ["2026-03-04 05:06:07 UTC", "\\x1b", str(-(2**63))]
