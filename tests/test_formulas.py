import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epiknot as ek
from epiknot import formulas


@pytest.fixture
def data():
    columns = {"x": [1.0, 2, 3, 4], "a b": [2, 3, 5, 9], "g": ["u", "v", "u", "w"], 7: [0.5, 1, 2, 4]}
    return pd.DataFrame(columns, index=[10, 11, 12, 12])


def build_design(text, data):
    return formulas.Design.from_frame(formulas.parse_formula(text, response=False).terms, data)


def test_a_caret_is_a_power_and_binds_like_one(data):
    _, matrix = build_design("~ 0 + I(x^2 + 1) + {`a b` * 2} + `7`", data)
    np.testing.assert_array_equal(matrix, np.c_[data.x**2 + 1, data["a b"] * 2, data[7]])


def test_offsets_and_special_terms_are_set_apart():
    formula = formulas.parse_formula(
        "log(`a b`) ~ x + offset(log(p)) + s(`c d`, k=5)", response=True, specials=("s",)
    )
    assert (formula.response, formula.terms, formula.offsets) == ("log(`a b`)", ((), ("x",)), ("log(p)",))
    assert (formula.specials[0].arguments, formula.specials[0].keywords) == (("`c d`",), (("k", "5"),))


@pytest.mark.parametrize("dtype", [object, "string", "string[pyarrow]", "category"])
def test_every_text_type_is_a_factor(data, dtype):
    design, matrix = build_design("~ g", data.astype({"g": dtype}).iloc[:3])
    assert design.names == ("Intercept", "g[T.v]")
    np.testing.assert_array_equal(matrix[:, 1], [0, 1, 0])


@pytest.mark.parametrize("term", ["g", "C(g)", "factor(g)", "x:g"])
def test_an_unseen_level_is_an_error(data, term):
    design, _ = build_design(f"~ {term}", data.iloc[:3])
    with pytest.raises(ek.DataError, match=r"'w' in row 12.*never saw"):
        design.matrix(data)


def test_new_rows_use_the_first_knots_and_levels_after_pickling(data):
    design, matrix = build_design("~ ns(x, df=2) * g + C(`a b`)", data)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(design)).matrix(data.iloc[2:3]), matrix[2:3])
    assert sum(map(len, design.columns_of_term)) == len(design.names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("~ X", "no column 'X'. Did you mean 'x'"),
        ("~ log(x - 1)", r"'log\(x - 1\)' has -inf in row 10"),
        ("~ spline(x)", r"spline\(\) .* not a function"),
        ("x ~ g", "no response"),
        ("~ x | g", "single part"),
        ("~ (x", "Cannot read"),
        ("~ ns(x, knots=[9])", "inside its boundary"),
    ],
)
def test_mistakes_are_named(data, text, message):
    with pytest.raises(ek.EpiknotError, match=message):
        build_design(text, data)


def test_numbers_with_a_stray_word_do_not_become_levels():
    with pytest.raises(ek.DataError, match=r"'n/a'.*to_numeric"):
        build_design("~ x", pd.DataFrame({"x": ["1", "2", "3", "4", "n/a"]}))


@pytest.mark.parametrize(
    "name", ["a + b", "1/0", "log(x)", "class", "it's", "x^2", "größe", "a ~ b", "scale"]
)
def test_a_quoted_name_stays_a_name(name):
    data = pd.DataFrame({name: [1.0, 2.0], "g": ["u", "v"]})
    for text in (f"~ {formulas.quote(name)}", f"~ {formulas.quote(name)} + g"):
        np.testing.assert_array_equal(build_design(text, data)[1][:, 1], [1, 2])


@pytest.mark.parametrize("term", ["x[0]", "x:2"])
def test_a_term_without_a_value_for_each_row_is_our_error(term):
    with pytest.raises(ek.FormulaError):
        ek.gamlss(f"y ~ {term}", {"x": np.arange(9.0), "y": np.sin(np.arange(9))})


@pytest.fixture(scope="module")
def numbers():
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(5, 1, 60), "b": rng.uniform(20, 90, 60), "k": rng.integers(1, 4, 60)}
    return pd.DataFrame(columns | {"population": rng.integers(500_000, 9_000_000, 60)})


TEMPLATE = (
    "~ scale({a}) + scale({b}) + log({a}):C({k}) + ns({b}, df=2) + I({a}^2 * {b}) + I({b}.clip(30, 60)) + {a}"
)
SIMILAR_NAMES = [
    ("CD4+", "CD4-", "CD4_"),
    ("1", "0", "2"),
    ("BMI (kg/m\u00b2)", "PM2.5 (\u00b5g/m3)", "NO\u2082"),
    ("\ufb01", "fi", "N\u00ba"),
    ("log", "scale", "C"),
    ("a`b", "a\\", "a\\`b"),
    ("np", "Intercept", "class"),
    ("a\nb", "", "a\u200b"),
    ("True", "in", "."),
]


def check_renaming(data, names):
    design, expected = build_design(TEMPLATE.format(a="a", b="b", k="k"), data)
    labels = dict(zip("abk", names, strict=True))
    quoted = {key: formulas.quote(name) for key, name in labels.items()}
    text = TEMPLATE.format(**quoted)
    renamed = data[["a", "b", "k"]].rename(columns=labels)
    actual, matrix = build_design(text, renamed)
    np.testing.assert_array_equal(matrix, expected)
    np.testing.assert_allclose(actual.matrix(renamed.iloc[:1]), expected[:1])
    assert len(set(actual.names)) == len(design.names)
    assert set(formulas.get_column_names(text)) == set(names)


@pytest.mark.parametrize("names", SIMILAR_NAMES)
def test_renaming_columns_does_not_change_the_design(numbers, names):
    check_renaming(numbers, names)


def test_any_text_is_a_valid_column_name(numbers):
    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.text(max_size=6), min_size=3, max_size=3, unique=True))
    def check(names):
        check_renaming(numbers, names)

    check()


@pytest.mark.parametrize(
    "name", ["surv.time", "PM2.5", ".imp", "age.cat", "is.in", "1st", "yield", "NO\u2082", "आयु"]
)
def test_r_style_names_need_no_backticks(numbers, name):
    text = f"~ 0 + {name} + log({name}) + I({name}.clip(4, 6))"
    design, matrix = build_design(text, numbers.rename(columns={"a": name}))
    np.testing.assert_array_equal(matrix, np.c_[numbers.a, np.log(numbers.a), numbers.a.clip(4, 6)])
    assert (design.names[0], formulas.get_column_names(text)) == (name, [name])


def test_column_names_are_found_without_a_frame():
    texts = ["Surv(surv.time, `a b` == 'x y') ~ s(age, k=3, by=sex) + np.log(x * 1e3)", None, "~ (1 | id)"]
    assert formulas.get_column_names(texts) == ["surv.time", "a b", "age", "sex", "x", "id"]


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("I(population^3)", lambda d: d.population**3),
        ("np.power(population, 3)", lambda d: d.population**3),
        ("I(population.pow(3))", lambda d: d.population**3),
        ("I(np.where(a > 5, 3000000, 1)^3)", lambda d: np.where(d.a > 5, 2.7e19, 1)),
        ("I(k^-1)", lambda d: 1 / d.k),
        ("exp10(k)", lambda d: 10**d.k),
        ("I((a > 5) + (b > 50) + (k == 1))", lambda d: 1.0 * (d.a > 5) + (d.b > 50) + (d.k == 1)),
        ("I((a > 5) - (b > 50))", lambda d: 1.0 * (d.a > 5) - (d.b > 50)),
        ("np.add(a > 5, b > 50)", lambda d: 1.0 * (d.a > 5) + (d.b > 50)),
        ("I(-(a > 5))", lambda d: -1.0 * (d.a > 5)),
        (
            "I(((a > 5) & ~(b > 50)) + ((a > 5) | (k == 1)))",
            lambda d: 1.0 * ((d.a > 5) & (d.b <= 50)) + ((d.a > 5) | (d.k == 1)),
        ),
        ("I(~(k - 1))", lambda d: d.k == 1),
    ],
)
def test_arithmetic_is_in_floats(numbers, term, compute_expected):
    expected = np.asarray(compute_expected(numbers.astype(float)), dtype=float)
    np.testing.assert_allclose(build_design(f"~ 0 + {term}", numbers)[1][:, 0], expected, rtol=1e-14)
    np.testing.assert_allclose(
        formulas.evaluate_column(term.replace("^", "**"), numbers).astype(float), expected, rtol=1e-14
    )


def test_comparisons_without_parentheses_are_refused(numbers):
    with pytest.raises(ek.FormulaError, match="parentheses"):
        build_design("~ I(a > 5 & k)", numbers)


@pytest.mark.parametrize("dtype", ["int8", "Int64", "float64", "int64[pyarrow]"])
def test_whole_number_levels_have_one_label_in_every_dtype(numbers, dtype):
    design, _ = build_design("~ C(k)", numbers.astype({"k": dtype}))
    assert design.names == ("Intercept", "C(k)[T.2]", "C(k)[T.3]")


@pytest.mark.parametrize("first", [2**60, 2**63, 2**70])
def test_large_integer_codes_stay_distinct(first):
    data = pd.DataFrame({"id": [first, first + 1, first + 2]})
    np.testing.assert_array_equal(
        build_design("~ 0 + id + log(id)", data)[1][0], [first, np.log(float(first))]
    )
    np.testing.assert_array_equal(build_design("~ 0 + C(id)", data)[1], np.eye(3))
    np.testing.assert_array_equal(build_design(f"~ 0 + I(id == {first + 1})", data)[1][:, 0], [0, 1, 0])


def test_a_column_may_share_its_name_with_a_contrast(data):
    design, _ = build_design(
        "~ C(Treatment, Treatment('v')) + C(Sum, Sum)", data.assign(Treatment=data.g, Sum=data.g)
    )
    assert [name.partition("[")[2] for name in design.names[1:]] == ["T.u]", "T.w]", "S.u]", "S.v]"]


def test_a_value_outside_the_listed_levels_is_refused(data):
    with pytest.raises(ek.DataError, match="'w' in row 12"):
        build_design("~ C(g, levels=['v', 'u'])", data)


def test_an_ordered_category_compares_by_rank_in_new_rows():
    grades = pd.Categorical(["low", "high", "mid"], ["low", "mid", "high"], ordered=True)
    design, _ = build_design("~ 0 + I(grade > 'low')", pd.DataFrame({"grade": grades}))
    np.testing.assert_array_equal(design.matrix(pd.DataFrame({"grade": ["high"]})), [[1]])


def test_labels_that_depend_on_other_rows_are_refused(numbers):
    with pytest.raises(ek.FormulaError, match="depends on the other rows"):
        ek.gamlss("b ~ np.where(a > a.median(), 'high', 'low')", numbers)


def test_effect_tells_apart_names_that_differ_by_a_space(numbers):
    fit = ek.gamlss("population ~ `a b` + ab", numbers.rename(columns={"a": "a b", "b": "ab"}))
    assert [fit.effect(name).columns[0] for name in ("a b", "ab")] == ["a b", "ab"]


def test_quote_is_available_right_after_import():
    code = "import epiknot; print(epiknot.formulas.quote('Crude Rate'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "`Crude Rate`"
