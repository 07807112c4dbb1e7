"""What the server says of the jobs, to check each tool's own account against."""

import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

STARTED = Path("started").absolute()
ENDLESS = f"touch {STARTED}; sleep 600"


def jobs():
    """Each job's attributes, by id."""
    report = subprocess.run(["qstat", "--xml"], check=True, capture_output=True, text=True)
    listed = ElementTree.fromstring(report.stdout)
    return {job.findtext("Job_Id"): {field.tag: field.text for field in job} for job in listed}


def until(probe, seconds=180):
    """Waits for `probe` to return something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting; the server has {jobs()}"
        time.sleep(0.2)
    return found


def named(part):
    """The first job with `part` in its name, if there is one yet."""
    return next((job for job in jobs().values() if part in job["Job_Name"]), None)


def ended(job_id):
    return until(lambda: (job := jobs()[job_id])["job_state"] == "C" and job)


def await_endless():
    """A job that is ended while its shell reads the user's profile may leave a lock behind."""
    until(STARTED.exists)
    STARTED.unlink()


def assert_deleted(job_id):
    job = ended(job_id)
    assert "deleted at request" in job["comment"], job
