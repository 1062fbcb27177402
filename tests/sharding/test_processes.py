"""Two real processes, each with its own rows."""

import functools
import re

import failing_worker
import pytest
import runs
import sharded_runs
import worker

import hessboost_jax as hb


@functools.cache
def found():
    return worker.run_pair("bins", "mistakes", "train ranking")


def test_two_processes_give_the_bytes_of_one():
    model, curve = sharded_runs.expected("ranking")
    margin = hb.predict(model, runs.arrays("ranking")[0], raw=True)
    assert model.num_rounds + sharded_runs.PATIENCE < sharded_runs.ROUNDS
    assert (
        found()["train ranking"] == [worker.digest((model, curve, runs.datasets("ranking")[0].fingerprint, margin))] * 2
    )


def test_bins_do_not_depend_on_how_the_rows_were_divided():
    tables = worker.tables()
    expected = {name: [worker.bins_digest(hb.fit_bins(x, **settings))] * 2 for name, (x, settings) in tables.items()}
    assert found()["bins"] == [expected] * 2
    x, settings = tables["sample"]
    assert worker.bins_digest(hb.fit_joint_bins(x, **settings)) == expected["sample"][0]


MESSAGES = {
    "features": r"X is .*\[rows, 7\].* in process 0 and .*\[rows, 6\].* in process 1",
    "names": r"columns\[1\] is 'b' in process 0 and 'c' in process 1",
    "kinds": "'a' must have one type, but it holds numbers in one process and text in another",
    "max_bins": "max_bins is 20 in process 0 and 21 in process 1",
    "one fails": "weight must be finite and not negative",
    "own bins": "see fit_joint_bins",
    "weight": "weight is None in process 0",
    "all rows": "only its own rows",
    "row_ids": "each number from 0 to 2000 once",
    "split query": "'q6' has rows in several processes",
    "replace": "y must be finite",
    "config": "config.max_leaves is 3 in process 0 and 4 in process 1",
    "traced": "max_rounds is 3 in process 0 and 4 in process 1",
    "key": "key is",
    "hyper": "hyper.learning_rate is 0.1 in process 0 and 0.2 in process 1",
    "rounds": "num_rounds is 1 in process 0 and 2 in process 1",
    "valid": "must be sharded",
    "order": "process 0 is in fit_joint_bins, process 1 is in shard",
}


@pytest.mark.parametrize("mistake", MESSAGES)
def test_every_process_raises_and_none_waits(mistake):
    for messages in found()["mistakes"]:
        assert re.search(MESSAGES[mistake], str(messages[mistake]))


@pytest.mark.parametrize(
    ("case", "failing", "message"),
    [
        ("dataset", 1, "ValueError: y must be finite"),
        pytest.param("dataset", 0, "ValueError: y must be finite", marks=pytest.mark.slow),
        pytest.param("loading", 1, "OSError: the rows cannot be read", marks=pytest.mark.slow),
    ],
)
def test_a_failure_between_calls_is_raised_in_the_others(case, failing, message):
    ends = failing_worker.run_pair(case, failing)
    assert [status for status, _ in ends] == [1, 1]
    assert re.search(f"Raised here: Process {failing} failed: {message}.*local work gives 6", ends[1 - failing][1])


@pytest.mark.parametrize(
    ("case", "failing", "message"),
    [
        ("collective", 0, "Process 0 failed: OSError: the rows cannot be read"),
        pytest.param("collective", 1, "Process 1 failed: OSError: the rows cannot be read", marks=pytest.mark.slow),
        pytest.param("exit", 1, "Process 1 has exited, but this one waits for it", marks=pytest.mark.slow),
    ],
)
def test_a_process_that_no_exception_can_reach_is_ended(case, failing, message):
    ends = failing_worker.run_pair(case, failing)
    assert all(status != 0 for status, _ in ends)
    assert message in ends[1 - failing][1]


@pytest.mark.slow
def test_an_error_that_was_caught_and_an_early_finish_end_nobody():
    assert [status for status, _ in failing_worker.run_pair("caught", 1)] == [0, 0]
