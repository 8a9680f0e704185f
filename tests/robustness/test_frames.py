"""Every listed call, on edge-case frames: a right result, or one of our own errors.

`EPIKNOT_EXAMPLES=20 pytest tests/robustness` tries twenty times as many examples.
"""

import os
from functools import cache

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import epiknot as ek
from tests.robustness.calls import assert_same, assert_sound, collect_registry, extract_numbers
from tests.robustness.edge_case_frames import CONTAINERS, DAMAGE, ODD_NAMES, get_storage_variants, set_cells

CALLS = collect_registry("CALLS")
REQUIRED_COLUMNS = {
    "imputation-pool_chi2": {"chi2"},
    "additive-gamlss censored": {"limit"},
    "additive-gamlss truncated": {"entry"},
    "additive-gamlss impute": {"limit"},
    "additive-impute": {"limit", "age"},
    "additive-selection impute": {"age", "distance"},
    "additive-sensitivity": {"age", "distance"},
    "files-own standard": {"group", "weight"},
    "imputation-pool rubin": {"term", "beta", "error"},
    "imputation-pool mix": {"term", "beta", "error"},
    "imputation-truncated weibull": {"mu", "sigma", "lower"},
    "imputation-truncated gamma": {"mu", "sigma", "lower"},
    "joint-ml": {"id"},
    "joint-bayes": {"id"},
    "joint-causes and strata": {"id"},
    "joint-residuals": {"id"},
    "joint-predict": {"id", "x"},
    "joint-accuracy": {"id", "x", "entry", "exit", "event"},
    "joint-pattern_mixture": {"id", "stays"},
    "joint-planned_visits": {"id", "entry", "exit"},
    "trend-predict": {"year", "sex", "income"},
}
"""The only columns in which a missing value may be an error: identifiers, bounds and inputs of a prediction."""
pytestmark = pytest.mark.parametrize("name", CALLS)


@cache
def get_baseline(name):
    frames = CALLS[name].clean()
    return frames, CALLS[name].result(frames)


def for_examples(name, fraction=1.0):
    """Runs the decorated check at once on drawn examples. Shrinking would take hundreds of fits."""
    count = max(2, round(fraction * CALLS[name].examples * int(os.environ.get("EPIKNOT_EXAMPLES", 1))))
    return lambda check: settings(max_examples=count, phases=[Phase.generate])(given(st.data())(check))()


def draw_choice(draws, choices, label):
    return draws.draw(st.sampled_from(list(choices)), label=label)


def draw_cell(draws, frames):
    key = draw_choice(draws, frames, "frame")
    return key, draw_choice(draws, frames[key], "column"), draw_choice(draws, range(len(frames[key])), "row")


def run_call(name, frames):
    """The call's table, or None if it refuses."""
    try:
        return CALLS[name].result(frames)
    except ek.EpiknotError:
        return None


def test_storage_and_names_change_nothing(name):
    frames, expected = get_baseline(name)
    columns = list(dict.fromkeys(column for frame in frames.values() for column in frame))

    @for_examples(name)
    def check(draws):
        odd = draws.draw(st.permutations(ODD_NAMES), label="names")
        labels = dict(zip(columns, odd if draws.draw(st.booleans()) else columns, strict=False))
        stored = {}
        for key, frame in frames.items():
            frame = frame.copy()
            for column, values in frames[key].items():
                frame[column] = get_storage_variants(values)[
                    draw_choice(draws, get_storage_variants(values), column)
                ](values)
            stored[key] = CONTAINERS[draw_choice(draws, CONTAINERS, key)](frame.rename(columns=labels))
        assert_same(CALLS[name].result(stored, labels), expected, CALLS[name].rtol)


def test_row_order_changes_nothing(name):
    frames, expected = get_baseline(name)

    @for_examples(name, 0.25)
    def check(draws):
        seed = draws.draw(st.integers(0, 2**16))
        shuffled = {key: frame.sample(frac=1, random_state=seed) for key, frame in frames.items()}
        assert_same(CALLS[name].result(shuffled), expected, CALLS[name].rtol)


def test_threads_change_no_bit(name):
    frames, expected = get_baseline(name)
    for count in (1, 3):
        with ek.threads(count):
            np.testing.assert_array_equal(
                extract_numbers(CALLS[name].result(frames)), extract_numbers(expected)
            )


def test_an_empty_frame_is_refused(name):
    frames, _ = get_baseline(name)
    for key, frame in frames.items():
        if key in CALLS[name].may_be_empty:
            assert_sound(CALLS[name].result(frames | {key: frame.iloc[:0]}))
            continue
        with pytest.raises(ek.DataError):
            CALLS[name].result(frames | {key: frame.iloc[:0]})


def test_a_missing_value_leaves_its_row_out(name):
    frames, _ = get_baseline(name)

    @for_examples(name, 0.5)
    def check(draws):
        key, column, row = draw_cell(draws, frames)
        incomplete = frames | {key: set_cells(frames[key], column, row, np.nan)}
        if column not in REQUIRED_COLUMNS.get(name, ()):
            table = CALLS[name].result(incomplete)
        elif (table := run_call(name, incomplete)) is None:
            return
        assert_sound(table)
        if column not in CALLS[name].retained_when_missing:
            without = CALLS[name].result(frames | {key: frames[key].drop(index=row)})
            assert_same(table, without, CALLS[name].rtol)


def test_an_infinite_value_is_refused_by_name(name):
    frames, _ = get_baseline(name)
    for key, frame in frames.items():
        for column in frame.select_dtypes("floating").columns.difference(CALLS[name].may_be_infinite):
            for value in (np.inf, -np.inf):
                with pytest.raises(ek.DataError, match=column):
                    CALLS[name].result(frames | {key: set_cells(frame, column, slice(None, None, 2), value)})


def test_damage_ends_in_a_sound_result_or_our_error(name):
    frames, _ = get_baseline(name)

    @for_examples(name, 3)
    def check(draws):
        key, column, row = draw_cell(draws, frames)
        with np.errstate(all="ignore"):
            damaged = DAMAGE[draw_choice(draws, DAMAGE, "damage")](frames[key], column, row)
        if (table := run_call(name, frames | {key: damaged})) is not None:
            assert_sound(table)
