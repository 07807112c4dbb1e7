"""PSI/J, through each executor: jobs that succeed, fail, and are cancelled running and waiting."""

from datetime import timedelta
from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.pbs_base import PBSExecutorConfig

import server

PATIENCE = timedelta(minutes=3)

for name in ["pbs", "pbs_classic"]:
    config = PBSExecutorConfig(queue_polling_interval=1, initial_queue_polling_delay=1)
    executor = JobExecutor.get_instance(name, config=config)

    def submit(script, **more):
        job = Job(JobSpec(executable="/bin/sh", arguments=["-c", script], **more))
        executor.submit(job)
        return job

    output = Path(f"{name}.out").absolute()
    good = submit(
        "sort -u $PSIJ_NODEFILE",
        stdout_path=output,
        resources=ResourceSpecV1(node_count=2, processes_per_node=1),
    )
    failing = submit("exit 3")
    running = submit(server.ENDLESS)
    waiting = submit("true", resources=ResourceSpecV1(node_count=99, processes_per_node=1))

    assert good.wait(PATIENCE).state == JobState.COMPLETED, good.status
    assert output.read_text().split() == ["n1", "n2"]
    status = failing.wait(PATIENCE)
    assert (status.state, status.exit_code) == (JobState.FAILED, 3), status

    assert running.wait(PATIENCE, [JobState.ACTIVE]).state == JobState.ACTIVE
    server.await_endless()
    for job in [running, waiting]:
        job.cancel()
        assert job.wait(PATIENCE).state == JobState.CANCELED, job.status
        server.assert_deleted(job.native_id)
