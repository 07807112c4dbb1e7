"""Parsl, through each provider: apps in a pilot job, and then a job that fails and one cancelled."""

import os

import parsl
from parsl.app.errors import BashExitFailure
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.launchers import SimpleLauncher
from parsl.providers import PBSProProvider, TorqueProvider

import server


@parsl.python_app
def add(left, right):
    return left + right


@parsl.python_app
def own_job():
    import os

    return os.environ["PBS_JOBID"]


@parsl.bash_app
def fail():
    return "exit 3"


def run_apps(provider):
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor], strategy="none", strategy_period=0.5)):
        assert add(add(1, 2), add(3, 4)).result() == 10
        failure = fail().exception()
        assert isinstance(failure, BashExitFailure) and failure.exitcode == 3, failure
        pilot = own_job().result()
        assert provider.status([pilot])[0].state == JobState.RUNNING
    server.assert_deleted(pilot)


def run_blocks(provider):
    provider.script_dir = os.getcwd()
    failing, endless = provider.submit("exit 5", 1), provider.submit(server.ENDLESS, 1)

    def states():
        return [status.state for status in provider.status([failing, endless])]

    # Parsl calls a job completed however it ended.
    server.until(lambda: states() == [JobState.COMPLETED, JobState.RUNNING])
    assert server.ended(failing)["exit_status"] == "5"
    server.await_endless()
    assert provider.cancel([endless]) == [True]
    server.assert_deleted(endless)


for kind in [TorqueProvider, PBSProProvider]:
    for run in [run_apps, run_blocks]:
        run(kind(launcher=SimpleLauncher(), worker_init=f"export PATH={os.environ['PATH']}"))
