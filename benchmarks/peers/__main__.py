"""Times the installed peers and the Python reference beside epiknot, and checks that the answers agree.

--skip-slow leaves out the peers' runs of over a minute.
"""

from ..running import run_all

if __name__ == "__main__":
    run_all(__package__, __doc__)
