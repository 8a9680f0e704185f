"""The columns of the log hazard at people's time nodes, in the form that the kernel packs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from epiknot._core.joint import Hazards
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.cohort import Cohort
from epiknot.joint.data.covariate_history import expand_counts
from epiknot.joint.data.specification import AssociationTerm
from epiknot.joint.data.time_comparison import snap_times
from epiknot.joint.model.kernel_arguments import HazardBatch, HazardColumn, HazardPart
from epiknot.joint.model.quadrature import Nodes, build_time_nodes, repeat_cuts
from epiknot.joint.model.structure import ModelStructure
from epiknot.joint.model.time_design import TimeDesign

# The fixed columns and the kernel's random columns of a feature of the marker, each with its index.
type Feature = tuple[list[tuple[int, FloatArray]], list[tuple[int, FloatArray]]]

BEFORE_ENTRY, AT_RISK, EVENT, PATH = range(4)
_PEOPLE_PER_BATCH = 1024
_WEIBULL_POWER = 3


class _Breakpoints(NamedTuple):
    """The times at which some designs are not smooth: ``shared``, and ``individual`` from ``starts[i]``."""

    shared: FloatArray
    individual: FloatArray
    starts: IndexArray

    def get_cuts(self, person: IndexArray, lag: float = 0.0) -> list[tuple[IndexArray, FloatArray]]:
        """Return the cuts, ``lag`` after each breakpoint, with their indices in ``person``."""
        cuts = [repeat_cuts(len(person), self.shared + lag)]
        if len(self.individual):
            index, offset = expand_counts(self.starts[person + 1] - self.starts[person])
            cuts.append((index, self.individual[self.starts[person[index]] + offset] + lag))
        return cuts


class HazardDesignBuilder:
    """A model's designs, bound to a cohort's covariates, with the level of the rules in time.

    ``last_time`` is the latest time at which they are evaluated, if that is after follow-up.
    """

    def __init__(
        self, model: ModelStructure, cohort: Cohort, level: int = 0, last_time: float = -np.inf
    ) -> None:
        self.model, self.cohort, self.level = model, cohort, level
        self._time_range = (
            min(model.earliest, float(cohort.people.entry.min())),
            max(model.end, float(cohort.people.exit.max()), last_time),
        )
        self._marker_breakpoints = self._find_breakpoints([model.fixed, model.random], cohort.history.marker)
        self._hazard_breakpoints = [
            self._find_breakpoints([cause.design], cohort.history.hazard) for cause in model.causes
        ]
        self._fixed = model.fixed.bind(cohort.history.marker)
        self._random = model.random.bind(cohort.history.marker)
        self._designs = [cause.design.bind(cohort.history.hazard) for cause in model.causes]
        self.strata = [cause.encode_strata(cohort.people.table) for cause in model.causes]

    def _find_breakpoints(self, designs: list[TimeDesign], covariates: pd.DataFrame) -> _Breakpoints:
        shared = [time for design in designs for time in design.find_shared_breakpoints(*self._time_range)]
        individual = [
            each
            for design in designs
            for each in design.find_state_breakpoints(covariates, *self._time_range)
        ]
        states, times = _concat_cuts([repeat_cuts(0, []), *individual])
        order = np.argsort(states, kind="stable")
        starts = np.searchsorted(states[order], self.cohort.history.starts)
        return _Breakpoints(np.unique(shared), times[order], starts)

    def pack(
        self,
        build_extra_parts: Callable[[IndexArray], list[HazardPart]] | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> Hazards:
        """Pack the nodes up to exit, and the parts that ``build_extra_parts`` returns for each batch of people.

        With ``shard=(k, n)`` only every n-th batch from the k-th has a hazard.
        """

        def iter_batches() -> Iterator[HazardBatch]:
            for first in range(0, len(self.cohort.people), _PEOPLE_PER_BATCH):
                batch = np.arange(first, min(first + _PEOPLE_PER_BATCH, len(self.cohort.people)))
                in_shard = first // _PEOPLE_PER_BATCH % shard[1] == shard[0]
                yield HazardBatch(
                    len(batch),
                    self._build_follow_up_parts(batch)
                    + (build_extra_parts(batch) if build_extra_parts else [])
                    if in_shard
                    else [],
                )

        return Hazards(len(self.cohort.people), self.model.effect_count, iter_batches())

    def _build_follow_up_parts(self, batch: IndexArray) -> list[HazardPart]:
        model, people = self.model, self.cohort.people
        entry = people.entry[batch]
        exit = people.exit[batch]
        parts = []
        for cause_index, cause in enumerate(model.causes):
            # Without an association, left truncation does not select on the random effects, and the terms before
            # entry cancel.
            if model.marginal and cause.formula.associations and entry.max() > model.origin:
                nodes = self.build_nodes(
                    batch, np.full(len(batch), model.origin), entry, [cause_index], self.level
                )
                parts.append(self.build_part(BEFORE_ENTRY, cause_index, batch, nodes))
            parts.append(
                self.build_part(
                    AT_RISK,
                    cause_index,
                    batch,
                    self.build_nodes(batch, entry, exit, [cause_index], self.level),
                )
            )
            if (had_event := people.cause[batch] == cause_index + 1).any():
                columns = self.build_columns(cause_index, batch[had_event], exit[had_event])
                parts.append(HazardPart(EVENT, np.append(0, np.cumsum(had_event)), None, columns))
        return sorted(parts, key=lambda part: part.stage)

    def build_nodes(
        self, person: IndexArray, start: FloatArray, stop: FloatArray, causes: list[int], level: int
    ) -> Nodes:
        """Nodes from start to stop, in pieces within which these causes' hazards are smooth."""
        model = self.model
        selected = [self.model.causes[index] for index in causes]
        associations = [term for cause in selected for term in cause.formula.associations.values()]
        lags = {term.lag for term in associations} | {0.0}
        # An area has a kink when the start of its window passes a breakpoint.
        lags |= {term.lag + term.window for term in associations if term.window < np.inf}
        shared = [
            *(cut for cause in selected for cut in cause.baseline.get_jump_times()),
            *(model.earliest + x for x in lags),
        ]
        index, changes = self.cohort.history.get_change_times(person)
        cuts = [repeat_cuts(len(person), shared), *((index, changes + lag) for lag in lags)]
        cuts += [cut for lag in lags for cut in self._marker_breakpoints.get_cuts(person, lag)]
        cuts += [cut for cause in causes for cut in self._hazard_breakpoints[cause].get_cuts(person)]
        if selected[0].baseline.kind == "weibull":
            return build_time_nodes(
                np.maximum(start, 0), stop, _concat_cuts(cuts), level, model.end, _WEIBULL_POWER
            )
        return build_time_nodes(start, stop, _concat_cuts(cuts), level, model.end - model.origin)

    def build_part(self, stage: int, cause: int, person: IndexArray, nodes: Nodes) -> HazardPart:
        """One cause's hazard at these nodes."""
        columns = self.build_columns(cause, person[nodes.interval], nodes.time) if len(nodes.time) else []
        return HazardPart(stage, nodes.starts, np.log(nodes.weight), columns)

    def build_columns(self, cause_index: int, person: IndexArray, time: FloatArray) -> list[HazardColumn]:
        """The columns of one cause's log hazard."""
        model = self.model
        cause = self.model.causes[cause_index]
        slots = self.model.slots
        basis = cause.baseline.evaluate_basis(time)
        stratum = self.strata[cause_index][person]
        columns = []
        for code in np.flatnonzero(np.bincount(stratum)):
            stratum_basis = basis * (stratum == code) if len(cause.strata) > 1 else basis
            indices = cause.get_baseline_indices(int(code)).tolist()
            columns += [
                HazardColumn(0, slots[index, None], row)
                for index, row in zip(indices, stratum_basis, strict=True)
            ]
        state = self.cohort.history.find_state(person, time)
        shared = self._hazard_breakpoints[cause_index].shared
        design = dict(self._designs[cause_index].iter_columns(state, snap_times(time, shared)))
        associations = {
            association for association in cause.formula.associations.values() if association.kind != "random"
        }
        features = {
            association: self.build_feature(association, person, time) for association in associations
        }
        for index, coefficient in zip(
            cause.get_coefficient_indices().tolist(), cause.coefficients, strict=True
        ):
            weight = design[coefficient.column]
            slot = slots[index, None]
            if coefficient.association is None:
                columns.append(HazardColumn(0, slot, weight))
            elif coefficient.effect is not None:
                loadings = model.rotation[coefficient.effect]
                columns += [
                    HazardColumn(1 + effect, slot, loading * weight)
                    for effect, loading in enumerate(loadings)
                ]
            else:
                fixed, random = features[coefficient.association]
                columns += [
                    HazardColumn(0, slots[index, column], values * weight) for column, values in fixed
                ]
                columns += [HazardColumn(1 + effect, slot, values * weight) for effect, values in random]
        return columns

    def build_coefficient_columns(
        self, cause_index: int, person: IndexArray, parameters: FloatArray
    ) -> FloatArray:
        """What each of a cause's coefficients multiplies at these people's exits, by target, person and coefficient."""
        pairs = list(self.model.slots)
        indices = self.model.causes[cause_index].get_coefficient_indices()
        columns = np.zeros((1 + self.model.effect_count, len(person), len(indices)))
        for target, slot, values in self.build_columns(cause_index, person, self.cohort.people.exit[person]):
            first, second = pairs[slot]
            if first is not None and first in indices:
                columns[target, :, first - indices[0]] += values * (
                    1 if second is None else parameters[second]
                )
        return columns

    def build_feature(self, association: AssociationTerm, person: IndexArray, time: FloatArray) -> Feature:
        """The marker's value, slope or mean, ``association.lag`` before each time."""
        time = np.maximum(time - association.lag, self.model.earliest)
        if association.kind != "area":
            state = self.cohort.history.find_state(person, time, lag=association.lag)
            return self.build_marker_columns(
                state, time, slope=association.kind == "slope", lag=association.lag
            )
        model = self.model
        span = self.model.end - self.model.earliest
        start = np.maximum(time - association.window, model.earliest)
        knots = repeat_cuts(len(time), sorted({*model.fixed.get_knots(), *model.random.get_knots()}))
        cuts = _concat_cuts(
            [knots, *self._marker_breakpoints.get_cuts(person), self.cohort.history.get_change_times(person)]
        )
        # Each piece gets at least two nodes, which are exact for a spline.
        stop = np.maximum(time, start + 1e-9 * span)
        nodes = build_time_nodes(start, stop, cuts, self.level, 8 * span)
        weights = nodes.weight / np.add.reduceat(nodes.weight, nodes.starts[:-1])[nodes.interval]
        state = self.cohort.history.find_state(person[nodes.interval], nodes.time)

        def average_nodes(values: FloatArray) -> FloatArray:
            # About its first value, so that a constant stays exactly constant and is stored once.
            first = values[nodes.starts[:-1]]
            return first + np.add.reduceat(weights * (values - first[nodes.interval]), nodes.starts[:-1])

        fixed, random = self.build_marker_columns(state, nodes.time)
        return [(index, average_nodes(values)) for index, values in fixed], [
            (index, average_nodes(values)) for index, values in random
        ]

    def build_marker_columns(
        self, state: IndexArray, time: FloatArray, *, slope: bool = False, lag: float = 0.0
    ) -> Feature:
        """The columns of the marker's mean, or of its slope. ``lag`` was subtracted to compute ``time``."""
        time = snap_times(time, self._marker_breakpoints.shared, time + lag if lag else 0.0)
        user_columns = list(self._random.iter_columns(state, time, slope=slope))
        rotation = self.model.rotation
        random = []
        for effect in range(self.model.effect_count):
            if terms := [
                rotation[index, effect] * values for index, values in user_columns if index <= effect
            ]:
                random.append((effect, sum(terms[1:], terms[0])))
        return list(self._fixed.iter_columns(state, time, slope=slope)), random


def _concat_cuts(cuts: list[tuple[IndexArray, FloatArray]]) -> tuple[IndexArray, FloatArray]:
    return np.concatenate([cut[0] for cut in cuts]), np.concatenate([cut[1] for cut in cuts])
