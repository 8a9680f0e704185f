"""The methods of a GAMLSS fit, and its handling of edge cases."""

import pickle
import types

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import epiknot as ek
from epiknot.additive import term_tests
from epiknot.distributions.families import FAMILIES

COHORT = ek.datasets.screening_cohort(3000, rng=7)
EDGES = COHORT.neighbours
FULL = "menopause ~ anov + region + s(birth) + mrf(muni)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    return COHORT.data.assign(region=rng.choice(["north", "south", "west"], 3000), x=rng.normal(size=3000))


def fit_full_model(data, formula=FULL, neighbours=EDGES, **options):
    return ek.gamlss(formula, data, family="gumbel_min", lower="sage", neighbours=neighbours, **options)


@pytest.fixture(scope="module")
def fit(data):
    return fit_full_model(data, sigma="~ x")


def test_tables(fit):
    assert list(fit.tidy()) == ["part", "term", "estimate", "se", "lower", "upper", "p_value"]
    assert list(fit.tidy().term) == [
        "Intercept",
        "anov",
        "region[T.south]",
        "region[T.west]",
        "Intercept",
        "x",
    ]
    terms = fit.terms()
    assert list(terms.term) == ["anov", "region", "s(birth)", "mrf(muni)", "x"]
    assert terms.edf.sum() + 2 == pytest.approx(fit.edf)
    assert terms.p_value[0] == pytest.approx(fit.tidy().p_value[1])
    assert_allclose(np.sqrt(np.diag(fit.vcov())), fit.tidy().se)
    assert "722 censored" in repr(fit)
    assert "mrf(muni)" in fit._repr_html_()
    assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())


def test_effects_and_coefficients_add_up_to_the_predictor(fit, data):
    rows, coefficients = data.head(30), fit.tidy().query("part == 'mu'").set_index("term").estimate
    total = coefficients["Intercept"] + coefficients["anov"] * rows.anov.to_numpy()
    for term, column in (("region", "region"), ("s(birth)", "birth"), ("muni", "muni")):
        total += fit.effect(term, at=rows[column]).estimate.to_numpy()
    assert_allclose(total, fit.parameters(rows).mu)


def test_predictions_follow_the_family(fit, data):
    rows = data.iloc[[5, 3, 3]].assign(birth=[1900, 1950, np.nan])
    distribution = stats.gumbel_l(*fit.parameters(rows).to_numpy().T)
    assert_allclose(fit.predict(rows).estimate, distribution.mean())
    both = fit.predict(rows, q=[0.1, 0.9])
    assert_allclose(both.estimate, np.concatenate([distribution.ppf(0.1), distribution.ppf(0.9)]))
    assert list(both.index) == [5, 3, 3] * 2
    assert list(both.estimate.isna()) == [False, False, True] * 2
    sigma, log_sigma = fit.predict(rows, "sigma"), fit.predict(rows, "sigma", link=True)
    assert_allclose(np.log(sigma[["estimate", "lower", "upper"]]), log_sigma[["estimate", "lower", "upper"]])


def test_a_spline_extrapolates_linearly(data):
    curve = ek.gamlss("menopause ~ s(birth)", data).effect(
        "birth", at=[1965, 1965.04, 1970, 1975, 1980, 1900, 1910, 1920 - 0.045]
    )
    slopes = np.diff(curve.estimate) / np.diff(curve.birth)
    assert_allclose(slopes[:4], slopes[3], rtol=0.01)
    assert slopes[2] == pytest.approx(slopes[3])
    assert slopes[5] == pytest.approx(slopes[6])


def test_residuals_are_normal_under_censoring_truncation_and_counts(fit, data):
    truncated = ek.gamlss("menopause ~ birth", data, family="gumbel_min", truncate_upper="sage")
    counts = data.assign(y=np.random.default_rng(1).poisson(np.exp(data.x / 2))).query("y > 0")
    for model in (fit, truncated, ek.gamlss("y ~ x", counts, family="poisson", truncate_lower=1)):
        assert stats.kstest(model.residuals().dropna(), "norm").pvalue > 0.01
    assert truncated.residuals().isna().equals(data.menopause.isna())


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype(
            {"region": pd.CategoricalDtype(["east", "north", "south", "west"]), "muni": "category"}
        ),
        lambda d: d.astype({"muni": str, "anov": bool, "birth": "float32"}),
        lambda d: d.sample(frac=1, random_state=0).set_axis(np.zeros(len(d))),
        lambda d: pl.from_pandas(d),
        lambda d: {name: values.to_numpy() for name, values in d.items()},
    ],
)
def test_types_and_row_order_change_nothing(fit, data, convert):
    assert_frame_equal(fit_full_model(convert(data), sigma="~ x").tidy(), fit.tidy(), rtol=1e-6)


def test_non_identifier_column_names(data):
    numbered = data[["menopause", "birth", "muni", "sage"]].set_axis([0, 1, "my area", 3], axis=1)
    fit = ek.gamlss("`0` ~ s(`1`) + mrf(`my area`)", numbered, family="GU", lower="3", neighbours=EDGES)
    assert fit.loglik == pytest.approx(fit_full_model(data, "menopause ~ s(birth) + mrf(muni)").loglik)
    assert fit.impute(1, rng=1)[0][0].notna().all()
    assert fit.effect("my area").columns[0] == "my area"


def test_threads_change_nothing():
    data = ek.datasets.screening_cohort(60_000).data
    tables = []
    for count in (1, 3):
        with ek.threads(count):
            tables.append(fit_full_model(data, "menopause ~ anov + s(birth) + mrf(muni)").tidy())
    assert_frame_equal(*tables, check_exact=True)


@settings(max_examples=15)
@given(st.integers(-8, 8), st.floats(-1e4, 1e4), st.integers(-8, 8), st.floats(-1e4, 1e4))
def test_units_change_only_the_scale(fit, data, y_power, y_shift, x_power, x_shift):
    ages = {name: (data[name] + y_shift) * 10.0**y_power for name in ("menopause", "sage")}
    rescaled = data.assign(
        **ages, **{name: (data[name] + x_shift) * 10.0**x_power for name in ("birth", "x")}
    )
    other = fit_full_model(rescaled, sigma="~ x")
    assert other.edf == pytest.approx(fit.edf, abs=0.01)
    assert_allclose(other.predict().estimate / 10.0**y_power - y_shift, fit.predict().estimate, atol=1e-3)


def test_integer_weights_equal_repeated_rows(data):
    rows = data.head(600).assign(w=np.arange(600) % 3)
    formula = "menopause ~ anov + s(birth, k=6)"
    weighted, repeated = (
        fit_full_model(rows, formula, weights="w"),
        fit_full_model(rows.loc[rows.index.repeat(rows.w)], formula),
    )
    assert (weighted.loglik, weighted.bic) == pytest.approx((repeated.loglik, repeated.bic), abs=0.01)
    assert_allclose(weighted.predict(rows).se, repeated.predict(rows).se, rtol=1e-3)
    assert weighted.omitted == {"w is zero": 200}
    assert_allclose(weighted.tidy().estimate, repeated.tidy().estimate, atol=1e-3)


def test_a_known_sigma_gives_weighted_least_squares(data):
    rows = data.assign(se=np.exp(data.x / 3))
    fit = ek.gamlss("menopause_true ~ 1", rows, sigma="~ 0 + offset(log(se))")
    precision = rows.se**-2
    expected = [np.average(rows.menopause_true, weights=precision), precision.sum() ** -0.5]
    assert_allclose(fit.tidy()[["estimate", "se"]], [expected])


def test_missing_covariates_are_counted(data):
    rows = data.assign(birth=data.birth.mask(data.index < 7), region=data.region.mask(data.index < 10))
    fit = fit_full_model(rows)
    assert sum(fit.omitted.values()) == 10
    assert fit.loglik == pytest.approx(fit_full_model(data.iloc[10:]).loglik)
    assert "where region is missing" in repr(fit)


def test_curves_by_a_factor_and_by_a_number():
    rng = np.random.default_rng(2)
    rows = pd.DataFrame(
        {"x": rng.uniform(0, 6, 2000), "g": rng.choice(["a", "b"], 2000), "z": rng.normal(size=2000)}
    )
    truth = np.sin(rows.x) + (rows.g == "b") * (2 + np.cos(rows.x)) + rows.z * (1 + np.sqrt(rows.x + 1))
    rows["y"] = truth + rng.normal(0, 0.3, 2000)
    for terms in ("s(x, by=g) + s(x, by=z)", "s(x) + s(x, by=g) + z + s(x, by=z)"):
        fitted = ek.gamlss(f"y ~ {terms}", rows).predict()
        assert np.sqrt(np.mean((fitted.estimate - truth) ** 2)) < 0.05
        assert ((fitted.lower < truth) & (truth < fitted.upper)).mean() > 0.85


def test_a_basis_that_is_too_small_is_noted():
    x = np.linspace(0, 1, 2000)
    rows = {"x": x, "y": np.random.default_rng(0).normal(np.sin(40 * x))}
    assert "larger k=" in repr(ek.gamlss("y ~ s(x)", rows))
    assert "larger k=" not in repr(ek.gamlss("y ~ s(x, k=60)", rows))


def test_every_form_of_a_map_agrees(data, tmp_path):
    adjacency = {area: [] for area in range(1, 79)}
    for a, b in EDGES.to_numpy().tolist():
        adjacency[a].append(b)
        adjacency[b].append(a)
    lines = [f"{area} {len(others)}\r\n{' '.join(map(str, others))}" for area, others in adjacency.items()]
    (tmp_path / "map.gal").write_text("\r\n".join(["0 78 map id", *lines]), encoding="utf-8-sig")
    both_ways = pd.concat([EDGES, EDGES[["b", "a"]].set_axis(["a", "b"], axis=1)]).astype(float)
    expected = fit_full_model(data).effect("muni").set_index("muni").sort_index()
    for neighbours in (
        adjacency,
        types.SimpleNamespace(neighbors=adjacency),
        tmp_path / "map.gal",
        both_ways,
        EDGES.to_numpy(),
    ):
        effect = fit_full_model(data, neighbours=neighbours).effect("muni").set_index("muni").sort_index()
        assert_frame_equal(effect, expected, atol=1e-7)
    named = fit_full_model(
        data, FULL.replace("(muni)", "(muni, map='centre')"), neighbours={"centre": adjacency}
    )
    assert_allclose(named.effect("muni").estimate, expected.estimate, atol=1e-7)


def test_islands_components_and_areas_without_data():
    adjacency = {1: [2], 2: [3], 3: [], 4: [5], 5: [], "island": [], "empty island": [], 8: [9], 9: []}
    truth = {1: 0.0, 3: 1.0, 4: 4.0, 5: 4.5, "island": -3.0}
    rng = np.random.default_rng(3)
    rows = pd.DataFrame({"area": pd.Series(list(truth), dtype=object).repeat(300)})
    rows["y"] = rows.area.map(truth) + rng.normal(size=len(rows))
    fit = ek.gamlss("y ~ mrf(area)", rows, neighbours=adjacency)
    areas = pd.DataFrame({"area": list(adjacency)}, index=list(adjacency), dtype=object)
    fitted = fit.predict(areas)
    assert_allclose(fitted.estimate[list(truth)], rows.groupby("area", sort=False).y.mean(), atol=0.02)
    assert fitted.estimate[1] < fitted.estimate[2] < fitted.estimate[3]
    assert fitted.estimate["empty island"] == pytest.approx(fitted.estimate[8])
    assert (fitted.se[[2, "empty island", 8]] > 1).all()


def test_an_area_outside_an_edge_table_is_an_island(data):
    cut = EDGES[(EDGES.a != 1) & (EDGES.b != 1)]
    with pytest.warns(ek.DataWarning, match="islands"):
        assumed = fit_full_model(data, neighbours=cut)
    confirmed = fit_full_model(data, neighbours=pd.concat([cut, pd.DataFrame({"a": [1], "b": [1]})]))
    assert assumed.loglik == pytest.approx(confirmed.loglik)


def test_random_intercepts_of_a_binary_response_are_not_shrunk():
    rng = np.random.default_rng(4)
    rows = pd.DataFrame({"id": np.repeat(np.arange(3000), 6), "x": rng.normal(size=18_000)})
    rows["y"] = np.where(rows.x + rng.normal(size=3000)[rows.id] + rng.logistic(size=18_000) > 0, "yes", "no")
    fit = ek.gamlss("y ~ x + re(id)", rows, family="binomial")
    assert fit.tidy().estimate[1] == pytest.approx(1, abs=0.06)
    assert fit.terms().penalty[1] ** -0.5 == pytest.approx(1, abs=0.1)
    typical = fit.predict(pd.DataFrame({"x": [0.0]}), "mu", link=True, exclude=["re(id)"])
    assert typical.estimate[0] == pytest.approx(fit.tidy().estimate[0])


def test_the_test_of_a_large_term_equals_the_dense_one(fit, monkeypatch):
    indices = np.arange(len(fit.state.estimates.coefficients))[-80:-2]
    dense = term_tests.compute_wald_statistic(
        fit.state.estimates.posterior, fit.state.estimates.coefficients, indices
    )
    monkeypatch.setattr(term_tests, "_MAX_DENSE_SIZE", 0)
    assert term_tests.compute_wald_statistic(
        fit.state.estimates.posterior, fit.state.estimates.coefficients, indices
    ) == pytest.approx(dense, rel=1e-4)


def test_separation_and_divergent_shapes_are_reported():
    rng = np.random.default_rng(5)
    rows = pd.DataFrame({"u": rng.uniform(size=400), "g": np.arange(400) % 2})
    with pytest.warns(ek.StatisticalWarning, match="no heavier than the normal"):
        fit = ek.gamlss("u ~ 1", rows.assign(u=rows.u.mask(rows.u > 0.9)), family="student_t", lower=0.9)
    assert fit.loglik == pytest.approx(
        ek.gamlss("u ~ 1", rows.assign(u=rows.u.mask(rows.u > 0.9)), lower=0.9).loglik
    )
    cohort = ek.datasets.screening_cohort(3000, rng=0).data
    with pytest.warns(ek.StatisticalWarning, match="a limiting case"):
        ridge = ek.gamlss("menopause ~ anov + birth", cohort, family="bccg", lower="sage")
    assert ridge.impute(5, rng=1).values.mean() == pytest.approx(
        cohort.menopause_true[cohort.menopause.isna()].mean(), abs=0.3
    )
    with pytest.warns(ek.StatisticalWarning, match="g in mu is infinite"):
        ek.gamlss("y ~ g", rows.assign(y=(rows.u > 0.5) & (rows.g == 0)), family="binomial")


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("menopause ~ birth + I(2 * birth)", {}, ek.DataError, r"I\(2 \* birth\) is collinear with birth"),
        ("menopause ~ birth + s(birth)", {}, ek.DataError, "already includes the linear term"),
        ("menopause ~ ipccap + C(muni)", {}, ek.DataError, "is collinear with"),
        ("menopause ~ I(0 * x + 0.1)", {}, ek.DataError, "is constant"),
        ("menopause ~ C(birth > 0)", {}, ek.DataError, "only one level"),
        ("menopause ~ s(anov)", {}, ek.DataError, "at least 3 distinct"),
        ("menopause ~ s(region)", {}, ek.DataError, "not a number"),
        ("menopause ~ s(birth, x)", {}, ek.FormulaError, "one variable"),
        ("menopause ~ s(birth, k=2)", {}, ek.OptionError, "k=2"),
        ("menopause ~ s(birth, by=C(muni), k=60)", {}, ek.SizeError, "4,680 coefficients"),
        ("menopause ~ (1 | muni)", {}, ek.FormulaError, r"as re\(muni\)"),
        ("menopause ~ pb(birth)", {}, ek.FormulaError, r"as s\(birth\)"),
        ("menopause ~ .", {}, ek.FormulaError, "Name each column"),
        ("menopause ~ re(x)", {}, ek.DataError, "has one row"),
        ("menopause ~ I(birth - birth.mean())", {}, ek.FormulaError, "depends on the other rows"),
        ("menopause ~ C(x > x.median())", {}, ek.FormulaError, "depends on the other rows"),
        ("menopause ~ s(scale(birth))", {}, ek.FormulaError, "depends on the other rows"),
        ("menopause ~ menopause", {}, ek.FormulaError, "is the response"),
        ("menopause ~ brith", {}, ek.DataError, "Did you mean 'birth'"),
        ("menopause ~ log(x)", {}, ek.DataError, "cannot use"),
        ("log(x) ~ birth", {}, ek.DataError, "is undefined"),
        ("menopause ~ mrf(muni)", {}, ek.OptionError, "needs a map"),
        ("menopause ~ mrf(muni)", {"neighbours": {1: [2]}}, ek.DataError, "76 areas that are not in"),
        ("menopause ~ mrf(muni)", {"neighbours": EDGES + 1000}, ek.DataError, "look like 1001"),
        ("menopause ~ mrf(muni)", {"neighbours": np.eye(78)}, ek.DataError, "Give two columns"),
        ("menopause ~ mrf(muni)", {"neighbours": __file__}, ek.DataError, "not a complete GAL file"),
        ("x ~ birth", {"family": "weibull"}, ek.DataError, "values above 0"),
        ("x ~ birth", {"family": "gumbel"}, ek.OptionError, "ambiguous"),
        ("menarche ~ birth", {"family": "binomial"}, ek.DataError, "Give trials="),
        ("menarche ~ birth", {"family": "poisson", "sigma": "~ x"}, ek.OptionError, "has no sigma"),
        ("I(0 * x) ~ birth", {}, ek.DataError, "has one value"),
        ("I(2 * x + 1) ~ x", {}, ek.ConvergenceError, "fitted exactly"),
        ("menopause ~ x", {"weights": "x"}, ek.DataError, "is negative"),
        ("menopause ~ x", {"weights": 0}, ek.DataError, "No row is left"),
        ("menopause ~ x", {"lower": "menopause"}, ek.DataError, "leaves lower= unknown"),
        ("menopause ~ x", {"lower": "sage", "upper": 50}, ek.DataError, "lower='sage' .* is above upper=50"),
        ("menopause ~ x", {"upper": -1, "family": "gamma"}, ek.DataError, "gives no such value"),
        ("menopause ~ x", {"lower": [1, 2]}, ek.OptionError, "one value for each"),
        ("menopause ~ x", {"truncate_lower": 40}, ek.DataError, "outside that row's truncation"),
    ],
)
def test_bad_input_is_explained(data, formula, options, error, message):
    with pytest.raises(error, match=message):
        ek.gamlss(formula, data, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"muni": 99}, "99 in row 0.*not on the map"), ({"region": "east"}, "'east' in row 0.*never saw")],
)
def test_unknown_areas_and_levels_are_rejected(fit, data, change, message):
    with pytest.raises(ek.DataError, match=message):
        fit.predict(data.head(1).assign(**change))


def test_plots(fit):
    panels = fit.plot("all", geometry=COHORT.geometry).axes
    assert [panel.get_title("left") for panel in panels[:5]] == [
        "anov",
        "region",
        "s(birth)",
        "mrf(muni)",
        "x",
    ]
    assert_allclose(panels[2].lines[-1].get_ydata(), fit.effect("s(birth)").estimate)
    assert_allclose(panels[3].collections[0].get_array(), fit.effect("muni").estimate)
    features = [
        {"id": str(area), "geometry": {"type": "MultiPolygon", "coordinates": [[ring.tolist()]]}}
        for area, ring in COHORT.geometry.items()
    ]
    axes = fit.plot("muni", geometry={"type": "FeatureCollection", "features": features}).axes[0]
    assert_allclose(axes.collections[0].get_array(), fit.effect("muni").estimate)
    with pytest.raises(ek.DataError, match="no shape for 77 areas"):
        fit.plot("muni", geometry={1: COHORT.geometry[1]})
    qq, worm = (panel.lines[-1].get_xydata() for panel in fit.plot_residuals().axes)
    assert qq[-1, 1] == fit.residuals().max()
    assert_allclose(worm[:, 1], qq[:, 1] - qq[:, 0])
    assert len(fit.plot_residuals(by="region").axes) == 3
    assert fit.plot_residuals(by="birth").axes[0].get_title("left").startswith("birth: 1920 to 19")


edge_case_floats = st.sampled_from([0.0, 1.0, 2.0, 3.0, -1.5, 0.5, 1e12, 1e-300, np.nan])


@pytest.mark.filterwarnings("ignore::epiknot.errors.EpiknotWarning")
@settings(max_examples=200)
@given(
    st.lists(st.tuples(edge_case_floats, edge_case_floats, edge_case_floats), min_size=1, max_size=25),
    st.sampled_from(list(FAMILIES)),
    st.sampled_from(["1", "x", "s(x)", "re(x)", "C(x)", "0 + x"]),
    st.sampled_from([None, "lower", "upper", "weights", "truncate_lower"]),
)
def test_any_small_frame_gives_a_result_or_one_of_our_errors(rows, family, terms, option):
    frame = pd.DataFrame(rows, columns=["y", "x", "z"])
    before = frame.copy()
    try:
        fit = ek.gamlss(f"y ~ {terms}", frame, family=family, **({option: "z"} if option else {}))
        assert np.isfinite(fit.loglik)
        assert len(fit.predict()) == len(fit.residuals()) == len(frame)
        assert fit.family in repr(fit)
        assert np.isfinite(fit.impute(2, rng=0).values).all()
    except ek.EpiknotError as error:
        assert str(error).endswith(".")  # noqa: PT017
    assert_frame_equal(frame, before)


def test_mutating_the_data_does_not_change_a_fit(data):
    rows, bounds = data.copy(), data.sage.to_numpy(copy=True)
    fit = ek.gamlss("menopause ~ birth", rows, family="gumbel_min", lower=bounds)
    before = fit.impute(1, rng=1)[0]
    rows.loc[:, "birth"], bounds[:] = 0, 0
    assert_frame_equal(fit.impute(1, rng=1)[0], before)


@pytest.mark.parametrize("formula", ["y ~ s(x)", "y ~ x"])
def test_a_curve_for_sigma_does_not_collapse_in_a_small_sample(formula):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=100)
        fit = ek.gamlss(formula, {"x": x, "y": 10 + x + rng.normal(size=100)}, sigma="~ s(x)")
        assert fit.parameters().sigma.min() > 0.2


def test_a_smooth_absorbs_the_intercept_when_the_formula_has_none(data):
    with_intercept, without = (ek.gamlss(f"menopause ~ {start} s(birth)", data) for start in ("", "0 +"))
    assert_allclose(without.predict().estimate, with_intercept.predict().estimate, atol=0.01)


def test_keywords_and_functions_as_column_names(data):
    formula = "menopause ~ s(`{}`) + C(`{}`) + log(`{}`) + re(`{}`)"
    names = {"birth": "s", "anov": "class", "ipccap": "lambda", "muni": "in"}
    renamed = data.rename(columns=names)
    fit = ek.gamlss(formula.format(*names.values()), renamed)
    assert_frame_equal(fit.predict(renamed), ek.gamlss(formula.format(*names), data).predict())
    assert fit.tidy().term[1] == "C(`class`)[T.1]"


def test_event_coding_transformed_bounds_and_outliers_are_reported(data):
    labelled = data.assign(status=np.where(data.anov == 1, "case", "control"))
    assert "status is 'control'" in repr(ek.gamlss("status ~ birth", labelled, family="binomial"))
    with pytest.raises(ek.FormulaError, match="scale of log"):
        ek.gamlss("log(menopause) ~ birth", data, lower="sage")
    with pytest.warns(ek.StatisticalWarning, match="to 9999"):
        ek.gamlss("menopause_true ~ s(x)", data.assign(x=data.x.mask(data.index == 0, 9999)))


@pytest.mark.parametrize(
    "term", ["scale(birth)", "center(x)", "ns(birth, df=3)", "bs(x, df=5)", "poly(x, 2)", "region:log(birth)"]
)
def test_a_prediction_does_not_depend_on_other_rows(data, term):
    fit = ek.gamlss(f"menopause ~ {term}", data)
    assert_frame_equal(fit.predict(data.head(1)), fit.predict().head(1))


@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
@pytest.mark.parametrize("family", ["bccg", "dagum", "singh_maddala"])
def test_three_parameter_intervals_cover_in_small_samples(family):
    covered = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1, 1, 60)
        frame = {"x": x, "z": rng.normal(size=60), "y": rng.uniform(1, 3, 60)}
        fit = ek.gamlss("y ~ s(z) + x", frame, family=family, sigma="~ x" if seed % 2 else "~ 1")
        slope = fit.tidy().iloc[1]
        assert slope.se > 1e-3
        covered.append(slope.lower < 0 < slope.upper)
    assert np.mean(covered) > 0.7


@pytest.mark.parametrize("family", ["student_t", "fisk"])
def test_predicting_an_undefined_mean_raises(family):
    rng = np.random.default_rng(0)
    y = rng.standard_t(0.6, 500) if family == "student_t" else np.exp(2 * rng.logistic(size=500))
    fit = ek.gamlss("y ~ 1", {"y": y}, family=family)
    with pytest.raises(ek.DataError, match=r"no finite mean.*q=0.5"):
        fit.predict()
    assert fit.predict(q=0.5).estimate[0] == pytest.approx(np.median(y), abs=0.3)
