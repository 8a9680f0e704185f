"""``epiknot demo``, with the synthetic cohorts reduced in size."""

import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import epiknot as ek
from epiknot.cli import main
from epiknot.examples import dementia


def run_demo(name, output_directory):
    """Return the printed text and the stems of the PNG files."""
    result = CliRunner().invoke(main, ["demo", name, "--out", str(output_directory)], catch_exceptions=False)
    assert result.exit_code == 0
    paths = list(output_directory.glob("*.png"))
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in paths)
    return result.stdout, {path.stem.removeprefix(f"{name}_") for path in paths}


def parse_row(text, heading, label):
    """Return the numbers of the first row that starts with ``label`` after ``heading``."""
    row = re.search(rf"^ *{label} (.*)", text[text.index(heading) :], re.MULTILINE)[1]
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", row)]


def test_the_mortality_example(tmp_path):
    text, figure_names = run_demo("mortality", tmp_path / "figures")
    assert figure_names == {"young_men", "by_age"}
    assert "National Center for Health Statistics" in text
    for start, end, apc in [
        (2000, 2006, 0.1104),
        (2006, 2013, -3.828),
        (2013, 2016, 5.669),
        (2016, 2019, -2.122),
    ]:
        row = parse_row(text, "Segments", start)
        assert (row[0], row[3]) == (end, apc)
    assert parse_row(text, "the last ten years", "25-34 +female")[:3] == [2010, 2019, 2.212]


def test_the_menopause_example(tmp_path, monkeypatch):
    cohort = ek.datasets.screening_cohort(3000, areas=12)
    monkeypatch.setattr(ek.datasets, "screening_cohort", lambda n: cohort)
    text, figure_names = run_demo("menopause", tmp_path)
    assert figure_names == {"trend", "effects", "imputed", "sensitivity"}
    assert parse_row(text, "Table 2", "gumbel_min")[-1] == 0
    heading = "The trend in years per year of birth"
    _, _, complete_case_upper = parse_row(text, heading, "Complete cases")
    assert complete_case_upper < 0
    _, lower, upper, mean_error, percent_below_age = parse_row(text, heading, "Censored fit")
    assert 0 < lower < cohort.truth["birth"] < upper
    assert abs(mean_error) < 0.5
    assert percent_below_age == 0
    assert parse_row(text, heading, "Unbounded Weibull")[-1] > 50


def test_the_dementia_example(tmp_path, monkeypatch):
    cohort = ek.datasets.ageing_cohort(400)
    monkeypatch.setattr(dementia, "ageing_cohort", lambda n: cohort)
    monkeypatch.delitem(dementia.DELTAS, "growing with age")
    text, figure_names = run_demo("dementia", tmp_path)
    assert figure_names == {"patterns", "imputations", "forest", "predictions"}
    for label in ("marker +education", "association +value", "variance +sigma"):
        truth, estimate, lower, upper = parse_row(text, "Estimates beside the truth", label)
        assert lower < truth < upper
        assert np.sign(estimate) == np.sign(truth)
    table = pd.read_csv(tmp_path / "dementia_estimates.csv")
    assert np.isfinite(table.estimate).all()
    # Missing scores that fall by a point a year lower the last coefficient of the age spline.
    decline = table[table.term.str.endswith("[3]")].set_index("scenario").estimate
    assert decline["none"] == pytest.approx(decline["observed"], abs=3)
    assert decline["-1 after 60"] < decline["none"] - 5


def test_an_unwritable_output_directory_is_a_command_error(tmp_path):
    (tmp_path / "file").touch()
    result = CliRunner().invoke(
        main, ["demo", "--out", str(tmp_path / "file" / "figures")], catch_exceptions=False
    )
    assert result.exit_code == 1
    assert "Choose another --out" in result.output
