"""The stacked layouts for R's mice and Stata."""

import io

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

DATA = pd.DataFrame({"x": [1.5, 2.5, 3.5], "smoker": ["no", None, "yes"]}, index=["a", "a", "b"])


def impute_smoker(data=DATA):
    return ek.Imputed(data, "smoker", [1], [[0], [1]], levels=["no", "yes"])


def test_mice_layout_starts_with_the_incomplete_data():
    table = impute_smoker().to_long(format="mice")
    assert list(table) == [".imp", ".id", "x", "smoker"]
    assert table[".imp"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert table[".id"].tolist() == [1, 2, 3] * 3
    assert table.smoker.fillna("missing").tolist()[1::3] == ["missing", "no", "yes"]


@pytest.mark.parametrize(("values", "codes"), [(["no", "yes"], [0, 1]), ([False, True], [0, 1])])
def test_stata_file_holds_imputed_columns_as_numbers(values, codes):
    data = DATA.assign(smoker=[values[0], None, values[1]])
    table = ek.Imputed(data, "smoker", [1], [[0], [1]], levels=values).to_long(format="stata")
    buffer = io.BytesIO()
    table.to_stata(buffer, write_index=False)
    stored = pd.read_stata(io.BytesIO(buffer.getvalue()), convert_categoricals=False)
    assert list(stored) == ["mi_m", "mi_id", "x", "smoker"]
    np.testing.assert_array_equal(stored.smoker[stored.mi_id == 2], [np.nan, *codes])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "spss"}, "spss"),
        ({"format": "mice", "original": False}, "number 0"),
        ({"format": "stata"}, "mi_id"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ek.OptionError, match=message):
        impute_smoker(DATA.assign(mi_id=1)).to_long(**options)
