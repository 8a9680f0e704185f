"""The kinds of the columns that a fit used, and the cast of new rows to those kinds."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.dates import strip_utc_offsets
from epiknot.dtypes import convert_pandas_column
from epiknot.errors import DataError

_MAX_LISTED_LEVELS = 8


@dataclass(frozen=True)
class Column:
    """One column's kind. Categories and text have ``levels``, in model order; dates may have a ``time_zone``."""

    name: Hashable
    kind: Literal["number", "category", "text", "date", "other"]
    levels: tuple[Any, ...] = ()
    is_ordered: bool = False
    time_zone: Any = None

    @classmethod
    def from_series(cls, name: Hashable, values: pd.Series) -> Self:
        """Record the kind of ``values``."""
        values = convert_pandas_column(values)
        if isinstance(dtype := values.dtype, pd.CategoricalDtype):
            return cls(name, "category", tuple(dtype.categories.tolist()), bool(dtype.ordered))
        if isinstance(dtype, pd.StringDtype):
            return cls(name, "text", tuple(sorted(values.dropna().unique().tolist())))
        if dtype.kind == "M":
            return cls(name, "date", time_zone=values.dt.tz)
        return cls(name, "number" if dtype.kind in "fiub" else "other")

    def cast(self, values: pd.Series) -> pd.Series:
        """Return ``values``, which has a canonical dtype, as this kind. Missing values stay missing."""
        match self.kind:
            case "number":
                return self._cast_numbers(_decode_categories(values))
            case "date":
                return self._cast_dates(_decode_categories(values))
            case "category" | "text":
                return self._cast_labels(values)
        return values

    def _cast_numbers(self, values: pd.Series) -> pd.Series:
        if values.dtype.kind in "fiu":
            return values
        frames.as_numbers(values, self.name, infinite=True)  # Raises unless every value is a number.
        return values.astype(np.int64) if values.dtype.kind == "b" else pd.to_numeric(values.astype(object))

    def _cast_dates(self, values: pd.Series) -> pd.Series:
        if values.dtype.kind != "M":
            values = self._parse_dates(values)
        if values.dt.tz is not None and self.time_zone is not None:
            return values.dt.tz_convert(self.time_zone)
        return values.dt.tz_localize(
            self.time_zone, ambiguous=np.ones(len(values), dtype=bool), nonexistent="shift_forward"
        )

    def _parse_dates(self, values: pd.Series) -> pd.Series:
        """Parse ISO 8601 text: as instants if it all has UTC offsets and the fit a zone, else as local times."""
        text = values.astype("str")
        local_text = strip_utc_offsets(text)
        is_utc = self.time_zone is not None and bool((local_text != text)[text.notna()].all())
        dates = pd.to_datetime(text if is_utc else local_text, format="ISO8601", errors="coerce", utc=is_utc)
        is_invalid = values.notna() & (dates.isna() | (values.dtype.kind in "fiub"))
        problem = "is not a date, as the column was in the fit. Pass dates, or text such as '2020-01-31'"
        frames.raise_if_any(is_invalid.to_numpy(), values, self.name, problem)
        return dates

    def _cast_labels(self, values: pd.Series) -> pd.Series:
        if self.kind == "text" and isinstance(values.dtype, pd.StringDtype):
            return values
        codes, uniques = pd.factorize(values)
        labels = match_levels(uniques.tolist(), self.levels, self.name)
        if self.kind == "text":
            texts = pd.array([str(normalize_label(label)) for label in labels], dtype="str")
            return pd.Series(texts.take(codes, allow_fill=True), values.index, name=values.name)
        indices = {level: index for index, level in enumerate(dict.fromkeys([*self.levels, *labels]))}
        codes = np.array([*(indices[label] for label in labels), -1])[codes]
        is_ordered = self.is_ordered and len(indices) == len(self.levels)  # An unseen level has no rank.
        categories = pd.Index(list(indices), tupleize_cols=False)
        cast = pd.Categorical.from_codes(codes, categories, ordered=is_ordered)
        return pd.Series(cast, values.index, name=values.name)


@dataclass(frozen=True)
class Schema:
    """The columns that a fit used."""

    columns: tuple[Column, ...]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, names: Iterable[Any]) -> Self:
        """Record the kinds of the columns ``names``, each of which ``frame`` must have."""
        labels = dict.fromkeys(frames.get_label(frame, name) for name in names)
        return cls(tuple(Column.from_series(label, frames.get_column(frame, label)) for label in labels))

    @property
    def names(self) -> list[Hashable]:
        """The columns' labels."""
        return [column.name for column in self.columns]

    def get_column(self, name: Any) -> Column:
        """Return the column called ``name``."""
        return next(column for column in self.columns if str(column.name) == str(name))

    def cast(self, data: Any, names: Iterable[Any] | None = None, argument: str = "data") -> pd.DataFrame:
        """Return the columns ``names`` of ``data`` (by default, the schema's) with the kinds of the fit.

        As in :func:`frames.as_frame`, a name that ``data`` lacks is an error only when it is read. A name that
        the schema lacks keeps its canonical dtype. A level that the fit never saw is kept, after the known
        levels, since a random effect accepts it.
        """
        frame = frames.as_frame(data, argument, self.names if names is None else names)
        columns = {str(column.name): column for column in self.columns}
        for label in frame.columns:
            if (column := columns.get(str(label))) is not None:
                values = frames.get_column(frame, label)
                if (cast := column.cast(values)) is not values:
                    frame[label] = cast
        return frame


def normalize_label(label: Any) -> Any:
    """Return a whole float as an integer, so that a code has one spelling in every numeric dtype."""
    label = frames.to_python_scalar(label)
    return int(label) if isinstance(label, float) and label.is_integer() and abs(label) < 2**63 else label


def normalize_labels(values: pd.Series) -> pd.Series:
    """Return ``values`` as a categorical of the levels that occur, as integers if all are whole floats."""
    labels = values.astype("category").array
    if isinstance(values.dtype, pd.CategoricalDtype):
        is_used = np.bincount(labels.codes.astype(np.intp) + 1, minlength=len(labels.categories) + 1)[1:] > 0
        labels = labels if is_used.all() else labels.set_categories(labels.categories[is_used])
    if (levels := labels.categories).dtype.kind == "f":
        labels = labels.rename_categories(pd.Index([normalize_label(level) for level in levels.tolist()]))
    return pd.Series(labels, values.index, name=values.name, copy=False)


def match_levels(labels: Iterable[Any], levels: Iterable[Any], name: Any) -> list[Any]:
    """Replace each label by the level that it denotes, if any: 1, 1.0, True and "1" denote the same level.

    Text never matches other text, since "01" and "1" may be different codes.
    """
    exact = {level: level for level in levels}
    labels = list(labels)
    if all(label in exact for label in labels):
        return [exact[label] for label in labels]
    levels_by_key: dict[Any, list[Any]] = {}
    for level in exact:
        levels_by_key.setdefault(_get_match_key(level), []).append(level)
    matched = []
    for label in labels:
        candidates = [exact[label]] if label in exact else levels_by_key.get(_get_match_key(label), [])
        candidates = [level for level in candidates if level == label or {type(level), type(label)} != {str}]
        if len(candidates) > 1:
            raise DataError(
                f"Column {name!r} has {label!r}, which matches the levels {candidates[0]!r} and "
                f"{candidates[1]!r} of the fit. Pass the level as it was in the fit."
            )
        matched.append(candidates[0] if candidates else label)
    return matched


def raise_if_unknown_levels(
    is_unknown: frames.BoolArray, values: pd.Series, name: Any, levels: Iterable[Any]
) -> None:
    """Raise a ``DataError`` that lists ``levels`` if any row ``is_unknown``."""
    if is_unknown.any():
        level_texts = [repr(frames.to_python_scalar(level)) for level in levels]
        listed = ", ".join(level_texts[:_MAX_LISTED_LEVELS]) + (
            ", ..." if len(level_texts) > _MAX_LISTED_LEVELS else ""
        )
        frames.raise_if_any(is_unknown, values, name, f"the fit never saw. Use one of its levels ({listed})")


def _get_match_key(label: Any) -> Any:
    """Return the exact number that ``label`` spells, or else its text."""
    text = str(label)
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text.lower(), text))
    except InvalidOperation:
        return text
    return number if number.is_finite() else text


def _decode_categories(values: pd.Series) -> pd.Series:
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    return convert_pandas_column(values.astype(object)) if is_categorical else values
