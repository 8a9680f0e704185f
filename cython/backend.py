"""The PEP 517 backend: compiles the Cython sampler into the package, then hands over to maturin.

``python cython/backend.py`` compiles the sampler alone, for use beside ``maturin develop``.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

_SOURCES = Path(__file__).resolve().parent
_PACKAGES = _SOURCES.parent / "python"
_MODULE = "epiknot.distributions._sampler"


def compile_sampler() -> None:
    """Build the extension in place, for the stable ABI of Python 3.14."""
    from Cython.Build import cythonize
    from setuptools import Distribution, Extension

    # A binary left by another platform or Python would be packed into the wheel too.
    for pattern in ("*.so", "*.pyd"):
        for stale in _PACKAGES.glob(_MODULE.replace(".", "/") + pattern):
            stale.unlink()
    extension = Extension(
        _MODULE,
        [str(_SOURCES / "sampler.pyx")],
        define_macros=[("Py_LIMITED_API", "0x030E0000")],
        extra_compile_args=[]
        if sys.platform == "win32"
        else ["-O3", "-g0", "-fno-trapping-math", "-fno-math-errno", "-funroll-loops"],
        py_limited_api=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        modules = cythonize([extension], build_dir=scratch, force=True, quiet=True)
        command: Any = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
        command.build_lib, command.build_temp, command.force = str(_PACKAGES), scratch, True
        command.ensure_finalized()
        command.run()


def build_wheel(*arguments: Any, **options: Any) -> str:
    compile_sampler()
    return maturin.build_wheel(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> str:
    compile_sampler()
    return maturin.build_editable(*arguments, **options)


if __name__ == "__main__":
    compile_sampler()
