from collections.abc import Sequence
from typing import Protocol, TypedDict

from epiknot.frames import FloatArray, IndexArray

# An expression in postfix order, evaluated for each row. An instruction is a name and its parameters:
#   ("column", (index,)), ("constant", (value,))      push a value
#   add subtract multiply divide power minimum maximum   pop two values; no parameters
#   equal not_equal less less_equal greater greater_equal and or   pop two values and push 0 or 1
#   negate not abs log log1p exp sqrt floor           pop one value; no parameters
#   ("indicator", (level, ...))                       1 if the value is one of the levels, else 0
#   ("natural_spline", (knot, penultimate_knot, last_knot))   a restricted cubic spline term
#   select                                            pop if_false, if_true and a condition; push the chosen value
# Every instruction returns NaN if an operand that it uses is NaN.
type Program = Sequence[tuple[str, Sequence[float]]]

# The kernels read their arguments' attributes by name.
class Target(Protocol):
    """A column to impute. Its NaN rows are the missing rows."""

    # for error messages
    @property
    def name(self) -> str: ...
    @property
    def column(self) -> int: ...
    # residual, pmm, normal, logistic, multinomial, ordinal, or a family's name
    @property
    def method(self) -> str: ...
    # 0 for a numeric column; otherwise the values are the codes 0 to level_count - 1
    @property
    def level_count(self) -> int: ...
    # Indices of `terms`, without an intercept. The kernel omits terms that depend on `column`, directly or through a
    # derived column, so every target may list every term.
    @property
    def predictors(self) -> Sequence[int]: ...
    # Bounds of the missing rows; NaN is no bound. Draws are truncated, and a family also treats the rows as censored.
    @property
    def lower(self) -> Program | None: ...
    @property
    def upper(self) -> Program | None: ...
    # Only rows where the condition is true are fitted and drawn. Other missing rows get `otherwise`, which may be NaN.
    @property
    def condition(self) -> Program | None: ...
    @property
    def otherwise(self) -> float: ...
    # added to each numeric draw; for a categorical column, to the log odds of the higher codes
    @property
    def delta(self) -> float: ...
    # one value for each group, imputed from the group means of the predictors
    @property
    def is_cluster_level(self) -> bool: ...

class DerivedColumn(Protocol):
    """A column whose NaN rows are computed from other columns after each draw. The kernel sorts by dependency."""

    @property
    def name(self) -> str: ...
    @property
    def column(self) -> int: ...
    @property
    def program(self) -> Program: ...

class ChainModel(Protocol):
    # contiguous, of equal length, and not copied; NaN is missing
    @property
    def columns(self) -> Sequence[FloatArray]: ...
    # The design columns of all targets. The kernel standardises them, and sets a value that is not finite to the mean.
    @property
    def terms(self) -> Sequence[Program]: ...
    # Indices of terms in which the mean of a `residual` target may be nonlinear: the kernel adds penalised splines
    # of those that are observed in most of the target's missing rows.
    @property
    def smooth_terms(self) -> Sequence[int]: ...
    # in the order of visits
    @property
    def targets(self) -> Sequence[Target]: ...
    @property
    def derived(self) -> Sequence[DerivedColumn]: ...
    # codes from 0, for random intercepts
    @property
    def groups(self) -> IndexArray | None: ...

class ChainDraws(TypedDict):
    # For each target and then each derived column: (chains, NaN rows of the column).
    values: list[FloatArray]
    # The mean and SD of the drawn values: (chains, iterations, targets). NaN if no row was drawn.
    means: FloatArray
    sds: FloatArray
    # Sorted (target, term) pairs: the term was constant or collinear with earlier predictors in some fit.
    dropped: list[tuple[int, int]]

def run_chains(
    model: ChainModel,
    chains: Sequence[int],
    seed: int,
    first_iteration: int,
    iteration_count: int,
    start: Sequence[FloatArray] | None,
) -> ChainDraws:
    """Run the chains with these indices. To continue them, pass the last `values` as `start`.

    Random streams depend only on `seed`, the chain's index, the iteration and the target, so results are the same for
    any split of the chains between calls, and models that differ in `delta` use common random numbers.
    """

def evaluate_program(columns: Sequence[FloatArray], program: Program) -> FloatArray:
    """Return the value of `program` for each row."""
