"""Units, and arguments that are not frames, for standardisation, the readers and reports."""

import numpy as np
import pytest

import epiknot as ek
from tests.robustness.arguments import assert_takes_odd_values
from tests.robustness.calls_files import deaths

COLUMNS = {"count": "deaths", "population": "pop", "age": "age", "by": ["sex", "year"], "standard": "who"}
RATES = ["crude_rate", "rate", "se", "lower", "upper"]


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_rates_follow_their_units(factor):
    data = deaths().assign(pop=lambda frame: frame["pop"] * 1e6)
    rates = ek.age_standardise(data, **COLUMNS)[RATES]
    weights = ek.standard_population("who") * factor
    np.testing.assert_allclose(
        ek.age_standardise(data, **COLUMNS | {"standard": weights})[RATES], rates, rtol=1e-12
    )
    np.testing.assert_allclose(
        ek.age_standardise(data, **COLUMNS, per=1e5 * factor)[RATES], rates * factor, rtol=1e-12
    )
    scaled = data.assign(pop=data["pop"] * factor)
    np.testing.assert_allclose(ek.age_standardise(scaled, **COLUMNS)[RATES], rates / factor, rtol=1e-12)


def test_odd_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = deaths()
    data.to_csv("deaths.csv", index=False)
    for reader in (ek.read_table, ek.read_wonder, ek.read_seerstat, ek.read_gbd):
        assert_takes_odd_values(reader, path="deaths.csv")
    assert_takes_odd_values(ek.age_standardise, data=data, **COLUMNS)
    assert_takes_odd_values(ek.standard_population)
    fit = ek.joinpoint("pop ~ x", data.assign(x=data.index))
    assert_takes_odd_values(ek.write_report, fit=fit, folder="out", ci="parametric", figures=0)


@pytest.mark.parametrize("path", ["\0", "x" * 5000, "~nobody at all/rates.csv"])
def test_impossible_paths(path):
    with pytest.raises(ek.DataError, match="Cannot read"):
        ek.read_table(path)
