"""Odd values for arguments that are not frames."""

import inspect

import numpy as np

import epiknot as ek

ODD_VALUES = [
    None,
    -1,
    0,
    0.5,
    np.nan,
    np.inf,
    10**30,
    True,
    "",
    "wrong",
    [],
    [None],
    {},
    object(),
    np.arange(3),
]


def assert_takes_odd_values(function, **default_arguments):
    """Each odd value of each argument in turn gives a result or one of our errors."""
    faults = []
    for name in inspect.signature(function).parameters:
        for value in ODD_VALUES:
            try:
                function(**default_arguments | {name: value})
            except ek.EpiknotError, ek.EpiknotWarning:
                pass
            except Exception as error:
                faults.append(f"{name}={value!r}: {error!r}")
    assert not faults, "\n".join(faults)
