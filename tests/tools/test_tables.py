"""The table renderer that all commands share."""

from cachekit._tools.tables import format_table


def test_columns_are_aligned_without_trailing_whitespace():
    rows = [("name", "count", "note"), ("a", 7, "")]
    assert format_table(rows, right_aligned=[1]) == "name  count  note\na         7"


def test_cell_wider_than_max_width_overflows():
    assert format_table([("abcdef", "x"), ("a", "y")], max_width=3) == "abcdef  x\na    y"
