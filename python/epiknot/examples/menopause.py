"""Is the age at menopause falling? On a synthetic screening cohort in which it rises by 0.05 a year.

This follows the analysis in "Is age at menopause decreasing? The consequences of not completing the
generational cohort", whose table and figure numbers are given.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import epiknot as ek
from epiknot.plots.style import COLOURS, create_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from epiknot.datasets.screening import ScreeningCohort

TERMS = "pregnancy + anov + breastf + s(birth) + s(ipccap) + s(menarche) + mrf(muni)"
FORMULA = f"menopause ~ {TERMS}"
TREND = "menopause ~ birth + pregnancy + anov + breastf + menarche + ipccap"
MARGINS = ["gumbel_min", "weibull", "logistic", "normal", "gamma", "lognormal", "gumbel_max"]
# The Gaussian copula finds negative dependence, so the others are those that allow it.
COPULAS = [
    "gaussian",
    "frank",
    "plackett",
    "clayton90",
    "clayton270",
    "joe90",
    "joe270",
    "gumbel90",
    "gumbel270",
]
CURVES = {"birth": "Year of birth", "ipccap": "Purchasing power", "menarche": "Age at menarche"}


def run(out: Path, *, short: bool = True) -> None:
    """Print the tables and save the figures in ``out``. The long form has all 278,282 women."""
    cohort = ek.datasets.screening_cohort(20_000) if short else ek.datasets.screening_cohort()
    m = 5 if short else 20
    data = cohort.data
    edges = cohort.neighbours
    print(
        f"{len(data):,} synthetic women, of whom {data.menopause.isna().mean():.1%} had not reached menopause\n"
    )

    margins = ek.compare_families(FORMULA, data, MARGINS, neighbours=edges)
    _print_table(
        "Table 2. The margin, on complete cases",
        margins.tidy()[["family", "edf", "aic", "bic", "delta_aic"]],
        1,
    )
    family = margins.best.family
    copulas = ek.compare_copulas(
        FORMULA, data, COPULAS, selection=f"~ {TERMS}", family=family, link="logit", neighbours=edges
    )
    _print_table(
        "Table 3. The copula", copulas.tidy()[["copula", "tau", "edf", "aic", "bic", "delta_aic"]], 2
    )
    selection = copulas.best
    _print_table(f"Dependence under the {selection.copula} copula", selection.dependence(), 3)

    weibull = ek.gamlss(FORMULA, data, family="weibull", neighbours=edges)
    censored = ek.gamlss(FORMULA, data, family=family, neighbours=edges, lower="sage")
    imputed = {
        "Unbounded Weibull": weibull.impute(m, rng=1),
        "Truncated Weibull": weibull.impute(m, lower="sage", likelihood="complete_cases", rng=1),
        "Unbounded copula": selection.impute(m, rng=1),
        "Bounded copula": selection.impute(m, lower="sage", rng=1),
        "Censored fit": censored.impute(m, rng=1),
    }

    def refit_model(frame: pd.DataFrame) -> Any:
        return ek.gamlss(FORMULA, frame, family=family, neighbours=edges)

    fits = {
        "Complete cases": margins.best,
        "Imputed: truncated Weibull": imputed["Truncated Weibull"].analyse(refit_model),
        "Copula model": selection,
        "Imputed: unbounded copula": imputed["Unbounded copula"].analyse(refit_model),
        "Censored fit": censored,
    }
    _print_table(
        "Table 4. Effects on the age at menopause, with standard errors",
        _tabulate_coefficients(fits, cohort.truth),
        3,
    )
    _print_table(
        "The trend in years per year of birth, and the errors of the imputed ages",
        _tabulate_trends(data, imputed),
        3,
    )

    study = selection.sensitivity(_fit_trend, [0, -0.3, -0.6, -0.8, -0.9, -0.95], m=m, lower="sage", rng=1)
    birth = study.tidy().query("term == 'birth'")[["tau", "estimate", "lower", "upper"]]
    _print_table(
        "The trend with tau held fixed, and every draw above the woman's age",
        birth.merge(study.profile()[["tau", "delta_aic"]]),
        3,
    )

    print(
        "The true trend is 0.05. These ages are censored, so the censored fit is the right model. The copula\n"
        "model only approximates that: it restores the rise, but overstates it."
    )

    figures = {
        "trend": _plot_mean_ages(data, imputed),
        "effects": _plot_effects(fits, cohort),
        "imputed": _plot_imputed_ages(data, imputed),
        "sensitivity": study.plot("birth"),
    }
    for name, figure in figures.items():
        figure.savefig(out / f"menopause_{name}.png", dpi=150)


def _print_table(title: str, table: pd.DataFrame, digits: int) -> None:
    print(title, table.round(digits).to_string(index=False), "", sep="\n")


def _fit_trend(frame: pd.DataFrame) -> Any:
    return ek.gamlss(TREND, frame)


def _tabulate_coefficients(fits: Mapping[str, Any], truth: Mapping[str, Any]) -> pd.DataFrame:
    terms = ["pregnancy", "anov", "breastf"]
    rows = [["Truth", *(f"{truth[term]:.3f}" for term in terms)]]
    for name, fit in fits.items():
        table = fit.tidy().query("part == 'mu'").set_index("term").loc[terms]
        rows.append([name, *(f"{row.estimate:.3f} ({row.se:.3f})" for row in table.itertuples())])
    return pd.DataFrame(rows, columns=["analysis", *terms])


def _tabulate_trends(data: pd.DataFrame, imputed: Mapping[str, Any]) -> pd.DataFrame:
    fits = {
        "Nothing missing": _fit_trend(data.assign(menopause=data.menopause_true)),
        "Complete cases": _fit_trend(data),
    }
    rows = []
    for name, fit in (
        fits | {name: imputations.analyse(_fit_trend) for name, imputations in imputed.items()}
    ).items():
        row = {"analysis": name} | fit.tidy().set_index("term").loc[
            "birth", ["estimate", "lower", "upper"]
        ].to_dict()
        if name in imputed:
            values = imputed[name].values
            women = data.iloc[imputed[name].rows]
            row["mean error"] = np.mean(values - women.menopause_true.to_numpy())
            row["% below her age"] = 100 * np.mean(values < women.sage.to_numpy())
        rows.append(row)
    return pd.DataFrame(rows)


def _plot_mean_ages(data: pd.DataFrame, imputed: Mapping[str, Any]) -> Figure:
    figure, (panel,) = create_panels(size=(8.0, 5.0))
    years = data.groupby("birth")
    panel.plot(years.menopause_true.mean(), "o", color="black", markersize=3.5, label="True ages", zorder=3)
    panel.plot(years.menopause.mean(), color=COLOURS[1], linewidth=2, label="Complete cases")
    for name, colour in (
        ("Truncated Weibull", COLOURS[4]),
        ("Bounded copula", COLOURS[2]),
        ("Censored fit", COLOURS[0]),
    ):
        ages = data.menopause.copy()
        ages.iloc[imputed[name].rows] = imputed[name].values.mean(axis=0)
        panel.plot(
            ages.groupby(data.birth).mean(),
            color=colour,
            linewidth=2,
            label=f"Imputed: {name[0].lower()}{name[1:]}",
        )
    panel.set(xlabel="Year of birth", ylabel="Mean age at menopause (synthetic cohort)")
    panel.set_title("Dropping women who have not reached menopause turns a rise into a fall", loc="left")
    panel.legend(frameon=False, loc="lower left")
    return figure


def _plot_effects(fits: Mapping[str, Any], cohort: ScreeningCohort) -> Figure:
    """Plot the paper's figures 7 to 10, one in each row, and then the censored fit. Dashed lines are the truth."""
    from matplotlib.collections import PolyCollection

    figure, axes = create_panels(4 * len(fits), columns=4, size=(3.3, 2.2))
    grid = np.reshape(np.array(axes, dtype=object), (-1, 4))
    for row, (name, fit) in zip(grid, fits.items(), strict=True):
        tables = {term: fit.effect(term) for term in (*CURVES, "muni")}
        tables = {
            term: effect if isinstance(effect, pd.DataFrame) else effect.tidy()
            for term, effect in tables.items()
        }
        for panel, top, (term, label) in zip(row, grid[0], CURVES.items(), strict=False):
            table = tables[term]
            x = tables[term][term]
            # Each curve is centred on the women that it was fitted to.
            uses_all_rows = name not in ("Complete cases", "Copula model")
            centre = (cohort.data if uses_all_rows else cohort.data.dropna())[term].mean()
            panel.fill_between(x, table["lower"], table["upper"], color=COLOURS[0], alpha=0.25, linewidth=0)
            panel.plot(x, table["estimate"], color=COLOURS[0])
            panel.plot(x, cohort.truth[term] * (x - centre), "--", color="black", linewidth=1, label="Truth")
            panel.set_xlabel(label)
            if panel is not top:
                panel.sharey(top)
        row[0].set_title(name, loc="left", fontweight="bold")
        row[0].set_ylabel("Effect (years)")
        shapes = [cohort.geometry[area] for area in tables["muni"]["muni"]]
        areas = PolyCollection(shapes, array=tables["muni"]["estimate"], cmap="RdBu_r", clim=(-0.6, 0.6))
        row[3].add_collection(areas)
        row[3].autoscale_view()
        row[3].set(aspect="equal", title="Municipality")
        row[3].set_axis_off()
    grid[0, 0].autoscale()
    grid[0, 0].legend(frameon=False)
    figure.colorbar(areas, ax=list(grid[:, 3]), label="Effect (years)", shrink=0.3)
    return figure


def _plot_imputed_ages(data: pd.DataFrame, imputed: Mapping[str, Any]) -> Figure:
    """Plot the distributions of the imputed and true ages, as in the paper's figures 6 and 11."""
    figure, (left, right) = create_panels(2, size=(5.5, 4.0))
    true = data.menopause_true[data.menopause.isna()].to_numpy()
    edges = list(range(42, 68))
    left.hist(true, edges, density=True, color="0.8", label="True ages")
    for name, colour in (
        ("Truncated Weibull", COLOURS[4]),
        ("Unbounded copula", COLOURS[2]),
        ("Censored fit", COLOURS[0]),
    ):
        left.hist(
            imputed[name].values.ravel(),
            edges,
            density=True,
            histtype="step",
            color=colour,
            lw=1.5,
            label=name,
        )
    left.set(xlabel="Age at menopause, where it is missing", ylabel="Density")
    left.legend(frameon=False, loc="upper right")
    ages = {name: imputations.values[0] for name, imputations in imputed.items()} | {"True ages": true}
    right.boxplot(list(ages.values()), showfliers=False, medianprops={"color": COLOURS[1]})
    right.set_xticks(range(1, len(ages) + 1), [name.replace(" ", "\n") for name in ages])
    right.set_ylabel("Age at menopause")
    return figure
