"""dask-jobqueue: workers compute a graph, are cancelled by scaling down, and one cannot start."""

import os

import dask
from dask_jobqueue import PBSCluster
from distributed import Client

import server


def cluster(name, **more):
    return PBSCluster(
        job_name=name,
        cores=1,
        memory="500MB",
        log_directory=os.path.abspath("logs"),
        local_directory=os.getcwd(),
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
        **more,
    )


def main():
    with cluster("worker") as workers, Client(workers) as client:
        workers.scale(jobs=2)
        client.wait_for_workers(2, timeout=180)
        squares = [dask.delayed(pow)(number, 2) for number in range(100)]
        assert dask.delayed(sum)(squares).compute() == 328350
        assert isinstance(client.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        ids = set(client.run(os.getenv, "PBS_JOBID").values())
        assert ids == set(server.jobs()) and len(ids) == 2, ids
    for job_id in ids:
        server.ended(job_id)

    # A worker that has connected leaves by itself. One that never does needs qdel.
    with cluster("stuck", job_script_prologue=[server.ENDLESS]) as workers:
        workers.scale(jobs=1)
        server.await_endless()
        workers.scale(jobs=0)
        server.assert_deleted(server.named("stuck")["Job_Id"])

    with cluster("broken", job_script_prologue=["echo no such module >&2", "exit 7"]) as workers:
        workers.scale(jobs=1)
        job = server.ended(server.until(lambda: server.named("broken"))["Job_Id"])
        assert job["exit_status"] == "7", job
        with open(f"logs/broken.e{job['Job_Id'].split('.')[0]}") as errors:
            assert "no such module" in errors.read()


if __name__ == "__main__":
    main()
