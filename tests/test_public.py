"""Every public call is in the API reference and the benchmarks, and the areas' results behave in the same way."""

import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import epiknot as ek
from benchmarks.additive_data import simulate
from benchmarks.joint_data import EVENT, MARKER, NAMES, trial

ROOT = Path(__file__).parent.parent
SETTINGS = {"chunks", "get_threads", "set_threads", "threads"}
FUNCTIONS = [name for name in ek.__all__ if inspect.isfunction(getattr(ek, name)) and name not in SETTINGS]


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["format_page"](), (
        "Run python docs/write_api.py"
    )


def test_every_public_function_has_a_benchmark():
    jobs = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "benchmarks/jobs").glob("*.py"))
    assert [name for name in FUNCTIONS if not re.search(rf"\bek\.{name}\b|\"{name}\"", jobs)] == []


def test_every_public_signature_can_be_inspected():
    for name in ek.__all__:
        value = getattr(ek, name)
        members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else [(name, value)]
        for member_name, function in members:
            if callable(function) and not member_name.startswith("_"):
                assert isinstance(inspect.signature(function), inspect.Signature)


@pytest.fixture(scope="module", params=["trend", "gamlss", "selection", "joint"])
def fit(request):
    match request.param:
        case "trend":
            return ek.joinpoint(
                "rate ~ year", ek.datasets.us_mortality().query("sex == 'male' and age == '15-24'")
            )
        case "gamlss":
            return ek.gamlss("y ~ x", simulate(400, 1))
        case "selection":
            return ek.copula_selection("y ~ x", simulate(400, 1), selection="~ x + z")
    return ek.joint_model(MARKER, EVENT, *trial(150, 1), method="ml", **NAMES)


def test_a_fit_is_immutable(fit):
    for name in ("loglik", "state", "new_attribute"):
        with pytest.raises(AttributeError):
            setattr(fit, name, 0.0)


def test_a_fit_reports_consistent_criteria(fit):
    assert fit.converged is True
    assert fit.aic == pytest.approx(2 * fit.edf - 2 * fit.loglik)
    assert fit.df_residual > 0
    assert len(fit.residuals()) >= fit.nobs - sum(fit.omitted.values()) > 0


def test_the_covariance_matrix_matches_the_standard_errors(fit):
    errors = np.sqrt(np.diag(fit.vcov()))
    assert np.isclose(fit.tidy().se.iloc[1], errors, rtol=1e-6).any()


def test_a_higher_level_widens_the_intervals(fit):
    narrow, wide = fit.tidy(0.8), fit.tidy(0.99)
    assert (wide.lower <= narrow.lower).all()
    assert (wide.upper > narrow.upper).any()


def test_a_fit_draws_on_the_callers_axes(fit):
    figure = Figure()
    ax = figure.subplots()
    arguments = ["x"] if isinstance(fit, ek.GamlssFit | ek.SelectionFit) else []
    options = {"part": "mu"} if arguments else {}
    assert fit.plot(*arguments, ax=ax, **options) is figure
    assert ax.has_data()
