"""The report's methods paragraph, worded for a paper."""

from typing import Any

import numpy as np

from epiknot.report.content import ReportContent
from epiknot.trend.censored_counts import count_censored_rows
from epiknot.trend.methods.joinpoint import compute_event_counts
from epiknot.trend.poisson_weights import SMALL_COUNT
from epiknot.trend.settings import OKLS_TESTS, SegmentedSettings

_VARIANCE_DESCRIPTIONS = {
    "constant": "by least squares, assuming constant variance",
    "se": "by least squares, weighted by the inverse of each observation's variance",
    "poisson": "by least squares, weighted by the inverse of the Poisson variance",
    "nci_poisson": "by least squares, weighted by the inverse of the Poisson variance",
}
_FAMILIES = {"poisson": "Poisson", "quasipoisson": "quasi-Poisson", "negative_binomial": "negative binomial"}
_SELECTION_DESCRIPTIONS = {
    "wbic": "the weighted Bayesian information criterion (Kim et al. 2023)",
    "bic": "the Bayesian information criterion (BIC)",
    "bic3": "the Bayesian information criterion with a penalty of three parameters for each {0.knot_name} (BIC3)",
    "permutation": "sequential tests of {0.permutations:,} permutations, at an overall level of {0.alpha:g}",
    "davies": "sequential Davies tests, each at a level of {0.alpha:g}",
    "score": "sequential score tests, each at a level of {0.alpha:g}",
}
_OKLS_SELECTION_DESCRIPTIONS = {
    "permutation": "backward elimination, with tests at a level of {0.alpha:g} that were calibrated on "
    "{0.permutations:,} resampled series",
    "wald": "backward elimination, with Wald tests at a level of {0.alpha:g} divided by the number of knots",
}


_REFERENCES = {
    "Clegg et al. 2009": "Estimating average annual per cent change in trend analysis. Statistics in Medicine.",
    "Kim et al. 2000": "Permutation tests for joinpoint regression with applications to cancer rates. "
    "Statistics in Medicine.",
    "Kim et al. 2017": "Improved confidence interval for average annual percent change in trend analysis. "
    "Statistics in Medicine.",
    "Kim et al. 2023": "Data-driven choice of a model selection method in joinpoint regression. "
    "Journal of Applied Statistics.",
    "Muggeo 2003": "Estimating regression models with unknown break-points. Statistics in Medicine.",
}


def list_references(text: str) -> list[str]:
    """Return the references that ``text`` cites."""
    return [f"{citation}. {work}" for citation, work in _REFERENCES.items() if citation in text]


def build_methods_paragraph(content: ReportContent, version: str) -> str:
    sentences = [
        *_describe_data(content),
        *_describe_model(content),
        *_describe_overdispersion(content),
        _describe_selection(content),
    ]
    sentences += [*_describe_nuisance(content), *_describe_results(content)]
    return " ".join([*sentences, f"Analyses used epiknot {version}."])


def _describe_data(content: ReportContent) -> list[str]:
    sentences = []
    if content.kind == "GBD":
        sentences.append("Data came from the Global Burden of Disease study.")
    elif name := content.source.get("Dataset") or content.source.get("Database"):
        sentences.append(f"Data came from {content.kind} ({name}).")
    if content.subject:
        sentences.append(f"The rows used were those of {content.subject_description}.")
    if "Standard errors" in content.source and "se" in content.columns:
        sentences.append(f"Standard errors were taken as {content.source['Standard errors']}.")
    if "Unreliable rates" in content.source:
        sentences.append(f"Rates that were flagged as unreliable were {content.source['Unreliable rates']}.")
    if censored_count := count_censored_rows(content.fit.state.rows):
        sentences.append(
            f"Suppressed counts ({censored_count:,}) were treated as interval-censored, and their series were fitted "
            "by maximising the censored likelihood of the counts."
        )
    if content.rates is not None:
        ages = content.age_ranges
        sentences.append(
            f"Rates per {content.per:,.10g}{'' if ages == '0+' else f' at ages {ages}'} were standardised directly "
            f"to {content.standard}, with standard errors that treat the counts as Poisson."
        )
    sentences += content.method_notes
    if omitted := sum(content.fit.omitted.values()):
        noun_phrase = (
            "observation with a missing value was"
            if omitted == 1
            else "observations with missing values were"
        )
        sentences.append(f"In all, {omitted:,} {noun_phrase} left out.")
    return sentences


def _is_weighted(content: ReportContent) -> bool:
    return bool((content.fit.state.rows.sqrt_weight != 1).any())


def _describe_model(content: ReportContent) -> list[str]:
    state = content.fit.state
    settings: Any = content.settings
    first, last = (
        settings.axis.format_value(state.rows.x.min()),
        settings.axis.format_value(state.rows.x.max()),
    )
    by = f", separately by {_join_names(content.by)}," if content.by else ""
    response = content.response if content.rates is None else "the standardised rate"
    scale = {"log": "log-linear", "identity": "linear", "logit": "logit-linear"}[settings.link]
    opening = f"Trends in {response} from {first} to {last} were estimated{by} with"
    if isinstance(settings, SegmentedSettings):
        return _describe_segmented_model(content, settings, opening, scale)
    sentences = [
        f"{opening} joinpoint regression (Kim et al. 2000). Connected {scale} segments were fitted "
        f"{_VARIANCE_DESCRIPTIONS[settings.variance]}."
    ]
    if settings.preset == "nci":
        sentences.append(
            "Settings that were not specified followed the defaults and conventions of the US National Cancer "
            "Institute's Joinpoint Regression Program."
        )
    if not settings.fixed_knots:
        sentences.append(
            f"Joinpoints were placed by an exact search of the observed values"
            f"{f' and {settings.grid_points} points between each pair' if settings.grid_points else ''}, "
            f"with at least {settings.min_from_end} observations from a joinpoint to either end and "
            f"{settings.min_between} between two."
        )
    counts = compute_event_counts(state)
    if settings.variance == "poisson" and settings.rho == 0 and (np.round(counts) < SMALL_COUNT).any():
        sentences.append(
            f"In series with a count under {SMALL_COUNT}, the bias of weighting by counts was corrected."
        )
    if settings.variance == "nci_poisson" and (counts < 0.75).any():
        sentences.append("Counts of zero were taken as 0.5.")
    if settings.rho != 0:
        size = "estimated from the data" if settings.rho is None else f"of {settings.rho:g}"
        sentences.append(f"Errors had a first-order autocorrelation {size}.")
        if _is_weighted(content) and not settings.uses_nci_correlation:
            sentences.append("The variances behind the weights were evaluated at running means.")
    if settings.jump is not None:
        sentences.append(f"The level was allowed to shift at {settings.axis.format_value(settings.jump)}.")
    return sentences


def _describe_segmented_model(
    content: ReportContent, settings: SegmentedSettings, opening: str, scale: str
) -> list[str]:
    covariate_names = list(settings.covariate_names)
    is_okls = settings.selection in OKLS_TESTS
    name = "optimal knots for linear splines (OKLS)" if is_okls else "segmented regression (Muggeo 2003)"
    model = f"{'weighted ' if _is_weighted(content) else ''}{_FAMILIES.get(settings.family, settings.family)} model"
    if settings.exposure is not None and settings.family != "binomial":
        model += f" with the log of {settings.exposure} as an offset"
    column_names = [content.columns[role] for role in ("covariate", "factor") if role in content.columns]
    sentences = [
        f"{opening} {name}. Connected {scale} segments were fitted in a {model}"
        + (f", adjusted for {_join_names(column_names or covariate_names)}." if covariate_names else ".")
    ]
    if not settings.fixed_knots:
        sentences.append(
            f"{settings.knot_name.capitalize()}s could lie anywhere that left each segment at least "
            f"{settings.min_points} values of {settings.axis.name}."
        )
    if settings.grouped:
        description = (
            "a random intercept" if settings.family == "normal" else "cluster-robust standard errors"
        )
        sentences.append(f"Repeated measures were allowed for by {description}.")
    return sentences


def _describe_selection(content: ReportContent) -> str:
    settings: Any = content.settings
    if settings.fixed_knots:
        subject = (
            f"{settings.knot_name}s were" if len(settings.fixed_knots) > 1 else f"{settings.knot_name} was"
        )
        locations = _join_names(list(map(settings.axis.format_value, settings.fixed_knots)))
        return f"The {subject} fixed in advance at {locations}."
    if settings.min_knots == settings.max_knots:
        return f"The number of {settings.knot_name}s was fixed at {settings.min_knots}."
    max_knot_count = content.fit.state.models.n_knots.max()
    rule = (
        _SELECTION_DESCRIPTIONS
        | (_OKLS_SELECTION_DESCRIPTIONS if isinstance(settings, SegmentedSettings) else {})
    )[settings.selection].format(settings)
    return (
        f"The number of {settings.knot_name}s, from {settings.min_knots} to at most {max_knot_count}, "
        f"was chosen by {rule}."
    )


def _describe_overdispersion(content: ReportContent) -> list[str]:
    if not (count := int((content.fit.state.overdispersion > 0).sum())):
        return []
    scope = "" if content.series_count == 1 else f" of {count:,} series"
    return [
        f"The weights{scope} allowed for an estimated extra-Poisson variance, proportional to the squared mean."
    ]


def _describe_nuisance(content: ReportContent) -> list[str]:
    name = content.settings.nuisance_name
    if name not in content.nuisance_descriptions:
        return []
    estimates = content.nuisance[name]
    subject = f"{content.nuisance_descriptions[name]} ({name})"
    if content.series_count == 1:
        return [f"The estimate of {subject} was {estimates.iloc[0]:.3g}."]
    return [f"Estimates of {subject} ranged from {estimates.min():.3g} to {estimates.max():.3g}."]


def _describe_results(content: ReportContent) -> list[str]:
    settings: Any = content.settings
    if settings.link == "log":
        reported = (
            "Each segment is described by its annual percent change (APC), and each period by the average annual "
            "percent change (AAPC; Clegg et al. 2009)."
        )
    else:
        reported = "Each segment is described by its slope, and each period by the average slope."
    if content.ci == "averaged":
        return [reported, *_describe_averaging(content)]
    if content.ci == "empirical" and isinstance(settings, SegmentedSettings):
        description = f"come from {settings.resamples:,} simulated data sets"
        if not settings.fixed_knots:
            description += f", with the {settings.knot_name}s placed again in each"
    elif content.ci == "empirical":
        description = (
            f"come from the empirical quantile method with {settings.resamples:,} resamples (Kim et al. 2017)"
        )
    else:
        description = "are parametric"
    return [
        reported,
        f"The {100 * content.level:g}% confidence intervals (CI) and two-sided p-values {description}.",
    ]


def _describe_averaging(content: ReportContent) -> list[str]:
    settings: Any = content.settings
    unknowns = ["the coefficients"]
    if not settings.fixed_knots and settings.max_knots != 0:
        is_count_fixed = settings.min_knots == settings.max_knots
        unknowns.append(f"the {'locations' if is_count_fixed else 'number and locations'} of the joinpoints")
    if settings.fixed_rho is None:
        unknowns.append("the first-order autocorrelation of the errors")
    sentences = [
        f"The {100 * content.level:g}% credible intervals (CI) and two-sided p-values come from "
        f"{settings.resamples:,} posterior draws of a Bayesian model that averages over {_join_names(unknowns)}."
    ]
    if content.averages["is_averaged"].any():
        sentences.append(
            "Where the fitted line's average change lay outside its 95% interval, the posterior median is reported."
        )
    return sentences


def _join_names(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
