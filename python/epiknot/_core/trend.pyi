from typing import Literal, Protocol, TypedDict

from epiknot.frames import BoolArray, FloatArray, IndexArray

# The kernels read their arguments' attributes by name.
class SeriesRows(Protocol):
    @property
    def starts(self) -> IndexArray: ...
    @property
    def x(self) -> FloatArray: ...
    @property
    def response(self) -> FloatArray: ...
    @property
    def sqrt_weight(self) -> FloatArray: ...
    @property
    def count_bounds(self) -> FloatArray | None: ...
    @property
    def count_scale(self) -> FloatArray | None: ...
    @property
    def missing_information(self) -> FloatArray | None: ...
    @property
    def exposure(self) -> FloatArray | None: ...
    @property
    def offset(self) -> FloatArray | None: ...
    @property
    def covariates(self) -> FloatArray | None: ...
    @property
    def groups(self) -> IndexArray | None: ...
    @property
    def is_estimated(self) -> BoolArray | None: ...

class Settings(Protocol):
    @property
    def min_knots(self) -> int: ...
    @property
    def max_knots(self) -> int | None: ...
    @property
    def fixed_knots(self) -> tuple[float, ...]: ...
    @property
    def selection(self) -> str: ...
    @property
    def permutations(self) -> int: ...
    @property
    def alpha(self) -> float: ...
    @property
    def resamples(self) -> int: ...
    @property
    def seed(self) -> int: ...

class JoinpointSettings(Settings, Protocol):
    @property
    def link(self) -> str: ...
    @property
    def per(self) -> float: ...
    @property
    def min_from_end(self) -> int: ...
    @property
    def min_between(self) -> int: ...
    @property
    def grid_points(self) -> int: ...
    @property
    def jump(self) -> float | None: ...
    @property
    def rho(self) -> float | None: ...
    @property
    def fixed_rho(self) -> float | None: ...
    @property
    def variance(self) -> str: ...
    @property
    def uses_nci_correlation(self) -> bool: ...
    @property
    def slope_errors_omit_jump(self) -> bool: ...

class SegmentedSettings(Settings, Protocol):
    @property
    def family(self) -> str: ...
    @property
    def covariate_names(self) -> tuple[str, ...]: ...
    @property
    def min_points(self) -> int: ...
    @property
    def start(self) -> tuple[float, ...]: ...

class FitArrays(TypedDict):
    knots: FloatArray
    estimates: FloatArray
    covariance: FloatArray
    df: FloatArray
    deviance: FloatArray
    loglik: FloatArray
    dispersion: FloatArray
    nuisance: FloatArray
    min_distinct_x: IndexArray
    shared_variance_ratio: FloatArray
    random_slope_variance: FloatArray
    random_slope_covariance: FloatArray

class ModelArrays(TypedDict):
    series: IndexArray
    knots: FloatArray
    deviance: FloatArray
    bic: FloatArray
    bic3: FloatArray
    weight: FloatArray

class TestArrays(TypedDict):
    series: IndexArray
    null_knots: IndexArray
    alternative_knots: IndexArray
    statistic: FloatArray
    p_value: FloatArray
    level: FloatArray

class Failure(TypedDict):
    series: int
    message: str
    is_convergence_error: bool

class WorkingRowArrays(TypedDict):
    response: FloatArray
    sqrt_weight: FloatArray
    missing_information: FloatArray

class BatchResult(TypedDict):
    fits: FitArrays
    models: ModelArrays
    tests: TestArrays
    working_rows: WorkingRowArrays
    failures: list[Failure]

class IntervalArrays(TypedDict):
    lower: FloatArray
    upper: FloatArray
    p_value: FloatArray

class PosteriorQueries(Protocol):
    @property
    def starts(self) -> IndexArray: ...
    @property
    def kinds(self) -> IndexArray: ...
    @property
    def arguments(self) -> FloatArray: ...

class PosteriorArrays(TypedDict):
    lower: FloatArray
    median: FloatArray
    upper: FloatArray
    lower_tail: FloatArray
    upper_tail: FloatArray
    effective_size: FloatArray

class DrawCache: ...

class KnotLimitArrays(TypedDict):
    lower: FloatArray
    upper: FloatArray

class ComparisonArrays(TypedDict):
    statistic: FloatArray
    p_value: FloatArray

class KnotTestArrays(TypedDict):
    statistic: FloatArray
    p_value: FloatArray
    location: FloatArray

def fit_joinpoint(rows: SeriesRows, settings: JoinpointSettings) -> BatchResult: ...
def profile_joinpoints(
    rows: SeriesRows,
    settings: JoinpointSettings,
    *,
    knots: FloatArray,
    rho: FloatArray,
    max_sse_ratios: FloatArray,
) -> KnotLimitArrays: ...
def resample_joinpoint(
    rows: SeriesRows,
    settings: JoinpointSettings,
    *,
    knots: FloatArray,
    rho: FloatArray,
    ranges: FloatArray,
    level: float,
) -> IntervalArrays: ...
def summarise_posterior(
    rows: SeriesRows,
    settings: JoinpointSettings,
    *,
    knots: FloatArray,
    cache: DrawCache,
    queries: PosteriorQueries,
    level: float,
) -> PosteriorArrays: ...
def compare_joinpoint_series(
    rows: SeriesRows, settings: JoinpointSettings, *, n_knots: int
) -> ComparisonArrays: ...
def fit_segmented(rows: SeriesRows, settings: SegmentedSettings) -> BatchResult: ...
def resample_segmented(
    rows: SeriesRows,
    settings: SegmentedSettings,
    *,
    knots: FloatArray,
    min_distinct_x: IndexArray,
    ranges: FloatArray,
    level: float,
) -> IntervalArrays: ...

class BandRequest(Protocol):
    @property
    def starts(self) -> IndexArray: ...
    @property
    def x(self) -> FloatArray: ...
    @property
    def covariates(self) -> FloatArray: ...
    @property
    def is_forecast(self) -> bool: ...

class MarginArrays(TypedDict):
    below: FloatArray
    above: FloatArray

def resample_segmented_band(
    rows: SeriesRows,
    settings: SegmentedSettings,
    *,
    knots: FloatArray,
    min_distinct_x: IndexArray,
    request: BandRequest,
    level: float,
) -> MarginArrays: ...
def estimate_overdispersion(
    *,
    starts: IndexArray,
    means: FloatArray,
    squared_residuals: FloatArray,
    leverages: FloatArray,
    min_dispersion: float,
) -> FloatArray: ...
def test_additional_knot(
    rows: SeriesRows, settings: SegmentedSettings, *, knots: FloatArray, kind: Literal["davies", "score"]
) -> KnotTestArrays: ...
