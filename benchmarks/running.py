"""Runs every script of a package, each in a process of its own."""

import argparse
import pkgutil
import subprocess
import sys
from importlib import import_module

from .verdicts import MARK


def run_all(package, description):
    """Exits with the names of the scripts that raised an error or marked a failure. Other options are passed on."""
    names = [
        name for _, name, _ in pkgutil.iter_modules(import_module(package).__path__) if name != "__main__"
    ]
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=description)
    parser.add_argument("--scripts", nargs="+", choices=names, default=names)
    options, passed_on = parser.parse_known_args()
    failed = []
    for name in options.scripts:
        print(f"## {name}\n", flush=True)
        command = [sys.executable, "-X", "utf8", "-m", f"{package}.{name}", *passed_on]
        with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as script:
            marked = False
            for line in script.stdout:
                print(line, end="", flush=True)
                marked |= MARK in line
        if marked or script.returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
