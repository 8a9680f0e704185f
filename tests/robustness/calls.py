"""How an area lists its public calls and limits: as `CALLS` and `LIMITS` in a `calls_<area>.py` beside this file."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

import epiknot as ek
from epiknot.formulas.parsing import quote


class Names:
    """The labels of a call's columns: `n("rate")` as an argument, and `n.formula("{rate} ~ {year}")`."""

    def __init__(self, labels):
        self.labels = labels

    def __call__(self, name):
        return self.labels[name]

    def formula(self, template):
        return template.format_map({name: quote(label) for name, label in self.labels.items()})


@dataclass(frozen=True)
class Call:
    name: str
    frames: Callable
    """Gives small, clean frames by name, with only the columns that the call reads."""
    run: Callable
    """`run(n, **frames)` gives one table, in an order that depends on neither the rows' order nor the labels."""
    retained_when_missing: tuple = ()
    """Columns where a missing value does not simply leave its row out."""
    may_be_infinite: tuple = ()
    may_be_empty: tuple = ()
    """Frames that need no rows."""
    rtol: float = 1e-6
    """What another order of the rows may change: rounding, or an iteration's stopping point."""
    examples: int = 12

    def clean(self):
        """The frames, in values that float32 holds exactly."""
        return {
            key: frame.astype(dict.fromkeys(floats := frame.select_dtypes("floating").columns, "float32"))
            .astype(dict.fromkeys(floats, "float64"))
            .reset_index(drop=True)
            for key, frame in self.frames().items()
        }

    def result(self, frames, labels=None):
        """The call's table. It checks that the frames are as they were, whether or not the call succeeds."""
        labels = labels or {name: name for frame in self.frames().values() for name in frame}
        before = {key: frame.copy() for key, frame in frames.items() if isinstance(frame, pd.DataFrame)}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ek.EpiknotWarning)
                return self.run(Names(labels), **frames)
        finally:
            for key, frame in before.items():
                pd.testing.assert_frame_equal(frames[key], frame, check_exact=True)


@dataclass(frozen=True)
class Limit:
    name: str
    exceed: Callable
    """Makes a call just past a stated limit, from as little memory as it can (`np.broadcast_to`, a sparse file)."""
    error: type = ek.SizeError


def collect_registry(kind):
    """Every area's `CALLS` or `LIMITS`, by `area-name`."""
    modules = sorted(path.stem for path in Path(__file__).parent.glob("calls_*.py"))
    return {
        f"{module.removeprefix('calls_')}-{item.name}": item
        for module in modules
        for item in getattr(import_module(f"tests.robustness.{module}"), kind)
    }


def extract_numbers(table):
    """A table's floating-point columns, by position."""
    return table.select_dtypes("floating").to_numpy(dtype=float, na_value=np.nan)


def assert_same(table, expected, rtol):
    expected_numbers = extract_numbers(expected)
    assert expected_numbers.size
    scale = np.where(np.isfinite(expected_numbers), np.abs(expected_numbers), 0).max(axis=0)
    scale[scale == 0] = 1
    np.testing.assert_allclose(
        extract_numbers(table) / scale, expected_numbers / scale, rtol=rtol, atol=rtol / 100
    )


def assert_sound(table):
    """What holds for any right answer."""
    assert len(table)
    if "estimate" in table:
        assert np.isfinite(table.estimate).all()
    if "se" in table:
        assert not (table.se < 0).any()
    if "lower" in table:
        assert not (table.lower > table.upper).any()
    if "p_value" in table:
        assert not ((table.p_value < 0) | (table.p_value > 1)).any()
