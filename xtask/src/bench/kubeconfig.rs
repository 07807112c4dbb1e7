//! The commands through a kubeconfig, beside the same through the socket. The way to the operator
//! leads through a Service, which only a sandbox with a kubelet has.

use anyhow::Result;

use super::{
    cluster::{self, FIRST_COPY},
    queue::{listing, submissions},
    sharing,
    sheet::{A_SECOND, MS, Sheet, Unit},
    system::{Interface, System},
};

pub fn measure(sheet: &Sheet, ours: &System) -> Result<()> {
    sharing::add_user(ours)?;
    let (remote, place) = (ours.through(Interface::Kubeconfig), ours.workplace("true")?);
    let compare = |name: &str, unit: Unit, take: &dyn Fn(&System) -> Result<Vec<f64>>| {
        sheet.compare(name, unit, &[("socket", &|| take(ours)), ("kubeconfig", &|| take(&remote))])
    };
    let count = sheet.size(50);
    // The first job waits for ballast.
    ours.start_delay()?;
    compare("Separate jobs, submit to end", A_SECOND, &|system| {
        system.rate(count, |place| system.submit_many(place, count))
    });
    compare("qsub calls in a loop", A_SECOND, &|system| submissions(system, &place, count));

    cluster::sh("kubectl delete --raw /apis/kube-pbs.io/v1alpha1/namespaces/kube-pbs/pbsjobs")?;
    ours.submit(&place, &[ours.hold_option])?;
    cluster::choose_original("Held")?;
    let size = sheet.size(10_000);
    cluster::copy_jobs(FIRST_COPY, size - 1, "")?;
    cluster::await_quiet()?;
    for words in ["qstat", "qstat -f"] {
        compare(&format!("{words} over {size} jobs"), MS, &|system| listing(system, words, size));
    }
    Ok(())
}
