"""The frozen record of a selection model, and the functions that create and evaluate it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from epiknot.additive.diagnostics import describe_unconverged_terms
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.selection.dependence import Dependence
from epiknot.additive.selection.problem import (
    Candidate,
    LocalMaximum,
    SelectionData,
    SelectionSpec,
    maximise_likelihood,
)
from epiknot.additive.source import SourceData
from epiknot.additive.state import AdditiveState, Refitter, build_state_fields
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.families import get_family
from epiknot.errors import ConvergenceError
from epiknot.frames import FloatArray, IndexArray


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SelectionState(AdditiveState):
    """A fitted copula selection model."""

    spec: SelectionSpec
    candidate: Candidate
    dependence: Dependence
    partial_count: int
    """The number of observed rows that lack a covariate of the outcome."""

    @property
    def theta(self) -> float:
        return float(self.candidate.copula.theta(self.dependence.s))

    @property
    def tau(self) -> float:
        return float(self.candidate.copula.tau(self.dependence.s))

    @property
    def maxima(self) -> pd.DataFrame:
        """A new table of the local maxima, with the criteria on the scale of ``loglik`` and ``aic``."""
        maxima = self.dependence.maxima.copy()
        if self.has_sampling_weights:
            # The other maxima are given this one's mean design effect.
            maxima["loglik"] /= self.mean_weight
            maxima["aic"] = 2 * (maxima["edf"] * self.aic_penalty / self.edf - maxima["loglik"])
        return maxima

    @property
    def has_exclusion_restriction(self) -> bool:
        """Whether some covariate is in the predictor of selection and not in that of mu."""
        selection_columns, mu_columns = (
            set(design.find_used_columns([self.predictors[part].formula], self.frame))
            for part in ("selection", "mu")
        )
        return bool(selection_columns - mu_columns)

    def apply_inverse_link(self, part: str, eta: FloatArray) -> FloatArray:
        return self.candidate.copula.theta(eta) if part == "theta" else super().apply_inverse_link(part, eta)

    def restore_data(self) -> SelectionData:
        data = SelectionData(
            spec=self.spec,
            frame=self.frame,
            outcome=self.outcome,
            covariates=self.covariates,
            rows=self.rows["selection"],
            omitted=dict(self.omitted),
            observed_count=len(self.rows["mu"]),
            partial_count=self.partial_count,
        )
        data.reuse_predictors(self.predictors)
        return data

    def create_refitter(self) -> Refitter:
        data = self.restore_data()
        log_smoothing = self.estimates.log_smoothing.tolist()
        # Each refit searches for its own global maximum.
        return lambda weights: maximise_likelihood(data, self.candidate, weights, log_smoothing)[0]


def fit_selection(data: SelectionData, candidate: Candidate, source: SourceData) -> SelectionState:
    """Fit the margin and copula of ``candidate`` to ``data``."""
    return build_selection_state(data, candidate, source, *maximise_likelihood(data, candidate))


def refit_at_tau(state: SelectionState, data: SelectionData, tau: float) -> SelectionState:
    """Fit the same model with Kendall's tau fixed at ``tau``, mirroring a one-sided copula if necessary."""
    candidate = replace(
        state.candidate, copula=state.candidate.copula.orient_to_tau(tau), tau=tau, start_tau=None
    )
    return fit_selection(data, candidate, state.source)


def build_selection_state(
    data: SelectionData,
    candidate: Candidate,
    source: SourceData,
    estimates: PenalisedEstimates,
    other_maxima: Sequence[LocalMaximum],
) -> SelectionState:
    """Return the state of the optimiser's ``estimates``, or raise ``ConvergenceError`` if they did not converge."""
    copula = candidate.copula
    observed_rows = data.get_rows("mu")
    fields = build_state_fields(
        data,
        candidate.family,
        data.get_predictors(candidate.parts),
        estimates,
        response_sd=data.outcome.y[observed_rows].std(),
        compute_scores=partial(data.compute_row_scores, candidate),
        other_links={"selection": data.spec.link, "theta": copula.link},
    )
    estimates = fields["estimates"]
    if candidate.fixed_predictor is not None:
        dependence = Dependence.from_fixed_predictor(copula, candidate.fixed_predictor, estimates)
    else:
        weights = None if data.outcome.weights is None else data.outcome.weights[observed_rows]
        dependence = Dependence.from_estimates(
            copula, data.get_basis("theta"), fields["spans"]["theta"], estimates, other_maxima, weights
        )
    state = SelectionState(
        **fields,
        source=source,
        spec=data.spec.copy(),
        candidate=candidate,
        dependence=dependence,
        partial_count=data.partial_count,
    )
    if not estimates.converged:
        raise ConvergenceError(
            f"The selection model of {data.outcome.name}, with a {candidate.family.name} margin and the "
            f"{copula.name} copula, did not converge: it stopped near tau = {state.tau:.3f}"
            f"{describe_unconverged_terms(state)}. Simplify the formulas, or try another family or copula."
        )
    return state


def build_bases(state: SelectionState, rows: IndexArray) -> dict[str, Basis]:
    """Return the basis of each predictor on ``rows`` of the fit's frame."""
    names = design.find_used_columns(
        [predictor.formula for predictor in state.predictors.values()], state.frame
    )
    frame = design.take_rows(state.frame, names, rows)
    return {part: predictor.build_basis(frame) for part, predictor in state.predictors.items()}


def evaluate_predictors(
    state: SelectionState, bases: Mapping[str, Basis], coefficients: FloatArray
) -> tuple[FloatArray, FloatArray, Distribution]:
    """Return each row's log odds of being missing, copula predictor, and marginal outcome distribution."""
    eta = {part: basis.apply(coefficients[state.spans[part]]) for part, basis in bases.items()}
    selection = Distribution(get_family("binomial", state.links["selection"]), [eta["selection"]])
    log_missing, log_observed = selection.log_tails(0)
    s = eta["theta"] if "theta" in eta else np.full(len(log_observed), state.dependence.s)
    margin = Distribution(state.family, [eta[part] for part in state.family.parameters])
    return log_missing - log_observed, s, margin
