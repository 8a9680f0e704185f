"""Families ranked by AIC on the same rows."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from epiknot.additive.gamlss.candidates import rank_families
from epiknot.additive.gamlss.problem import GamlssSpec
from epiknot.api.gamlss import GamlssFit
from epiknot.api.model_comparison import ModelComparison
from epiknot.distributions.families import get_family
from epiknot.errors import OptionError
from epiknot.imputation.outcome import prepare_comparison
from epiknot.summary import Summary, describe_omitted_rows


def compare_families(
    formula: str,
    data: Any,
    families: str | Sequence[str] | None = None,
    *,
    sigma: str | Sequence[str] = "~ 1",
    nu: str = "~ 1",
    neighbours: Any = None,
    weights: Any = None,
    sampling_weights: Any = None,
    trials: Any = None,
    lower: Any = None,
    upper: Any = None,
    truncate_lower: Any = None,
    truncate_upper: Any = None,
    likelihood: str = "censored",
    executor: Executor | None = None,
) -> FamilyComparison:
    """Fit several families to the same rows, and rank them by AIC in a :class:`FamilyComparison`.

    A fit that fails is listed with its reason.

    Parameters
    ----------
    formula, data, nu, neighbours, weights, sampling_weights, trials
        As in :func:`gamlss`. With sampling weights, the ranking is by the design-based AIC.
    lower, upper, truncate_lower, truncate_upper, likelihood
        As in :func:`gamlss`.
    families
        By default, all that could have given the observed values.
    sigma
        One formula, or several to try with each family that has a sigma.
    executor
        Where to run the fits; by default here, one after another on every thread.
    """
    spec = GamlssSpec.from_arguments(locals(), sigma="~ 1")
    ranking = rank_families(*prepare_comparison(spec, data, families, sigma), executor)
    return FamilyComparison(tuple(map(GamlssFit, ranking.states)), ranking.table)


@dataclass(frozen=True, eq=False, repr=False)
class FamilyComparison(ModelComparison[GamlssFit]):
    """Fits ranked by AIC, as :func:`epiknot.compare_families` returns them. Index by a family for its best.

    Attributes
    ----------
    fits, best
        The fits that succeeded, in order of AIC, and the first of them.
    omitted
        How many rows were left out of every fit for each reason.
    """

    def __getitem__(self, family: str) -> GamlssFit:
        name = get_family(family).name
        for fit in self.fits:
            if fit.family == name:
                return fit
        raise OptionError(
            f"The comparison has no fit of the {name} family. See tidy() for those that it has."
        )

    def _get_labels(self) -> list[str]:
        several = self._table["sigma"].replace("", np.nan).nunique() > 1
        return [
            f"{family}, sigma {sigma}" if several and sigma else family
            for family, sigma in self._table[["family", "sigma"]].to_numpy()
        ]

    def summary(self) -> Summary:
        """The ranking, and why any fit failed."""
        labels = self._get_labels()
        has_one_sigma = labels == list(self._table["family"])
        table = self._table.drop(columns=["note", "sigma"] if has_one_sigma else ["note"])
        notes = [f"{label}: {note}" for label, note in zip(labels, self._table["note"], strict=True) if note]
        fields = {
            "mu": self.best.formulas["mu"],
            "Rows": f"{len(self.best.state.rows['mu']):,}",
            "Best": labels[0],
        }
        return Summary(
            "Families compared by AIC", fields, {"Fits": table}, notes + describe_omitted_rows(self.omitted)
        )
