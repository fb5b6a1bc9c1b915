"""Parsing of sizes and durations."""

import pytest

from cachekit import Cache, CachekitError, _units


@pytest.mark.parametrize(
    ("text", "size"),
    [("5G", 5 * 10**9), ("5 gb", 5 * 10**9), ("1.5GiB", 3 << 29), (" .5 Ki ", 512), ("123", 123)],
)
def test_parse_size_accepts_decimal_and_binary_units(text, size):
    assert _units.parse_size(text, "") == size


@pytest.mark.parametrize(
    ("text", "hours"),
    [("30d", 720), ("2 weeks", 336), ("90 MIN", 1.5), ("1d 12h", 36), ("1 month", 720), ("0", 0)],
)
def test_parse_duration_accepts_units_and_sums(text, hours):
    assert _units.parse_duration(text, "") == hours * 3600


@pytest.mark.parametrize("text", ["", "lots", "-1G", "1,5G", "5 GG", "1e3", "nan", "9" * 400, True])
def test_invalid_size_error_names_setting_and_format(text):
    with pytest.raises(CachekitError, match=r"max_size must be a size such as 500MB"):
        Cache(max_size=text)


@pytest.mark.parametrize("text", ["", "30", "d", "-3d", "3 fortnights", "1h30", -1])
def test_invalid_duration_error_names_setting_and_format(text):
    with pytest.raises(CachekitError, match=r"older_than must be a time such as"):
        Cache().prune(older_than=text)
