from types import CapsuleType
from typing import final

SAMPLER_API: CapsuleType

@final
class FamilyDefinition:
    index: int
    name: str
    r_name: str
    links: list[str]
    support: tuple[float, float]
    is_discrete: bool
    parameter_ranges: list[tuple[float, float]]
    has_iterative_quantile: bool

@final
class CopulaDefinition:
    name: str
    r_name: str
    link: str
    max_predictor: float
    is_one_sided: bool

def list_families() -> list[FamilyDefinition]: ...
def list_copulas() -> list[CopulaDefinition]: ...
