"""Trend regression, multiple imputation and joint models for epidemiologists."""

from typing import Any

import lazy_loader

_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return _load_attribute(name)
