"""Dates written as ISO 8601 text."""

import pandas as pd

_TIME_WITH_OFFSET = r"([ T][\d:.]+?) ?(?:Z|[+-]\d\d(?::?\d\d)?)$"
"""A time of day, as the first group, and its offset from UTC."""


def strip_utc_offsets(text: pd.Series) -> pd.Series:
    """Return ISO 8601 text without its offsets from UTC."""
    return text.str.replace(_TIME_WITH_OFFSET, r"\1", regex=True)


def parse_local_dates(text: pd.Series) -> pd.Series:
    """Return naive timestamps on the calendar that ``text`` shows, dropping UTC offsets; NaT where it is no date."""
    local = strip_utc_offsets(text)
    return pd.to_datetime(local, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
