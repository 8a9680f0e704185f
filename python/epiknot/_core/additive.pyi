from collections.abc import Sequence
from typing import Protocol, TypedDict, type_check_only

import numpy as np
from numpy.typing import NDArray

type _Floats = NDArray[np.float64]
type _Indices = NDArray[np.int64]
type _Codes = NDArray[np.uint32]

@type_check_only
class PenaltyInput(Protocol):
    @property
    def rows(self) -> _Indices: ...
    @property
    def columns(self) -> _Indices: ...
    @property
    def values(self) -> _Floats: ...
    @property
    def rank(self) -> int: ...

@type_check_only
class BlockInput(Protocol):
    @property
    def codes(self) -> _Codes: ...
    @property
    def starts(self) -> _Codes: ...
    @property
    def values(self) -> _Floats: ...
    @property
    def columns(self) -> int: ...
    @property
    def transform(self) -> _Floats | None: ...
    @property
    def penalties(self) -> Sequence[PenaltyInput]: ...

@type_check_only
class PredictorInput(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def blocks(self) -> Sequence[BlockInput]: ...
    @property
    def offset(self) -> _Floats | None: ...

@type_check_only
class ResponseInput(Protocol):
    @property
    def kernel(self) -> str: ...
    @property
    def y(self) -> _Floats: ...
    @property
    def trials(self) -> _Floats | None: ...
    @property
    def weights(self) -> _Floats | None: ...
    @property
    def censoring(self) -> tuple[_Floats, _Floats] | None: ...
    @property
    def truncation(self) -> tuple[_Floats, _Floats] | None: ...

@type_check_only
class PrecisionInput(Protocol):
    @property
    def permutation(self) -> _Indices: ...
    @property
    def first_columns(self) -> _Indices: ...
    @property
    def values(self) -> _Floats: ...

@type_check_only
class PrecisionOutput(TypedDict):
    permutation: _Indices
    first_columns: _Indices
    values: _Floats

@type_check_only
class FitOutput(TypedDict):
    coefficients: _Floats
    log_smoothing: _Floats
    penalised_edf: _Floats
    next_step: _Floats
    loglik: float
    penalised_loglik: float
    score: float
    edf: float
    converged: bool
    iterations: int
    precision: PrecisionOutput

class Jets:
    value: _Floats
    gradient: _Floats
    hessian: _Floats

class LogTails:
    lower: Jets
    upper: Jets

class KeyCodes:
    codes: _Codes
    first_rows: _Indices
    counts: _Indices

class SplineRows:
    starts: _Codes
    values: _Floats

class Model:
    def __init__(self, predictors: Sequence[PredictorInput]) -> None: ...
    def find_collinear(self) -> list[int]: ...

class Posterior:
    def __init__(self, precision: PrecisionInput) -> None: ...
    def add_precision(self, rows: _Indices, columns: _Indices, values: _Floats) -> Posterior: ...
    def get_covariances(self, rows: _Indices, columns: _Indices) -> _Floats: ...
    def solve(self, vector: _Floats) -> _Floats: ...
    def unwhiten(self, white: _Floats) -> _Floats: ...

def fit_gamlss(
    model: Model, response: ResponseInput, log_smoothing: Sequence[float], start: Sequence[float] | None
) -> FitOutput: ...
def compute_penalised_loglik(
    model: Model, response: ResponseInput, coefficients: _Floats, log_smoothing: Sequence[float]
) -> float: ...
def compute_row_covariances(
    predictors: Sequence[PredictorInput], first_coefficients: Sequence[int], covariance: Posterior | _Floats
) -> _Floats: ...
def evaluate_log_density(
    kernel: str, y: _Floats, eta: Sequence[_Floats], trials: _Floats | None, *, derivatives: bool = False
) -> Jets: ...
def evaluate_log_tails(
    kernel: str, y: _Floats, eta: Sequence[_Floats], trials: _Floats | None, *, derivatives: bool = False
) -> LogTails: ...
def compute_quantile_gradient(kernel: str, quantiles: _Floats, eta: Sequence[_Floats]) -> _Floats: ...
def factorise_keys(keys: NDArray[np.uint64]) -> KeyCodes: ...
def evaluate_splines(x: _Floats, limits: tuple[float, float], interval_count: int) -> SplineRows: ...
def compute_column_norms(starts: _Codes, values: _Floats, counts: _Floats, column_count: int) -> _Floats: ...
