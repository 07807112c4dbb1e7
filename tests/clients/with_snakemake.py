"""Snakemake's cluster-generic executor: a workflow, a rule that fails, and an interrupted run."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import server

Path("Snakefile").write_text("""
rule total:
    input: expand("square-{n}", n=[2, 3])
    output: "total"
    shell: "awk '{{ sum += $1 }} END {{ print sum }}' {input} > {output}"
rule square:
    output: "square-{n}"
    threads: 2
    shell: "test $PBS_NP = 2; echo $(({wildcards.n} * {wildcards.n})) > {output}"
rule broken:
    output: "broken"
    shell: "exit 3"
rule endless:
    output: "endless"
    shell: "touch started; sleep 600"
""")

# As the common profile for Torque does it, both streams are read together as XML.
Path("status.py").write_text("""
import subprocess, sys
from xml.etree import ElementTree
report = subprocess.run(["qstat", "-f", "-x", sys.argv[1]], check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
job = ElementTree.fromstring(report.stdout).find("Job")
print("running" if job.findtext("job_state") != "C" else "success" if job.findtext("exit_status") == "0" else "failed")
""")


def snakemake(target):
    submit = "qsub -V -l nodes=1:ppn={threads},mem=1000000000,walltime=600"
    return subprocess.Popen(
        ["snakemake", target, "--quiet=all", "--jobs=4", "--cores=4", "--executor=cluster-generic"]
        + ["--seconds-between-status-checks=1", f"--cluster-generic-submit-cmd={submit}"]
        + [f"--cluster-generic-status-cmd={shlex.quote(sys.executable)} status.py"]
        + ["--cluster-generic-cancel-cmd=qdel"]
    )


assert snakemake("total").wait() == 0
assert Path("total").read_text() == "13\n"
assert [job["exit_status"] for job in server.jobs().values()] == ["0"] * 3

assert snakemake("broken").wait() == 1
assert server.named("broken")["exit_status"] == "1"

run = snakemake("endless")
server.await_endless()
run.send_signal(signal.SIGINT)
assert run.wait() != 0
server.assert_deleted(server.named("endless")["Job_Id"])
