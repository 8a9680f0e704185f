"""The behaviour of each trend method, which is looked up from the type of its settings."""

from typing import Any

from epiknot.trend.methods.base import TrendMethod
from epiknot.trend.methods.joinpoint import JoinpointMethod
from epiknot.trend.methods.segmented import SegmentedMethod
from epiknot.trend.settings import JoinpointSettings, SegmentedSettings, TrendSettings

_METHODS: dict[type[TrendSettings], type[TrendMethod[Any]]] = {
    JoinpointSettings: JoinpointMethod,
    SegmentedSettings: SegmentedMethod,
}


def get_method(settings: TrendSettings) -> TrendMethod[Any]:
    """Return the implementation of the method that ``settings`` configures."""
    return _METHODS[type(settings)](settings)
