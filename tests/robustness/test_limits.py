"""Each stated limit refuses before it spends memory or time, in a process that has little of either."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.robustness.calls import collect_registry

SPARE_BYTES = 2 << 30
CPU_SECONDS = 10


def exceed_all_limits():
    import resource

    for name, limit in collect_registry("LIMITS").items():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, resource.RLIM_INFINITY))
        resource.setrlimit(
            resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + CPU_SECONDS, resource.RLIM_INFINITY)
        )
        try:
            limit.exceed()
            ending = "no error"
        except limit.error:
            ending = "refused"
        except Exception as error:
            ending = repr(error)
        print(json.dumps({name: ending}), flush=True)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through Linux's resource limits")
def test_each_limit_raises_under_the_resource_caps():
    # Each thread reserves address space, so the cap needs a known number of them.
    threads = dict.fromkeys(["EPIKNOT_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "2")
    done = subprocess.run(
        [sys.executable, "-m", "tests.robustness.test_limits"],
        cwd=Path(__file__).parents[2],
        env=os.environ | threads,
        capture_output=True,
        text=True,
    )
    endings = {name: ending for line in done.stdout.splitlines() for name, ending in json.loads(line).items()}
    assert endings == dict.fromkeys(collect_registry("LIMITS"), "refused"), done.stderr


if __name__ == "__main__":
    exceed_all_limits()
