"""Memory and the risk of dementia five years later, and whether dropout could explain the link.

This follows Gorbach and others (2025) on a synthetic cohort shaped like the Betula study.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from epiknot.api.joint_model import joint_model
from epiknot.api.pattern_mixture import pattern_mixture
from epiknot.datasets import ageing_cohort
from epiknot.summary import Summary

DELTAS: dict[str, Any] = {
    "none": 0,
    "-1 after 60": lambda visits: -1.0 * (visits.last_seen >= 60),
    "growing with age": lambda visits: -(((visits.age - 25) / 75) ** 3),
}


def build_example_subjects(visits: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the visits and subjects of four women with the cohort's mean score for their age.

    Each has four visits, starting at age 25, 40, 55 or 70.
    """
    ages = (np.array([25, 40, 55, 70])[:, None] + 5 * np.arange(4)).ravel()
    means = visits.groupby(5 * (visits["age"] / 5).round())["score"].mean().dropna()
    columns = {"id": np.repeat([1, 2, 3, 4], 4), "age": ages, "first": np.tile([1, 0, 0, 0], 4)}
    example_visits = pd.DataFrame(columns | {"score": np.interp(ages, means.index, means)})
    return example_visits, pd.DataFrame({"id": [1, 2, 3, 4], "male": 0, "education": 10.5, "birth_cohort": 0})


def run(out: Path, *, short: bool = True) -> None:
    """Print the tables and save the figures in ``out``. The short form has 5 imputations and no tipping point."""
    import matplotlib.pyplot as plt

    cohort = ageing_cohort(4331)
    print(cohort, end="\n\n")
    fit = joint_model(visits=cohort.visits, subjects=cohort.subjects, **cohort.model)
    table = cohort.truth.merge(fit.tidy()).drop(columns=["se", "ess", "rhat"])
    print(
        Summary("The joint model of the observed scores", {}, {"Estimates beside the truth": table}),
        end="\n\n",
    )
    study = pattern_mixture(fit, DELTAS, pattern="pattern", m=5 if short else 20, floor=0)
    print(study, end="\n\n")
    figures = {
        "patterns": study.plot("patterns"),
        "imputations": study.plot("imputations"),
        "forest": study.plot("forest"),
        "predictions": study.plot_predictions(*build_example_subjects(cohort.visits), times=95),
    }
    if not short:
        print(
            Summary("Prediction", {}, {"Accuracy": fit.accuracy(landmark=[70, 75, 80], horizon=5)}),
            end="\n\n",
        )
        point = study.tipping_point("slope", between=(0, -3), shape=lambda visits: visits.last_seen >= 60)
        print(point, end="\n\n")
        figures |= {"tipping_point": point.plot()} | {
            kind: fit.plot(kind) for kind in ("trace", "residuals", "baseline")
        }
    out.mkdir(parents=True, exist_ok=True)
    study.tidy().to_csv(out / "dementia_estimates.csv", index=False)
    for name, figure in figures.items():
        figure.savefig(out / f"dementia_{name}.png", dpi=120)
        plt.close(figure)
