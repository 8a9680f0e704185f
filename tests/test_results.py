import numpy as np
import pandas as pd
from scipy import stats

from epiknot.summary import Summary
from epiknot.wald import compute_wald_interval


def test_wald_limits_use_each_rows_degrees_of_freedom():
    lower, upper, p_value = compute_wald_interval([1.0, 1.0], [0.5, 0.5], 0.9, [4, np.inf])
    np.testing.assert_allclose(upper - 1, 0.5 * np.array([stats.t.ppf(0.95, 4), stats.norm.ppf(0.95)]))
    np.testing.assert_allclose(lower, 2 - upper)
    np.testing.assert_allclose(p_value, [2 * stats.t.sf(2, 4), 2 * stats.norm.sf(2)])


def test_labels_stay_text_in_html_and_latex():
    label = r"<b>50% & $x_1$</b>"
    summary = Summary(
        label, {label: label}, {label: pd.DataFrame({label: [label], "value": [1998.5]})}, [label]
    )
    assert "<b>" not in summary.to_html()
    assert r"50\% \& \$x\_1\$" in summary.to_latex()
    assert "1998.5" in repr(summary)
