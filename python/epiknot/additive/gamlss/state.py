"""The frozen record of a GAMLSS fit, and the functions that create it."""

from dataclasses import dataclass, replace

import numpy as np

from epiknot._core import additive as kernels
from epiknot.additive.diagnostics import describe_unconverged_terms
from epiknot.additive.gamlss.problem import GamlssData, GamlssSpec, maximise_likelihood
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.scores import compute_row_scores
from epiknot.additive.source import SourceData
from epiknot.additive.state import AdditiveState, Refitter, build_state_fields
from epiknot.distributions.families import Family
from epiknot.errors import ConvergenceError
from epiknot.frames import FloatArray


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GamlssState(AdditiveState):
    """A fitted GAMLSS. The last ``censored_count`` of its rows are censored."""

    spec: GamlssSpec
    censored_count: int

    @property
    def family_label(self) -> str:
        """The family's name, with any rounding, floor and ceiling."""
        labels = [self.family.name]
        if self.outcome.is_rounded(self.family):
            labels.append("rounded to whole numbers")
        for name, limit in zip(("floor", "ceiling"), self.outcome.point_masses, strict=True):
            if np.isfinite(limit) and not (self.family.discrete and limit == 0):
                labels.append(f"{name} {limit:g}")
        return ", ".join(labels)

    @property
    def is_at_shape_limit(self) -> bool:
        """Whether a coefficient of sigma or nu diverges."""
        return any(part != "mu" for part, _ in self.divergent_terms)

    def restore_data(self) -> GamlssData:
        data = GamlssData(
            spec=self.spec,
            frame=self.frame,
            outcome=self.outcome,
            covariates=self.covariates,
            rows=self.rows["mu"],
            omitted=dict(self.omitted),
            censored_count=self.censored_count,
        )
        data.reuse_predictors(self.predictors)
        return data

    def create_refitter(self) -> Refitter:
        model = self.restore_data().get_model(self.family)
        response = self.outcome.build_response(self.family, self.rows["mu"])
        start = self.estimates.coefficients.tolist()
        log_smoothing = self.estimates.log_smoothing.tolist()

        def refit(weights: FloatArray) -> PenalisedEstimates:
            return PenalisedEstimates.from_kernel(
                kernels.fit_gamlss(model, replace(response, weights=weights), log_smoothing, start)
            )

        return refit


def fit_gamlss(data: GamlssData, family: Family, source: SourceData, sigma: str = "") -> GamlssState:
    """Fit ``family`` to ``data``. A non-empty ``sigma`` overrides the specification's formula."""
    return build_gamlss_state(data, family, source, sigma, maximise_likelihood(data, family, sigma))


def build_gamlss_state(
    data: GamlssData, family: Family, source: SourceData, sigma: str, estimates: PenalisedEstimates
) -> GamlssState:
    """Return the state of the optimiser's ``estimates``, or raise ``ConvergenceError`` if they did not converge."""
    fields = build_state_fields(
        data,
        family,
        data.get_predictors(family, sigma),
        estimates,
        response_sd=data.response_sd,
        compute_scores=lambda eta: compute_row_scores(data.outcome.build_response(family, data.rows), eta),
    )
    ceiling = data.outcome.point_masses[1]
    spec = data.spec.copy(sigma=sigma or data.spec.sigma, required=tuple(data.covariates))
    state = GamlssState(
        **fields,
        source=source,
        spec=spec,
        censored_count=data.censored_count,
        trials=ceiling if family.name == "binomial" and np.isfinite(ceiling) else spec.trials,
    )
    if not estimates.converged:
        raise ConvergenceError(
            f"The {family.name} fit of {data.outcome.name} did not converge in {estimates.iterations} iterations"
            f"{describe_unconverged_terms(state)}. Either some rows can be fitted exactly, or the family "
            "is misspecified. Simplify the formulas, or try another family."
        )
    return state
