"""The formulas of a joint model, read but not yet applied to data."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from epiknot import formulas
from epiknot.errors import FormulaError, OptionError
from epiknot.formulas.names import replace_names
from epiknot.joint.data.expressions import get_function_names

type Terms = tuple[tuple[str, ...], ...]

_ASSOCIATION_OPTIONS = {"value": ("lag",), "slope": ("lag",), "area": ("lag", "window"), "random": ()}


@dataclass(frozen=True)
class AssociationTerm:
    """A feature of the marker that enters the hazard."""

    kind: str
    lag: float = 0.0
    window: float = math.inf


@dataclass(frozen=True)
class EventFormula:
    """One ``Surv(...) ~ ...``. ``associations`` maps each factor that is a feature of the marker to that feature."""

    entry: str | None
    exit: str
    status: str
    terms: Terms
    associations: Mapping[str, AssociationTerm]
    strata: tuple[str, ...]

    def get_covariates(self) -> list[str]:
        """The expressions that are read from the data."""
        return [factor for term in self.terms for factor in term if factor not in self.associations]


@dataclass(frozen=True)
class JointSpec:
    """The parsed formulas and the id, time and censoring arguments."""

    response: str
    fixed: Terms
    random: Terms
    events: tuple[EventFormula, ...]
    id: Any
    time: Any
    censored: Any

    def get_marker_expressions(self) -> list[str]:
        """The expressions in the fixed and random terms."""
        return [factor for term in self.fixed + self.random for factor in term]

    def get_response_columns(self, visits: Any) -> list[str]:
        """The columns that the response reads."""
        return formulas.find_columns([self.response], visits)

    def get_event_formula(self, cause: int) -> EventFormula:
        """The formula of a cause: its own, or the one that all share."""
        return self.events[min(cause, len(self.events) - 1)]


def parse_spec(marker: str, event: Any, random: str | None, id: Any, time: Any, censored: Any) -> JointSpec:
    """Parse the marker, event and random effects formulas."""
    if str(id) == str(time):
        raise OptionError(f"id= and time= are both {id!r}. Name the person's column and the visit's time.")
    random = f"~ {formulas.quote(time)}" if random is None else random
    for text in (marker, random):
        _raise_if_lme4_syntax(text, id)
    if isinstance(random, str):
        random = _remove_grouping(random, id)
    fixed = formulas.parse_formula(marker, response=True)
    effects = formulas.parse_formula(random, response=False)
    for formula in (fixed, effects):
        _raise_if_offset(formula)
        if not formula.terms:
            raise FormulaError(f"The formula {formula.text!r} has no terms. Keep at least the intercept.")
    texts = list(event) if isinstance(event, Sequence) and not isinstance(event, str) and event else [event]
    events = tuple(_parse_event_formula(text) for text in texts)
    if len({(each.entry, each.exit) for each in events}) > 1:
        raise FormulaError("Competing events share their follow-up. Give every Surv() the same times.")
    if len({each.status for each in events}) < len(events):
        raise FormulaError("Two formulas have the same event. Give each cause its own 0/1 column.")
    return JointSpec(str(fixed.response), fixed.terms, effects.terms, events, id, time, censored)


def _remove_grouping(random: str, id: Any) -> str:
    """Return nlme's ``~ age | id`` as ``~ age``."""
    grouping = rf"\|\s*{re.escape(formulas.quote(id))}\s*$"
    return re.sub(grouping, "", replace_names(random, formulas.quote))


def _raise_if_lme4_syntax(text: Any, id: Any) -> None:
    """Raise ``FormulaError`` for a random effects term in lme4's syntax, ``(age | id)``."""
    bar = rf"(?<![\w`])\(((?:[^()|]|\([^()]*\))*)\|\|?\s*{re.escape(formulas.quote(id))}\s*\)"
    if not isinstance(text, str):
        return
    # A bar inside a quoted column name is not lme4's.
    masked = replace_names(
        text, lambda name: formulas.quote("_" if "|" in name and name != str(id) else name)
    )
    if match := re.search(bar, masked):
        raise FormulaError(
            f"Take {match[0]} out of the formula, and write random='~ {match[1].strip()}'; id= names the people."
        )


def _raise_if_offset(formula: formulas.Formula) -> None:
    if formula.offsets:
        raise FormulaError(f"A joint model takes no offset(), but {formula.text!r} has one. Remove it.")


def _parse_event_formula(text: str) -> EventFormula:
    formula = formulas.parse_formula(text, response=True, specials=("strata",))
    _raise_if_offset(formula)
    outcome = formulas.as_call(str(formula.response))
    if not outcome or outcome.function != "Surv" or outcome.keywords or len(outcome.arguments) not in (2, 3):
        raise FormulaError(
            f"The event formula {text!r} must start with Surv(exit, event) or Surv(entry, exit, event)."
        )
    *entry, exit, status = outcome.arguments
    calls = [formulas.as_call(factor) for term in formula.terms for factor in term]
    associations = {
        call.label: _parse_association(call)
        for call in calls
        if call and call.function in _ASSOCIATION_OPTIONS
    }
    for term in formula.terms:
        if inside := [
            each
            for each in term
            if each not in associations and get_function_names(each) & _ASSOCIATION_OPTIONS.keys()
        ]:
            raise FormulaError(
                f"{inside[0]} transforms the marker, which enters the log hazard only linearly."
            )
        if sum(factor in associations for factor in term) > 1:
            raise FormulaError(
                f"{':'.join(term)} multiplies two features of the marker. A feature may interact only with "
                "covariates."
            )
    strata = tuple(argument for call in formula.specials for argument in call.arguments)
    # The baseline includes the intercept, even if the formula removes it.
    terms = ((), *filter(None, formula.terms))
    return EventFormula(entry[0] if entry else None, exit, status, terms, associations, strata)


def _parse_association(call: formulas.Call) -> AssociationTerm:
    allowed = _ASSOCIATION_OPTIONS[call.function]
    if call.arguments or any(name not in allowed for name, _ in call.keywords):
        options = f" It takes only {' and '.join(allowed)}." if allowed else ""
        raise FormulaError(
            f"Cannot read {call.label}. Write {call.function}(); the marker is implied.{options}"
        )
    settings = {}
    for name, text in call.keywords:
        try:
            settings[name] = float(ast.literal_eval(text))
        except ValueError, TypeError:
            settings[name] = math.nan
        if not (0 < settings[name] < math.inf or (name == "lag" and settings[name] == 0)):
            raise FormulaError(f"{name}={text} in {call.label} must be a positive number, in units of time.")
    return AssociationTerm(call.function, **settings)
