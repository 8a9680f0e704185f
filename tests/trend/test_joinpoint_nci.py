"""Against the output of NCI's Joinpoint program, to its printed digits."""

import json

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

WITH_SES = ["us_state_overdose", "us_opioid_type", "us_opioid_ratio"]


@pytest.fixture
def cases(reference_data):
    def read(directory):
        expected = json.loads((reference_data / "trend" / directory / "expected.json").read_text())
        data = pd.read_csv(reference_data / "trend" / directory / "data.csv")
        settings, decimals = expected["settings"], expected["printed_decimals"]
        common = {"se": "se" if data.se.notna().all() else None, "log": settings["model"] == "log-linear"}
        for name, record in expected["series"].items():
            options = common | {
                "preset": "nci",
                "jump": settings.get("jump_at"),
                "rho": record.get("autocorrelation"),
            }
            yield data[data.series == name], options, record, settings, decimals

    return read


def assert_printed(actual, expected, decimals):
    """Half a unit of the last digit, and a little for a figure that was rounded twice."""
    np.testing.assert_allclose(actual, np.array(expected, dtype=float), rtol=0, atol=0.6 * 10.0**-decimals)


def assert_changes(actual, records, name, decimals):
    for column, key in [(name, name), ("lower", "lo"), ("upper", "hi")]:
        assert_printed(actual[column], [record[key] for record in records], decimals)


@pytest.mark.parametrize("directory", [*WITH_SES, "prescribing_ar1"])
def test_estimates_and_parametric_intervals(cases, directory):
    for data, options, record, _, decimals in cases(directory):
        fit = ek.joinpoint("y ~ x", data, n_knots=record["k"], **options)
        segments, expected_table = fit.segments(ci="parametric"), pd.DataFrame(record["segments"])
        assert fit.knots.tolist() == record["joinpoints"]
        # NCI prints rho to six decimals, which leaves four in the SSE.
        assert_printed(fit.deviance, record["sse"], 4 if options["rho"] else decimals["sse"])
        assert_printed(segments.slope, expected_table.slope, decimals["slope"])
        assert_printed(segments.slope_se, expected_table.slope_se, decimals["slope"])
        if expected_table.slope_se.notna().all():
            assert_changes(segments, record["segments"], "apc", decimals["apc"])
            assert_changes(fit.aapc(ci="parametric"), record["aapc"], "aapc", decimals["apc"])
            assert_printed(segments.p_value, expected_table.slope_p, 5 if options["rho"] else 6)
            changes = fit.tidy(ci="parametric").query("term.str.startswith('change')")
            assert_printed(changes.se, expected_table.slope_change_se[1:], decimals["slope"])
        assert (
            fit.knot_intervals(ci="parametric")[["lower", "upper"]].to_numpy().tolist()
            == record["joinpoint_ci"]
        )


@pytest.mark.parametrize("directory", [*WITH_SES, "us_opioid_jump", "prescribing_ar1"])
def test_every_model_compared_is_the_exhaustive_optimum(cases, directory):
    for data, options, record, settings, _ in cases(directory):
        fit = ek.joinpoint("y ~ x", data, max_knots=settings["max_joinpoints"], **options)
        np.testing.assert_allclose(fit.selection.deviance, record["recomputed"]["sse_by_k"], rtol=1e-8)


@pytest.mark.parametrize("directory", WITH_SES)
def test_permutation_p_values_within_monte_carlo_error(cases, directory):
    for data, options, record, settings, _ in cases(directory):
        count, max_knots = settings["permutations"], settings["max_joinpoints"]
        fit = ek.joinpoint(
            "y ~ x", data, max_knots=max_knots, selection="permutation", permutations=count, **options
        )
        for actual, expected_table in zip(fit.tests.itertuples(), record["permutation_tests"], strict=True):
            assert (actual.null_knots, actual.alternative_knots) == (
                expected_table["k0"],
                expected_table["k1"],
            )
            assert_printed(actual.level, expected_table["level"], 7)
            both = (actual.p_value + expected_table["p"]) / 2
            assert (
                abs(actual.p_value - expected_table["p"]) < 4 * np.sqrt(2 * both * (1 - both) / count) + 1e-7
            )
            if (actual.p_value < actual.level) != (expected_table["p"] < expected_table["level"]):
                break
        else:
            assert fit.n_knots == record["k"]


def test_information_criteria(cases):
    for data, options, record, _, decimals in cases("england_cancer_wbic"):
        expected_table = pd.DataFrame(record["criteria_by_k"]).rename(columns={"sse": "deviance"})
        fit = ek.joinpoint("y ~ x", data, **options)
        assert fit.knots.tolist() == record["joinpoints"]
        for name in expected_table:
            # NCI's weights stray from exact arithmetic by up to 5e-6; the reference implementation checks ours further.
            decimal_count, printed = (
                5 if name in ("weight", "wbic") else decimals["criteria"],
                expected_table[name].notna(),
            )
            assert_printed(fit.selection[name][printed], expected_table[name][printed], decimal_count)
        assert_changes(fit.segments(ci="parametric"), record["segments"], "apc", decimals["apc"])
        assert_changes(fit.aapc(ci="parametric"), record["aapc"], "aapc", decimals["apc"])
        for name in ("bic", "bic3"):
            assert (
                ek.joinpoint("y ~ x", data, preset="nci", selection=name).n_knots
                == expected_table[name].argmin()
            )


def test_jump_model(cases):
    for data, options, record, _, decimals in cases("us_opioid_jump"):
        fit = ek.joinpoint("y ~ x", data, n_knots=record["k"], **options)
        assert fit.knots.tolist() == record["joinpoints"]
        assert_printed(fit.deviance, record["sse"], decimals["sse"])
        assert_printed(fit.segments(ci="parametric").slope, [row["slope"] for row in record["segments"]], 6)
        slope_errors = [row["slope_se"] for row in record["segments"]]
        assert_printed(fit.segments(ci="parametric").slope_se, slope_errors, 5)
        assert_printed(
            fit.comparability_ratio(ci="parametric").ratio, record["jump"]["comparability_ratio"], 5
        )
        assert (
            fit.knot_intervals(ci="parametric")[["lower", "upper"]].to_numpy().tolist()
            == record["joinpoint_ci"]
        )


def test_linear_model(cases):
    for data, options, record, _, decimals in cases("us_causes_linear"):
        for count, fitted in enumerate(record["fitted_by_k"]):
            expected_table = np.array(fitted, dtype=float)
            actual = ek.joinpoint("y ~ x", data, n_knots=count, **options).predict().estimate.to_numpy()
            assert_printed(
                actual[~np.isnan(expected_table)],
                expected_table[~np.isnan(expected_table)],
                decimals["fitted"],
            )


def test_series_with_gaps(cases):
    for data, options, record, _, _ in cases("colombia_eq"):
        fit = ek.joinpoint("y ~ x", data, n_knots=record["k"], **options)
        assert fit.knots.tolist() == record["joinpoints"]
        np.testing.assert_allclose(
            fit.segments(ci="parametric").apc, record["recomputed"]["apc_from_rounded_y"], atol=6e-5
        )
