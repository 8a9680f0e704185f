"""`ek.impute_chained`: methods, types, and each argument against a known truth. All data but pbc are synthetic."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import epiknot as ek
from epiknot.frames import as_frame
from epiknot.imputation.chained.survival import compute_cumulative_hazard

QUICK = {"m": 3, "iterations": 3, "rng": 1}


def mask_values(data, names, proportion=0.25, seed=2):
    rng = np.random.default_rng(seed)
    return data.assign(**{name: data[name].mask(rng.random(len(data)) < proportion) for name in names})


def build_mixed_frame(row_count=300):
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    noisy = x[:, None] + rng.normal(size=(row_count, 7))
    grades = pd.cut(noisy[:, 3], [-9, -1, 1, 9], labels=["low", "mid", "high"])
    data = pd.DataFrame(
        {
            "x": x,
            "amount": np.exp(noisy[:, 0] / 2).astype("float32"),
            "count": pd.array(rng.poisson(np.exp(noisy[:, 1] / 2)), dtype="Int16"),
            "flag": pd.array(noisy[:, 2] > 0, dtype="boolean"),
            "grade": grades.add_categories("unused"),
            "region": np.array(["west", "east", "north"])[np.digitize(noisy[:, 4], [-1, 1])],
            "arm": 1.0 + (noisy[:, 5] > 0),
        },
        index=np.arange(row_count)[::-1],
    )
    return mask_values(data, data.columns[1:])


def build_linear_frame(row_count=400):
    rng = np.random.default_rng(3)
    x, z, noise = rng.normal(size=(3, row_count))
    return pd.DataFrame({"x": x, "z": 0.5 * x + z, "y": x + 0.5 * noise})


def get_imputed_values(imputed, name):
    return imputed.select(name).values


def test_methods_follow_types_and_frames_keep_them():
    data = build_mixed_frame()
    imputed = ek.impute_chained(data, m=4, rng=1)
    methods = ["residual", "residual", "logistic", "ordinal", "multinomial", "logistic"]
    assert imputed.methods == dict(zip(data.columns[1:], methods, strict=True))
    assert imputed.rhat.max() <= 1.1
    for frame in imputed:
        assert frame.notna().all(axis=None)
        pd.testing.assert_frame_equal(frame.mask(data.isna()), data)
        assert all(set(frame[name]) == set(data[name].dropna()) for name in ("grade", "region", "arm"))
        assert frame.amount.min() > 0


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_libraries_keep_their_schema_and_get_the_same_values(convert):
    data = build_mixed_frame().drop(columns="grade").reset_index(drop=True)
    arguments = {"derived": {"double": "2 * amount"}, **QUICK}
    native = convert(data)
    completed = ek.impute_chained(native, **arguments)[1]
    assert type(completed) is type(native)
    assert pa.table(completed).schema.types[:-1] == pa.table(native).schema.types
    expected = ek.impute_chained(data, **arguments)[1]
    pd.testing.assert_frame_equal(
        *(as_frame(item, columns=expected.columns) for item in (completed, expected))
    )
    np.testing.assert_array_equal(expected["double"], 2 * expected.amount)


def test_object_booleans_and_interval_categories_are_kept():
    data = build_linear_frame()
    data = data.assign(flag=(data.z > 0).astype(object), band=pd.qcut(data.y, 3))
    frame = ek.impute_chained(mask_values(data, ["flag", "band"]), **QUICK)[0]
    assert {type(value) for value in frame.flag} == {bool}
    assert frame.band.dtype == data.band.dtype


def test_numbers_in_objects_dictionaries_and_text_keep_their_type():
    data = build_linear_frame()
    codes = np.digitize(data.z, [-1, 0, 1])
    data = data.assign(whole=codes.astype(object), exact=data.y.map(Decimal), text=codes[::-1].astype(str))
    data = mask_values(data, ["whole", "exact", "text"])
    frame = ek.impute_chained(data, **QUICK)[0]
    assert [set(map(type, frame[name])) for name in ("whole", "exact", "text")] == [{int}, {Decimal}, {str}]
    table = pa.table(
        {"x": data.x, "code": pa.array(data.whole, pa.int16(), from_pandas=True).dictionary_encode()}
    )
    completed = ek.impute_chained(table, **QUICK)[0]
    assert completed.schema == table.schema
    assert set(completed["code"].to_pylist()) == {0, 1, 2, 3}


def test_a_wholly_bracketed_column_is_imputed():
    complete = build_linear_frame()
    low = np.floor(complete.y)
    data = mask_values(complete, ["z"]).assign(y=np.nan, low=low)
    imputed = ek.impute_chained(data, lower={"y": "low"}, upper={"y": low + 1}, **QUICK)
    assert "Used only as bounds, and not imputed: low." in imputed.notes
    frame = imputed[0]
    assert frame.y.between(low, low + 1).all()
    assert np.polyfit(frame.x, frame.y, 1)[0] == pytest.approx(1, abs=0.08)


def test_executor_and_threads_do_not_change_the_draws():
    data = build_mixed_frame()
    with ek.threads(1):
        expected = ek.impute_chained(data, m=4, rng=1)
    with ThreadPoolExecutor(2) as executor:
        actual = ek.impute_chained(data, m=4, rng=expected.seed, executor=executor)
    pd.testing.assert_frame_equal(actual.to_long(), expected.to_long())
    pd.testing.assert_frame_equal(actual.trace(), expected.trace())


def test_formulas_carry_interactions_and_curves():
    rng = np.random.default_rng(4)
    x, z, noise = rng.normal(size=(3, 1500))
    group = rng.choice(["a", "b"], 1500)
    complete = pd.DataFrame(
        {"x": x, "z": z, "group": group, "y": 2 * x * (group == "b") + z**2 + 0.2 * noise}
    )
    data = mask_values(mask_values(complete, ["y"]), ["x", "z"], 0.02, seed=5)
    rows = (data.y.isna() & data.x.notna() & data.z.notna()).to_numpy()
    for text in (
        "~ x * group + I(z^2)",
        "y ~ x:C(group) + poly(z, 2)",
        "~ I(np.where(group == 'b', x, 0)) + ns(z, df=6)",
        "~ x * group + s(z)",
        "~ x:group + np.power(z, 2) + I(z % 1)",
    ):
        for method in ("normal", "residual"):
            imputed = ek.impute_chained(data, formulas={"y": text}, methods={"y": method}, **QUICK)
            assert np.median(np.abs(imputed[0].y - complete.y)[rows]) < 0.4, (text, method)
            assert not imputed.dropped


def test_derived_columns_follow_their_inputs_without_feedback():
    rng = np.random.default_rng(6)
    data = pd.DataFrame({"height": rng.normal(1.7, 0.1, 300), "weight": rng.normal(75, 9, 300).round()})
    data = mask_values(data.astype({"weight": "Int64"}), ["height", "weight"])
    data["bmi"] = (data.weight / data.height**2).astype(float)
    derived = {"obese": "bmi >= 30", "bmi": "weight / height^2"}
    imputed = ek.impute_chained(data, derived=derived, methods="normal", **QUICK)
    assert imputed.predictors == {"height": ["weight"], "weight": ["height"]}
    for frame in imputed:
        np.testing.assert_allclose(frame.bmi, frame.weight.to_numpy(float) / frame.height**2)
        np.testing.assert_array_equal(frame.obese, frame.bmi >= 30)


@pytest.mark.parametrize("otherwise", [0.0, np.nan])
def test_conditional_columns_agree_with_their_condition(otherwise):
    rng = np.random.default_rng(7)
    smoker = rng.random(600) < 0.4
    data = pd.DataFrame(
        {
            "cigarettes": np.where(smoker, rng.integers(5, 30, 600), otherwise),
            "smoker": np.where(smoker, "yes", "no"),
            "x": smoker + rng.normal(size=600),
        }
    )
    data = mask_values(data, ["cigarettes", "smoker"])
    imputed = ek.impute_chained(data, where={"cigarettes": "smoker == 'yes'"}, **QUICK)
    assert bool(imputed.omitted) == np.isnan(otherwise)
    for frame in imputed:
        assert (frame.cigarettes[frame.smoker == "yes"] >= 5).all()
        np.testing.assert_array_equal(frame.cigarettes[frame.smoker == "no"], otherwise)
    frame = ek.impute_chained(data, where={"cigarettes": ("smoker != 'no'", 0)}, **QUICK)[0]
    assert (frame.cigarettes[frame.smoker == "no"] == 0).all()


def test_censored_values_are_recovered_within_their_bounds():
    complete = build_linear_frame(1500).assign(y=lambda frame: np.exp(frame.y))
    limit = np.where(np.arange(1500) % 2, 0.5, 0.8)
    is_censored = complete.y < limit
    data = mask_values(complete, ["z"]).assign(y=complete.y.mask(is_censored))
    data["limit"] = np.where(is_censored, limit, np.nan)
    imputed = ek.impute_chained(data, upper={"y": "limit"}, **QUICK)
    assert imputed.methods == {"z": "residual", "y": "lognormal"}
    values = get_imputed_values(imputed, "y")
    assert (values <= limit[is_censored]).all()
    assert np.log(values).mean() == pytest.approx(np.log(complete.y[is_censored]).mean(), abs=0.06)


def test_bounds_follow_imputed_columns_and_survive_rounding():
    data = build_linear_frame().assign(y=lambda frame: (frame.z + 3 + frame.y).round().astype("Int64"))
    data = mask_values(data, ["y", "z"])
    imputed = ek.impute_chained(data, lower={"y": "z + 3"}, methods={"y": "normal"}, **QUICK)
    assert all((frame.y >= frame.z + 3)[data.y.isna()].all() for frame in imputed)


def test_deltas_share_random_numbers_within_a_grid_and_between_calls():
    data = mask_values(build_linear_frame(), ["y", "z"])
    arguments = {"m": 3, "methods": "normal", "formulas": {"y": "~ x"}, "rng": 1}
    grid = ek.impute_chained(data, deltas={"y": [0, -2]}, **arguments)
    np.testing.assert_allclose(get_imputed_values(grid[-2], "y") - get_imputed_values(grid[0], "y"), -2)
    single = ek.impute_chained(data, deltas={"y": -2}, **arguments)
    pd.testing.assert_frame_equal(single.to_long(), grid[-2].to_long())
    pd.testing.assert_frame_equal(ek.impute_chained(data, **arguments).to_long(), grid[0].to_long())


def test_by_keeps_opposite_slopes():
    complete = build_linear_frame(600).assign(arm=["a", "b", "c"] * 200)
    complete["y"] *= np.where(complete.arm == "a", 1, -1)
    data = mask_values(complete, ["y", "z"]).mask(complete.arm == "c", complete, axis=0)
    frame = ek.impute_chained(data, by="arm", **QUICK)[0]
    assert frame.notna().all(axis=None)
    assert (frame.y - complete.y)[data.y.isna()].std() == pytest.approx(0.5 * np.sqrt(2), rel=0.25)


def test_groups_get_intercepts_and_cluster_level_columns_one_value():
    rng = np.random.default_rng(8)
    clinic = np.repeat(np.arange(60), 10)
    complete = build_linear_frame(600).assign(clinic=clinic, size=rng.normal(size=60)[clinic])
    complete["y"] += 3 * rng.normal(size=60)[clinic]
    data = mask_values(complete, ["y", "size"])
    data.loc[clinic < 10, "size"] = np.nan
    frame = ek.impute_chained(data, groups="clinic", m=2, iterations=8, rng=1)[0]
    assert (frame.groupby("clinic")["size"].nunique() == 1).all()
    assert (frame.y - complete.y)[data.y.isna()].std() < 1.2  # 4.2 without the intercepts


def test_cumulative_hazard_with_ties_and_delayed_entry():
    stop, event = np.array([1.0, 2, 2, 3, 4]), np.array([1.0, 1, 0, 0, 1])
    np.testing.assert_allclose(compute_cumulative_hazard(None, stop, event), [0.2, 0.45, 0.45, 0.45, 1.45])
    entry = np.array([0, 0, 1, 2, 1.5])
    np.testing.assert_allclose(compute_cumulative_hazard(entry, stop, event), np.array([3, 5, 2, 0, 8]) / 6)


def test_unusable_predictors_are_reported():
    data = mask_values(build_linear_frame(), ["y", "z"])
    data = data.assign(
        id=np.arange(400) + 1,
        name=[f"person {index}" for index in range(400)],
        site="one",
        twice=2 * data.x,
        day=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(np.arange(400) % 90, "D"),
    )
    imputed = ek.impute_chained(data, **QUICK)
    assert imputed.predictors["y"] == ["x", "z", "twice", "day"]
    assert imputed.dropped == {"y": ["twice"], "z": ["twice"]}
    assert "id (an identifier), name (an identifier), site (constant)" in repr(imputed)


def test_a_column_with_one_observed_value_is_filled_with_a_warning():
    data = mask_values(build_linear_frame().assign(ticked="yes"), ["y", "ticked"])
    with pytest.warns(ek.DataWarning, match="Every observed value of 'ticked' is 'yes'"):
        assert set(ek.impute_chained(data, **QUICK)[0].ticked) == {"yes"}


def test_chains_run_longer_when_they_mix_slowly():
    data = build_linear_frame()
    fast = ek.impute_chained(mask_values(data, ["y", "z"]), m=10, methods="normal", rng=1)
    collinear = mask_values(data.assign(z=data.y + 0.001 * data.z), ["y", "z"], 0.5)
    with pytest.warns(ek.ConvergenceWarning, match="R-hat is .* for '[yz]'"):
        slow = ek.impute_chained(collinear, m=10, methods="normal", rng=1)
    assert fast.iterations <= 32
    assert slow.iterations == 240


def test_diagnostics():
    data = build_mixed_frame()
    imputed = ek.impute_chained(data, **QUICK)
    expected = data.iloc[:, 1:].isna().value_counts()
    assert imputed.pattern().set_index(imputed.columns).row_count.to_dict() == expected.to_dict()
    comparison = imputed.compare().set_index(["column", "statistic"])
    assert comparison.observed["region", "proportion east"] == (data.region.dropna() == "east").mean()
    amounts = get_imputed_values(imputed, "amount")
    assert comparison.imputed["amount", "mean"] == pytest.approx(amounts.mean())
    trace = imputed.trace().query("column == 'amount' and iteration == 3")
    np.testing.assert_allclose(trace["mean"], amounts.mean(axis=1), rtol=1e-6)
    figures = (imputed.plot(), imputed.plot_trace("arm", "flag"), imputed.plot_pattern())
    assert [len(figure.axes) for figure in figures] == [6, 2, 1]
    with pytest.raises(ek.OptionError, match=r"select\('amount'\)"):
        _ = imputed.values


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"empty": np.nan}, {}, "'empty' has no observed values"),
        ({"day": pd.to_datetime(["2020-01-01", None] * 200)}, {}, "'day' has type datetime64"),
        ({"note": [None, *(f"text {index}" for index in range(399))]}, {}, "'note' has 399 levels"),
        ({"site": [f"site {index // 2}" for index in range(400)]}, {}, "'site' has 200 levels.*groups="),
        ({"dose": ["<1", "2", "3", "4", "5"] * 80}, {}, "'dose' is text, such as '<1'"),
        ({"mixed": [1, "a"] * 200}, {}, "'mixed' holds mixed"),
        ({}, {"exclude": ["y", "z"]}, "no missing values"),
        ({}, {"exclude": "w"}, "no column 'w'"),
        ({}, {"exclude": "z", "formulas": {"y": "~ z"}}, "'z' is in a formula"),
        ({}, {"methods": {"y": "cart"}}, "'cart' is not known"),
        ({}, {"methods": {"y": "weibull"}}, "weibull method cannot have"),
        ({"w": [1, 2, 3, None] * 100}, {"methods": {"w": "logistic"}}, "does not suit"),
        ({}, {"formulas": {"y": "~ np.tanh(z)"}}, "cannot be recomputed as 'z' is imputed"),
        ({}, {"formulas": {"y": "~ log(z)"}}, r"log\(z\) .* is not finite in row"),
        ({}, {"formulas": {"y": "~ x + y"}}, "its own predictors"),
        ({}, {"formulas": {"y": "~ re(x)"}}, "groups="),
        ({}, {"derived": {"a": "b + y", "b": "a"}}, "cycle"),
        ({"sex": ["f", "m"] * 200}, {"where": {"y": "sex == 'F'"}}, "'F', which no row has"),
        ({}, {"where": {"y": "z > 0", "z": "y > 0"}}, "depend on each other"),
        ({}, {"lower": {"y": 2}, "upper": {"y": 1}}, "lower bound above"),
        ({}, {"deltas": {"x": 1}}, "no missing values to shift"),
        ({}, {"by": "z"}, "by= cannot use"),
        ({"arm": [0, 1] * 200, "w": [np.nan, 1, np.nan, 2] * 100}, {"by": "arm"}, "'w' .* where arm is 0"),
        ({"status": [1, 2] * 200}, {"survival": "Surv(x, status)"}, "status == 2"),
        ({}, {"survival": "Surv(z, x > 0)"}, "outcome is missing"),
    ],
)
def test_errors_name_the_fault(columns, arguments, message):
    data = mask_values(build_linear_frame(), ["y", "z"]).assign(**columns)
    with pytest.raises(ek.EpiknotError, match=message):
        ek.impute_chained(data, **QUICK, **arguments)


def test_pbc_cox_model_agrees_with_mice(reference_data):
    lifelines = pytest.importorskip("lifelines")
    data = pd.read_csv(reference_data / "real" / "pbc.csv")
    imputed = ek.impute_chained(data, m=20, survival="Surv(time, status == 2)", exclude=["id"], rng=1)
    assert imputed.predictors["chol"][-2:] == ["status == 2", "cumulative hazard of status == 2"]
    assert "time" not in imputed.predictors["chol"]
    formula = "age + edema + log(bili) + log(albumin) + log(protime) + log(copper) + log(ast) + stage"

    def fit_cox(frame):
        return lifelines.CoxPHFitter().fit(
            frame.assign(dead=frame.status == 2), "time", "dead", formula=formula
        )

    expected = pd.read_csv(Path(__file__).parent / "data" / "mice_pbc.csv", index_col="term")
    table = imputed.analyse(fit_cox).tidy().set_index("term").loc[expected.index]
    assert (abs(table.estimate - expected.estimate) < 3 * np.hypot(table.mc_error, expected.mc_error)).all()
    np.testing.assert_allclose(table.se, expected.se, rtol=0.15)


@pytest.mark.filterwarnings("ignore::epiknot.ConvergenceWarning")
@pytest.mark.parametrize("cohort", ["boys", "lung", "mgus2", "paquid", "pbc2_markers"])
def test_real_cohorts_are_completed_with_plausible_values(reference_data, cohort):
    """In boys, bmi is an undeclared function of hgt and wgt, so their draws feed back."""
    data = pd.read_csv(reference_data / "real" / f"{cohort}.csv")
    observed = data.select_dtypes("number")
    span = observed.max() - observed.min()
    for frame in ek.impute_chained(data, m=3, rng=1):
        assert frame.notna().all(axis=None)
        assert (frame[observed.columns].min() >= observed.min() - span).all()
        assert (frame[observed.columns].max() <= observed.max() + span).all()
