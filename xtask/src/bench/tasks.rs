//! Starting tasks from inside a job. The job's script holds the stopwatch.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    sheet::{MS, Sheet, Unit, wait},
    system::System,
};

const SAMPLES: usize = 5;
const STREAMED_MB: u32 = 100;
const PROGRAM: &str = "#include <mpi.h>
int main(void) { int size; MPI_Init(0, 0); MPI_Comm_size(MPI_COMM_WORLD, &size); MPI_Finalize(); return size != 4; }";

pub fn measure(sheet: &Sheet, ours: &System, slurm: &System) {
    let compare = |name, unit, take: fn(&System) -> Result<Vec<f64>>| {
        sheet.compare(name, unit, &[("kube-pbs", &|| take(ours)), ("Slurm", &|| take(slurm))])
    };
    compare("In a job: a task on each of 4 slots", MS, |system| {
        time(system, SAMPLES, "", &format!("{} /bin/true", system.on_every_slot))
    });
    compare("In a job: 4 MPI ranks, start to end", MS, mpi);
    compare("In a job: a task's output", Unit::Rate("MB a second"), stream);
}

fn mpi(system: &System) -> Result<Vec<f64>> {
    let (usr, triple) = (system.home.with_file_name("slurm/usr"), "$(gcc -dumpmachine)");
    let build = format!(
        "usr={}; export PATH=$PATH:$usr/bin LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$usr/lib/{triple}
         echo '{PROGRAM}' | gcc -x c -o ranks - -I $usr/include/{triple}/mpich -L $usr/lib/{triple} -lmpich",
        usr.display()
    );
    time(system, SAMPLES, &build, &format!("{} ./ranks", system.start_mpi))
}

fn stream(system: &System) -> Result<Vec<f64>> {
    let (task, bytes) = (system.on_one_slot, STREAMED_MB * 1_000_000);
    let command = format!(
        "test $({task} sh -c 'yes {} | head -c {bytes}' | wc -c) = {bytes}",
        "x".repeat(79)
    );
    Ok(time(system, 1, "", &command)?
        .iter()
        .map(|ms| f64::from(STREAMED_MB) * 1000.0 / ms)
        .collect())
}

/// The milliseconds that each run of `command` takes.
fn time(system: &System, samples: usize, prepare: &str, command: &str) -> Result<Vec<f64>> {
    let place = system.workplace(&format!(
            "set -e; exec 2> errors; trap 'touch done' EXIT\n{prepare}
             for _ in $(seq {samples}); do since=$(date +%s%N); {command}; echo $(($(date +%s%N) - since)) >> times; done"
        ))?;
    system.submit(&place, system.slots)?;
    wait(Duration::from_millis(100), || Ok(place.path().join("done").exists()))?;
    system.await_idle()?;
    let times = place
        .read("times")
        .lines()
        .map(|nanos| Ok(nanos.parse::<f64>()? / 1e6))
        .collect::<Result<Vec<_>>>()?;
    ensure!(times.len() == samples, "{command} failed: {}", place.read("errors"));
    Ok(times)
}
