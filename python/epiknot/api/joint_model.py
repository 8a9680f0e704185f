"""The call that fits a joint model."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from epiknot import frames
from epiknot.api.joint_fit import JointFit
from epiknot.errors import (
    OptionError,
)
from epiknot.joint.data.cohort import has_column
from epiknot.joint.data.specification import JointSpec, parse_spec
from epiknot.joint.data.tables import SourceTables, get_used_columns
from epiknot.joint.fitting import fit_request, warn_of_diagnostics, warn_of_outliers
from epiknot.joint.inference.adaptation import StoppingRule
from epiknot.joint.model.baseline import KINDS
from epiknot.joint.model.priors import JointPriors
from epiknot.joint.state import FitRequest
from epiknot.seeds import Rng, resolve_fit_seed
from epiknot.validation import validate_bool, validate_choice, validate_int


def joint_model(
    marker: str,
    event: str | Sequence[str],
    visits: Any,
    subjects: Any,
    *,
    id: Any,
    time: Any,
    random: str | None = None,
    method: str = "bayes",
    baseline: str = "spline",
    knots: int | Sequence[float] | None = None,
    truncation: str = "marginal",
    origin: float | None = None,
    censored: Any = None,
    hold: Mapping[str, Any] | None = None,
    keep: str | Sequence[Any] = (),
    check_times: bool = True,
    priors: JointPriors | None = None,
    chains: int = 4,
    ess: int = 400,
    max_draws: int | None = None,
    rng: Rng = None,
) -> JointFit:
    """Fit a linear mixed model of a marker jointly with the hazards of events that depend on it.

    Parameters
    ----------
    marker
        The fixed effects, such as ``"score ~ ns(age, df=3) + male"``.
    event
        ``"Surv(entry, exit, event) ~ male + value(lag=5) + slope(lag=5)"``; ``entry`` may be left out. The
        marker enters by ``value()``, ``slope()``, ``area()`` or ``random()``, which may interact with
        covariates, and ``strata(column)`` gives groups their own baselines. For competing risks, give a
        formula for each cause, or one whose event column has several causes.
    visits, subjects
        One row a visit and one row a person. A visit with a blank marker was planned but missed.
    id, time
        The column that names people in both tables, and the visits' time, on the scale of ``Surv()``.
    random
        One to five random effects, such as ``"~ 1"``. By default, an intercept and a slope in time.
    method
        ``"bayes"`` for posterior draws, or ``"ml"`` for maximum likelihood.
    baseline, knots
        ``"spline"`` (penalised, cubic), ``"weibull"`` or ``"piecewise"``, and the number of inner knots.
        A piecewise baseline also takes their times.
    truncation, origin
        Left truncation: ``"marginal"`` allows for the selection of random effects between ``origin`` and entry;
        ``"conditional"`` ignores it. ``origin`` is the first entry, or 0 for a Weibull baseline.
    censored
        The value of the event column that means no event, or a list of them, where that is ambiguous.
    hold
        Covariates of the occasion, and the values at which the hazard and predictions hold them. By default
        an indicator of the first visit is held at its later value; ``{}`` holds nothing.
    keep
        Columns that the model does not use but that a pickled fit must hold, such as the ``pattern=`` of
        :func:`pattern_mixture`. By default it holds none.
    check_times
        Whether to raise an error for visits that seem to be on another time scale than ``Surv()``, and for
        covariates that are a function of time.
    priors
        A :class:`JointPriors`. Maximum likelihood uses only its ``smoothing``.
    chains, ess, max_draws
        Sampling continues until every parameter has this bulk ESS and an R-hat of at most 1.01, or each chain
        has ``max_draws`` draws (by default 5,000, or more for a larger ``ess``).
    rng
        A seed or generator. The default seed is fixed.
    """
    if not isinstance(priors, JointPriors | None):
        raise OptionError(f"priors={priors!r} must be an epiknot.JointPriors.")
    bayes = validate_choice("method", method, ("bayes", "ml")) == "bayes"
    if not bayes and priors is not None and priors != JointPriors(smoothing=priors.smoothing):
        raise OptionError(
            "Maximum likelihood uses only the priors' smoothing. Use method='bayes' for the others."
        )
    chains = validate_int("chains", chains, 2, 64)
    ess = validate_int("ess", ess, 10, 10**6)
    draw_limit = (
        max(5000, 20 * ess // chains) if max_draws is None else validate_int("max_draws", max_draws, 20)
    )
    spec = parse_spec(marker, event, random, id, time, censored)
    request = FitRequest(
        spec,
        *_read_tables(spec, visits, subjects, keep),
        bayes=bayes,
        baseline=validate_choice("baseline", baseline, KINDS),
        knots=knots,
        marginal=validate_choice("truncation", truncation, ("marginal", "conditional")) == "marginal",
        origin=origin,
        hold=hold,
        check_times=validate_bool("check_times", check_times),
        priors=priors or JointPriors(),
        stopping_rule=StoppingRule(chains, ess, draw_limit),
        seed=resolve_fit_seed(rng),
        source=SourceTables.from_tables(visits, subjects),
    )
    state = fit_request(request)
    warn_of_outliers(state)
    warn_of_diagnostics(state, "The fit")
    return JointFit(state)


def _read_tables(spec: JointSpec, visits: Any, subjects: Any, keep: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    names = list(keep) if pd.api.types.is_list_like(keep) else [keep]
    visits = frames.as_frame(visits, "visits", [*get_used_columns(spec, "visits"), *names])
    subjects = frames.as_frame(subjects, "subjects", [*get_used_columns(spec, "subjects"), *names])
    for name in names:
        if not has_column(visits, name) and not has_column(subjects, name):
            raise OptionError(f"keep= names {name!r}, which is in neither table. Check its spelling.")
    return visits, subjects
