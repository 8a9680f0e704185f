"""The immutable record of a pattern-mixture sensitivity analysis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from epiknot.frames import FloatArray
from epiknot.joint.dropout.delta_imputation import Imputer
from epiknot.joint.dropout.refits import Scenario


@dataclass(frozen=True, eq=False)
class StudyState:
    """``labels`` is each person's pattern. ``imputed_values`` and ``scenarios`` are keyed by scenario name."""

    imputer: Imputer
    labels: pd.Series
    imputed_values: Mapping[Any, FloatArray]
    scenarios: Mapping[Any, Scenario]
    notes: tuple[str, ...]
