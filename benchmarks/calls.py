"""The asv benchmarks: time and peak memory of every job at every size, and start-up."""

from .jobs import SIZES, jobs


class Calls:
    params = (list(jobs()), SIZES)
    param_names = ["job", "size"]
    timeout = 600

    def setup(self, name, size):
        job = jobs()[name]
        job.prepare(job.small)()  # loads the modules
        self.call = job.prepare(job.size(size))

    def time_call(self, name, size):
        self.call()

    def peakmem_call(self, name, size):
        self.call()


def timeraw_import():
    return "import epiknot"


def timeraw_help():
    return "from epiknot.cli import main; main(['--help'], standalone_mode=False)"
