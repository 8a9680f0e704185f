"""Every public call as a job at three sizes. asv (`calls.py`) and `python -m benchmarks.survey` both run them."""

import io
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

SIZES = ("small", "typical", "tenfold")


@dataclass(frozen=True)
class Job:
    prepare: Callable
    """Takes a size, makes the inputs, and returns the call to measure."""
    small: int
    typical: int
    unit: str
    growth: float
    """How many times the work the job needs at ten times the size."""

    def size(self, name):
        return {"small": self.small, "typical": self.typical, "tenfold": 10 * self.typical}[name]


def job(small, typical, unit="rows", growth=10):
    """Makes `prepare(size) -> call` a job, named after the function. One module here lists each area's."""
    return lambda prepare: Job(prepare, small, typical, unit, growth)


def drawn(plot):
    """A call that makes a figure and renders it."""

    def draw():
        import matplotlib.pyplot as plt

        figure = plot()
        figure.savefig(io.BytesIO())
        plt.close(figure)

    return draw


@cache
def jobs():
    """Every job, by `area.name`."""
    return {
        f"{area}.{name}": item
        for _, area, _ in pkgutil.iter_modules(__path__)
        for name, item in vars(import_module(f"{__name__}.{area}")).items()
        if isinstance(item, Job)
    }
