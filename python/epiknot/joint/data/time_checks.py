"""Checks for visits and ``Surv()`` on different time scales, and for covariates that are a function of time."""

from typing import Any

import numpy as np

from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.covariate_history import flag_first_rows
from epiknot.joint.data.specification import JointSpec
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import sort_indices

# Fractions of the follow-up measurements after exit, which is common after an event but rare after censoring.
_MAX_LATE_FRACTION, _MAX_LATE_FRACTION_CENSORED = 0.75, 0.25
_MIN_SAMPLE_SIZE = 20
_MAX_EARLY_FRACTION = 0.9
# The minimum fraction of follow-up that the visits span. Visits in years with follow-up in months span 1/12.
_MIN_COVERAGE = 1 / 8
_MAX_UNMEASURED_FRACTION = 0.05
_RATE_TOLERANCE = 0.05


def check_time_scales(
    spec: JointSpec,
    person: IndexArray,
    time: FloatArray,
    entry: FloatArray,
    exit: FloatArray,
    cause: IndexArray,
) -> None:
    """Raise ``DataError`` if the measurements at ``person`` and ``time`` are inconsistent with the follow-up."""
    order = sort_indices(time, person)
    event = spec.events[0]
    person, time = person[order], time[order]
    first = flag_first_rows(person)
    late = is_after(time, exit[person])
    if not len(time):
        return

    def raise_error(symptom: str, remedy: str) -> None:
        raise DataError(
            f"{symptom}: {spec.time!r} runs from {time.min():.4g} to {time.max():.4g}, and {event.exit!r} from "
            f"{exit.min():.4g} to {exit.max():.4g}. {remedy}. If the times are right, pass check_times=False."
        )

    one_scale = "Give the visits and Surv() one unit and one origin"
    for mask, max_fraction in (
        (~first, _MAX_LATE_FRACTION),
        (~first & (cause[person] == 0), _MAX_LATE_FRACTION_CENSORED),
    ):
        if late.all() or (mask.sum() >= _MIN_SAMPLE_SIZE and late[mask].mean() > max_fraction):
            raise_error(
                f"{late.sum():,} of {len(late):,} measurements come after the person's exit", one_scale
            )
    last = np.roll(first, -1)
    if any(
        association.kind != "random" for each in spec.events for association in each.associations.values()
    ):
        if np.mean(time < entry[person] - 1e-3 * np.ptp(time)) > _MAX_EARLY_FRACTION:
            raise_error("Nearly every measurement comes before the person's entry", one_scale)
        covered_span = np.quantile((time - entry[person])[last], 0.95)
        if not first.all() and covered_span < _MIN_COVERAGE * np.quantile(exit - entry, 0.75):
            raise_error("The measurements cover only the very start of follow-up", one_scale)
    first_visit_time = np.median(time[first])
    # Had people been at risk before their first visit, many would have left without one.
    if (
        event.entry is None
        and first_visit_time > np.median(exit) / 2
        and (first & ~late).sum() > (1 - _MAX_UNMEASURED_FRACTION) * len(exit)
    ):
        raise_error(
            f"People count as at risk from time 0, but are first seen at about {first_visit_time:.4g}",
            "If they had to be event-free to join, write Surv(entry, exit, event)",
        )


def raise_if_time_proxy(
    name: str, time_name: Any, values: FloatArray, person: IndexArray, time: FloatArray
) -> None:
    """Raise ``DataError`` for a covariate such as age or time squared, which would be constant between visits."""
    later = (np.diff(person) == 0) & (np.diff(time) > 0)
    rates = np.diff(values) / np.where(later, np.diff(time), np.nan)
    pairs = later[1:] & later[:-1] & ((rates[1:] != 0) | (rates[:-1] != 0))
    if pairs.sum() < _MIN_SAMPLE_SIZE:
        return
    is_linear = np.isclose(rates[1:][pairs], rates[:-1][pairs], rtol=_RATE_TOLERANCE, atol=0).all()
    order = sort_indices(time)
    steps = np.diff(values[order])
    tied = np.diff(time[order]) == 0
    is_monotone = (
        (rates[later] != 0).all() and not steps[tied].any() and ((steps >= 0).all() or (steps <= 0).all())
    )
    if is_linear or is_monotone:
        raise DataError(
            f"Column {name!r} moves in step with {time_name!r}, but a column keeps its last value between and after "
            f"visits. Write it as a function of time, such as I(age_at_entry + {time_name}) or I({time_name}**2). "
            "If it describes the occasion, name it in hold=; if it does move in steps, pass check_times=False."
        )
