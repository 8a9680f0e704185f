"""A model with its data and priors, from which the kernel's density is built."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from epiknot._core.joint import Density, Hazards
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.cohort import Cohort
from epiknot.joint.model.hazard_design import HazardDesignBuilder
from epiknot.joint.model.kernel_arguments import LinearPrior, MarkerVisits, Shear, Subsample, VariancePrior
from epiknot.joint.model.quadrature import QuadratureOrders, build_effect_rule
from epiknot.joint.model.structure import ModelStructure

_MAX_PEOPLE_UNSHARDED = 20_000
_SHARD_COUNT = 6


@dataclass(frozen=True)
class Measurements:
    """The visits that have a marker, with their fixed columns and the kernel's random columns."""

    indices: IndexArray
    person: IndexArray
    fixed: FloatArray
    random: FloatArray
    values: FloatArray

    @classmethod
    def from_cohort(
        cls, model: ModelStructure, cohort: Cohort, indices: IndexArray | None = None
    ) -> Measurements:
        """Return the cohort's visits at ``indices``; by default, those with an observed marker."""
        visits = cohort.visits
        indices = np.flatnonzero(~np.isnan(visits.marker)) if indices is None else indices
        fixed, random = (
            design.bind(visits.covariates.iloc[indices]).build_matrix(
                np.arange(len(indices)), visits.time[indices]
            )
            if len(indices)
            else np.empty((0, len(design.names)))
            for design in (model.fixed, model.random)
        )
        return cls(indices, visits.person[indices], fixed, random @ model.rotation, visits.marker[indices])


@dataclass(frozen=True)
class JointPosterior:
    """``reference_coefficients`` approximate the marker's coefficients, and ``gram_factor`` is R with R'R = X'X."""

    model: ModelStructure
    cohort: Cohort
    measurements: Measurements
    reference_coefficients: FloatArray
    gram_factor: FloatArray
    linear: tuple[LinearPrior, ...] = ()
    variances: VariancePrior | None = None
    shear: Shear | None = None
    _packed: dict[int, Hazards] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packed": {}}

    def get_hazards(self, level: int) -> Hazards:
        """Return the packed nodes, which are cached and shared with copies until :meth:`release`."""
        if (packed := self._packed.get(level)) is None:
            if len(self.cohort.people) > _MAX_PEOPLE_UNSHARDED:
                self.release()
            packed = self._packed[level] = HazardDesignBuilder(self.model, self.cohort, level).pack()
        return packed

    def release(self) -> None:
        """Free the packed nodes."""
        self._packed.clear()

    def build_density(
        self, orders: QuadratureOrders, hazards: Hazards | None = None, subsample: Subsample | None = None
    ) -> Density:
        """The posterior density; with no priors, the likelihood."""
        measurements = self.measurements
        residuals = measurements.values - measurements.fixed @ self.reference_coefficients
        return Density(
            hazards or self.get_hazards(orders.time),
            slots=list(self.model.slots),
            visits=MarkerVisits(
                measurements.person,
                measurements.fixed,
                measurements.random,
                residuals,
                self.reference_coefficients,
                self.gram_factor,
            ),
            rule=build_effect_rule(orders.principal, orders.orthogonal, self.model.effect_count),
            linear_priors=self.linear,
            variance_prior=self.variances,
            shear=self.shear,
            subsample=subsample,
        )

    def evaluate(self, orders: QuadratureOrders, positions: FloatArray, *, once: bool = False) -> FloatArray:
        """A row for each position: the log density, then its gradient.

        Nodes that are needed only ``once`` are packed one shard at a time in a large cohort, to save memory.
        """

        def evaluate_rows(hazards: Hazards | None) -> FloatArray:
            density = self.build_density(orders, hazards)
            return np.array([np.append(*density.evaluate(position)) for position in positions])

        people = len(self.cohort.people)
        if not once or people <= _MAX_PEOPLE_UNSHARDED:
            return evaluate_rows(None)
        builder = HazardDesignBuilder(self.model, self.cohort, orders.time)
        shards = range(_SHARD_COUNT)
        marker_only = evaluate_rows(Hazards(people, self.model.effect_count, []))
        return marker_only + sum(
            evaluate_rows(builder.pack(shard=(shard, _SHARD_COUNT))) - marker_only for shard in shards
        )

    def build_likelihood(self, orders: QuadratureOrders) -> Density:
        """The likelihood alone, in the model's parameters."""
        return replace(self, linear=(), variances=None, shear=None).build_density(orders)


def compute_parameters(density: Density, positions: FloatArray) -> FloatArray:
    """The model's parameters at the sampler's positions, which lie along the last axis."""
    return density.compute_parameters(
        np.ascontiguousarray(positions.reshape(-1, positions.shape[-1]))
    ).reshape(positions.shape)
