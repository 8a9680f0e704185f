"""``executor=`` on threads, processes and a Dask cluster gives the local result, bit for bit."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pandas as pd
import pytest
import threadpoolctl

import epiknot as ek
from benchmarks.peers.clusters import JOBS, Deadly, analyse, joinpoint, two_workers
from epiknot.errors import warn
from epiknot.parallel import map_chunks

PROCESSES = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]


@pytest.fixture(scope="module")
def client():
    with two_workers() as client:
        yield client


@pytest.fixture(scope="module", params=["threads", *PROCESSES, "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
    elif request.param == "threads":
        with ThreadPoolExecutor(3) as pool:
            yield pool
    else:
        # The kernels' threads are running when the process forks.
        joinpoint(None)
        with ProcessPoolExecutor(2, multiprocessing.get_context(request.param)) as pool:
            yield pool


@pytest.mark.parametrize("job", [joinpoint, analyse])
def test_results_equal_the_local_ones(executor, job):
    with ek.chunks(3):
        pd.testing.assert_frame_equal(job(executor), job(None), check_exact=True)


@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
@pytest.mark.parametrize("job", JOBS)
def test_every_call_gives_the_local_result_on_dask(client, job):
    pd.testing.assert_frame_equal(job(client.get_executor()), job(None), check_exact=True)


def test_workers_use_one_thread_and_send_back_warnings_and_errors(executor):
    def run_tasks(_, tasks):
        warn(f"task {tasks[0]}", ek.DataWarning)
        if tasks[0] < 0:
            raise ek.DataError("a negative task")
        return [(ek.get_threads(), {pool["num_threads"] for pool in threadpoolctl.threadpool_info()})]

    with pytest.warns(ek.DataWarning) as caught:
        actual = map_chunks(run_tasks, None, [0, 1], executor)
    assert [str(warning.message) for warning in caught] == ["task 0", "task 1"]
    assert [ours for ours, _ in actual] == [1, 1]
    assert all(blas <= {1} for _, blas in actual)
    with pytest.raises(ek.DataError, match="a negative task"):
        map_chunks(run_tasks, None, [-1], executor)


def test_blas_rounds_here_as_on_a_worker_and_gets_its_threads_back():
    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info()
        inside = map_chunks(lambda *_: threadpoolctl.threadpool_info(), None, [0], None)
        assert {library["num_threads"] for library in inside} <= {1}
        assert threadpoolctl.threadpool_info() == before


def test_a_worker_killed_midway_changes_nothing(client, tmp_path):
    before, mark = set(client.run(os.getpid).values()), tmp_path / "killed"
    actual = joinpoint(Deadly(client.get_executor(), mark))
    assert int(mark.read_text()) in before - set(client.run(os.getpid).values())
    pd.testing.assert_frame_equal(actual, joinpoint(None), check_exact=True)


def test_shared_data_are_pickled_once_and_only_to_leave_the_process(executor):
    pickled = []

    class Counted:
        def __reduce__(self):
            pickled.append(1)
            return int, ()

    with ek.chunks(3):
        sizes = map_chunks(lambda _, tasks: [len(tasks)] * len(tasks), Counted(), range(7), executor)
    assert sizes == [2, 2, 2, 2, 3, 3, 3]
    assert len(pickled) == (not isinstance(executor, ThreadPoolExecutor))


def test_work_that_cannot_travel_and_a_wrong_executor_are_named():
    with ProcessPoolExecutor(1) as pool, pytest.raises(ek.OptionError, match="cannot pass between processes"):
        map_chunks(lambda _, tasks: tasks, threading.Lock(), [1], pool)
    with pytest.raises(ek.OptionError, match="get_executor"):
        joinpoint(4)


def test_threads_may_fit_at_once_with_their_own_thread_counts():
    def fit(count):
        with ek.threads(count):
            return joinpoint(None)

    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(fit, [1, 2, 3, 1, 2, 1]):
            pd.testing.assert_frame_equal(actual, joinpoint(None), check_exact=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_fit_can_fit_and_exit():
    code = """
import os, sys, threading, epiknot as ek
rates = ek.datasets.us_mortality()
def fit(count):
    with ek.threads(count):
        return ek.joinpoint("rate ~ year", rates, by=["sex", "age"], selection="permutation", permutations=199)
expected = fit(1).knots
threading.Thread(target=lambda: [fit(2) for _ in range(5)]).start()
for count in (1, 2):
    if (child := os.fork()) == 0:
        sys.exit(0 if fit(count).knots.equals(expected) else 1)
    print(os.waitpid(child, 0)[1])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["0", "0"], done.stderr
