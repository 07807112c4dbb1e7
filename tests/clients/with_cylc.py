"""Cylc: a workflow whose last task runs only if one job succeeds, one fails and one is killed."""

import os
import shutil
import subprocess
from pathlib import Path

import server

home = Path.home()
Path("global.cylc").write_text(f"""
[scheduler]
    [[host self-identification]]
        method = hardwired
        host = localhost
[platforms]
    [[cluster]]
        hosts = localhost
        install target = localhost
        job runner = pbs
        cylc path = {Path(shutil.which("cylc")).parent}
        global init-script = export HOME={home} CYLC_CONF_PATH={home}
""")
os.environ["CYLC_CONF_PATH"] = str(home)

# Written where `cylc install` would copy it, since that needs rsync.
flow = home / "cylc-run/flow"
flow.mkdir(parents=True)
(flow / "flow.cylc").write_text(f"""
[scheduler]
    [[events]]
        stall timeout = PT0S
        abort on stall timeout = True
[scheduling]
    [[graph]]
        R1 = '''
            endless:start => killer
            good & broken:fail & endless:fail => last
        '''
[runtime]
    [[root]]
        platform = cluster
        execution time limit = PT10M
        [[[directives]]]
            -l nodes = 1:ppn=1
    [[good]]
        script = echo $PBS_WALLTIME > {home}/limit
    [[broken]]
        script = exit 3
    [[endless]]
        script = sleep 600
    [[killer]]
        script = '''
            cylc poll $CYLC_WORKFLOW_ID//1/endless
            until grep -q jobs-poll $CYLC_WORKFLOW_RUN_DIR/log/job/1/endless/01/job-activity.log
            do sleep 0.2; done
            cylc kill $CYLC_WORKFLOW_ID//1/endless
        '''
    [[last]]
        script = cp {home}/limit {home}/result
""")

subprocess.run(["cylc", "play", "--no-detach", "--quiet", "flow"], check=True)

assert Path("result").read_text() == "600\n"
assert server.ended(server.named("broken")["Job_Id"])["exit_status"] == "3"
server.assert_deleted(server.named("endless")["Job_Id"])
# Cylc writes this when qstat does not list a job that it takes to be running.
assert "EXIT_POLLED" not in (flow / "log/job/1/endless/01/job.status").read_text()
