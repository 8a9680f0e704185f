"""Parsing of age group labels into half-open ranges of years, [start, end)."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from epiknot.errors import DataError

_TOTAL = re.compile(
    r"(all|(grand )?totals?|overall)( ages?| years| persons| people| usual residents| categories| age groups)?(:.*)?"
    r"|age.(standardi[sz]ed|adjusted)"
)
_UNKNOWN = re.compile(
    r"|(unk(nown)?|not (stated|specified|known|recorded|reported)|unspecified|missing|ns|nrp|no response)( ages?)?"
)
_OPEN_CLASS = re.compile(r"y open|open.ended age class")
# The prefix of WHO's codes, as in Age_all, AGELT1 and AGEGROUP_YEARS05-09.
_PREFIX = re.compile(r"^(age ?group ?)?((age(?!d|.standardi|.adjusted)s?|years) ?)?")
_STOP_WORDS = re.compile(r"(?<![a-z])(age[ds]?|from|of|old|years?|yrs?|y|a[nñ]os?|ans?|jahre?)(?![a-z])")
_ABOVE = r"(?:over|above|older|more|up|plus|m[aá]s|mais)"
_UNIT = re.compile(r"(?<![a-z])(hours?|days?|d|weeks?|months?|m)(?![a-z])")
_YEAR_UNIT = re.compile(r"(?<![a-z])(years?|yrs?|y)(?![a-z])")
_UNITS_PER_YEAR = {"h": 24 * 365, "d": 365, "w": 52, "m": 12, "y": 1}
_INFANT_PERIODS = {
    "earlyneonatal": "0-6 days",
    "lateneonatal": "7-27 days",
    "neonatal": "0-27 days",
    "postneonatal": "28-364 days",
}
# A bare number at the top of the range, at one of these ages, is the conventional code for "and over".
_TOP_CODES = (85, 90, 95, 100, 110)
# Registries number their age groups from 0 or 1, up to about 20. The youngest may have been left out.
_MAX_CODE, _MAX_OFFSET_CODE = 30, 21


class AgeRange(NamedTuple):
    start: float
    end: float

    def __str__(self) -> str:
        if any(math.modf(limit)[0] for limit in self):
            return f"{_format_age(self.start)} to under {_format_age(self.end)}"
        if math.isinf(self.end):
            return f"{self.start:g}+"
        return f"{self.start:g}" if self.end == self.start + 1 else f"{self.start:g}-{self.end - 1:g}"


class AgeGapError(DataError):
    """The age groups leave the ages in ``age_range`` uncovered."""

    age_range: AgeRange


# Eurostat's open-ended class, whose start depends on the other groups.
_OPEN_RANGE = AgeRange(math.inf, math.inf)


def _format_age(years: float) -> str:
    if not math.modf(years)[0]:
        return f"{years:g}"
    months = round(12 * years, 6)
    return (
        f"{months:g} month{'s' if months > 1 else ''}" if months.is_integer() else f"{365 * years:.3g} days"
    )


@lru_cache(maxsize=1024)
def _normalise_label(label: str) -> str:
    # Eurostat can export the code with its label, as in "Y1-4:From 1 to 4 years".
    label = re.sub(r"^[A-Z][A-Z\d_-]*:(?=[A-Za-z\d])", "", label)
    text = unicodedata.normalize("NFKC", label).casefold()
    text = re.sub(r"[\u2010-\u2015\u2212]", "-", text).replace("≥", ">=").replace("≤", "<=")
    text = " ".join(re.sub(r"(?<=\d)\.0\b", "", text).replace("_", " ").split())
    return _PREFIX.sub("", re.sub(r"^\[([^,]*)\]$", r"\1", text))


def is_total(label: Any) -> bool:
    """Return True if ``label`` denotes all ages."""
    return bool(_TOTAL.fullmatch(_normalise_label(str(label))))


def is_unknown(label: Any) -> bool:
    """Return True if ``label`` denotes an unknown age."""
    return bool(_UNKNOWN.fullmatch(_normalise_label(str(label))))


def _is_bare_number(label: Any) -> bool:
    return str(label).strip().removesuffix(".0").isdecimal()


def parse_label(label: Any, source: str) -> AgeRange:
    """Return the age range of one label. ``source`` names the column or argument in the error message."""
    text = _normalise_label(str(label))
    if (age_range := _parse_text(text)) is None:
        is_date = re.search(r"\d-[a-z]{3}$|^[a-z]{3}-\d|\d[-/]\d+[-/]\d", text)
        message = f"{source} has {label!r}, which is not an age group. Write it like '<1', '1-4', '85+' or '7-27 days'."
        if is_date:
            message += " A spreadsheet may have converted a label such as '5-9' to a date."
        raise DataError(message)
    return age_range


@lru_cache(maxsize=1024)
def _parse_text(text: str) -> AgeRange | None:
    if _OPEN_CLASS.fullmatch(text):
        return _OPEN_RANGE
    text = _INFANT_PERIODS.get(re.sub(r"[ -]|\(.*\)", "", text), text).replace("zero", "0")
    units = [unit[0] for unit in _UNIT.findall(text)]
    age_range = _parse_limits(_STOP_WORDS.sub(" ", _UNIT.sub(" ", text)).strip(" ."))
    if age_range is None or not units:
        return age_range
    if _YEAR_UNIT.search(text):
        units.append("y")
    start = _convert_to_years(age_range.start, units[0])
    if units[-1] != units[0] and re.search(r"(to|-) ?1 ?y", text):
        # "28 days to 1 year" is the postneonatal period, which ends at the first birthday.
        return AgeRange(start, 1)
    return AgeRange(start, _convert_to_years(age_range.end, units[-1]))


def _convert_to_years(age: float, unit: str) -> float:
    # GBD and WHO count the 28 days of the neonatal period as the first month: "7-27 days", then "1-5 months".
    if unit == "w" and age < 52:
        age, unit = 7 * age, "d"
    return 1 / 12 if (age, unit) == (28, "d") else age / _UNITS_PER_YEAR[unit]


def _parse_limits(text: str) -> AgeRange | None:
    """Return the age range of a label whose units were removed."""

    def match_pattern(pattern: str) -> tuple[str, ...]:
        match = re.fullmatch(pattern.replace("N", r"\s*(\d{1,3})\s*"), text)
        return match.groups() if match else ()

    if parts := match_pattern("N"):
        return AgeRange(int(parts[0]), int(parts[0]) + 1)
    if parts := match_pattern(r"N(?:-|to|through|bis|[aà]|and(?= under)|\s)\s*(<|under|less than)?N"):
        return AgeRange(int(parts[0]), int(parts[2]) + (not parts[1]))
    if parts := match_pattern("(?:<|lt|under|below|less than|younger than)N"):
        return AgeRange(0, int(parts[0]))
    if parts := match_pattern("(?:<=|le)N") or match_pattern("N(?:and|or|&) (?:under|below|less|younger)"):
        return AgeRange(0, int(parts[0]) + 1)
    if parts := match_pattern(rf"N(?:\+|-|(?:and|or|&|e|et|o)?\s*{_ABOVE})") or match_pattern("(?:>=|ge)N"):
        return AgeRange(int(parts[0]), math.inf)
    if parts := match_pattern("(?:>|gt|over|above|older than|more than)N"):
        return AgeRange(int(parts[0]) + 1, math.inf)
    if parts := match_pattern(r"([\[(])(-?\d{1,3}(?:\.\d+)?),\s*(\d{1,3}|inf)([\])])"):
        start = math.floor(float(parts[1])) + 1 if parts[0] == "(" else math.ceil(float(parts[1]))
        return AgeRange(start, float(parts[2]) + (parts[3] == "]"))
    return None


def partition_ages(labels: Sequence[Any], source: str) -> list[tuple[int, AgeRange]]:
    """Return the index and age range of each label that is not an aggregate of others, in order of age.

    Those ranges must cover one range of ages with no gap or overlap.
    """
    age_ranges = [parse_label(label, source) for label in labels]
    if _OPEN_RANGE in age_ranges:
        start = max((age_range.end for age_range in age_ranges if math.isfinite(age_range.end)), default=0)
        age_ranges[age_ranges.index(_OPEN_RANGE)] = AgeRange(start, math.inf)
    indices = sorted(range(len(age_ranges)), key=age_ranges.__getitem__)
    oldest = indices[-1]
    if all(map(_is_bare_number, labels)) and len(set(age_ranges)) == len(age_ranges):
        for index, age_range in zip(
            indices, _interpret_bare_numbers(sorted(age_ranges), source), strict=True
        ):
            age_ranges[index] = age_range
    if _is_bare_number(labels[oldest]) and age_ranges[oldest].start in _TOP_CODES:
        age_ranges[oldest] = AgeRange(age_ranges[oldest].start, math.inf)
    for label, age_range in zip(labels, age_ranges, strict=True):
        if not 0 <= age_range.start < age_range.end:
            raise DataError(f"{source} has {label!r}, which holds no ages. Correct that label.")

    aggregates = _find_aggregates(age_ranges)
    indices = [index for index in indices if age_ranges[index] not in aggregates]
    age_ranges = [age_ranges[index] for index in indices]
    if len(age_ranges) > 2 and all(low.end == high.start + 1 for low, high in pairwise(age_ranges[1:])):
        # 0-5, 5-10, ...: each group stops where the next begins.
        is_shared = [low.end == high.start + 1 for low, high in pairwise(age_ranges)] + [True]
        trimmed = [
            AgeRange(age_range.start, age_range.end - shared)
            for age_range, shared in zip(age_ranges, is_shared, strict=True)
        ]
        if all(age_range.start < age_range.end for age_range in trimmed):
            age_ranges = trimmed
    partition = list(zip(indices, age_ranges, strict=True))
    for (low_index, low), (high_index, high) in pairwise(partition):
        if low.end == high.start:
            continue
        names = f"{labels[low_index]!r} and {labels[high_index]!r}"
        if low.end > high.start:
            raise DataError(f"{source} has {names}, which overlap. Keep one set of age groups.")
        gap = AgeRange(low.end, high.start)
        error = AgeGapError(
            f"{source} has nothing for ages {gap}, between {names}. Add those rows, with a count of 0 if there "
            "were no events."
        )
        error.age_range = gap
        raise error
    return partition


def _find_aggregates(age_ranges: list[AgeRange]) -> set[AgeRange]:
    """Return the ranges that are exactly the union of two or more adjacent others."""
    ends_by_start: dict[float, set[float]] = {}
    for age_range in age_ranges:
        ends_by_start.setdefault(age_range.start, set()).add(age_range.end)
    aggregates = set()
    for age_range in age_ranges:
        if len(ends_by_start[age_range.start]) > 1:
            reachable = ends_by_start[age_range.start] - {age_range.end}
            for start in sorted(ends_by_start):
                if start in reachable:
                    reachable |= ends_by_start[start]
            if age_range.end in reachable:
                aggregates.add(age_range)
    return aggregates


def _interpret_bare_numbers(single_years: list[AgeRange], source: str) -> list[AgeRange]:
    """Interpret labels that are bare numbers as single years of age, or as the lower limits of groups."""
    starts = [age_range.start for age_range in single_years]
    description = f"{source} has the numbers {starts[0]:g} to {starts[-1]:g}"
    if all(start % 5 == 0 or start == 1 for start in starts) and starts[-1] >= 5 and len(starts) > 1:
        if starts[-1] < _TOP_CODES[0]:
            raise DataError(
                f"{description}, which do not say where the last group ends. Use labels such as '40-44' and '80+'."
            )
        widths = [high - low for low, high in pairwise(starts) if low >= 5]
        if len(set(widths)) > 1:
            raise DataError(
                f"{description} in uneven steps, so a group may be missing. Use labels such as '40-44' and '85+'."
            )
        return [AgeRange(*limits) for limits in pairwise([*starts, math.inf])]
    if starts[-1] <= (_MAX_CODE if starts[0] <= 1 else _MAX_OFFSET_CODE):
        raise DataError(
            f"{description}, which may be ages or the codes of age groups. Use labels such as '5 years' or '20-24'."
        )
    return list(single_years)
