//! The three views of queues.

use pbs_crds::JobCounts;
use pbs_protocol::QueueView;

use super::full::Attributes;

fn total(jobs: &JobCounts) -> u64 {
    jobs.unfinished() + jobs.completed
}

pub fn limits(queues: &[QueueView]) -> String {
    let mut text = format!(
        "\nserver: {}\n\n\
         Queue            Memory CPU Time Walltime Node  Run Que Lm  State\n\
         ---------------- ------ -------- -------- ----  --- --- --  -----\n",
        pbs_syntax::ServerName::DEFAULT
    );
    let mut all = JobCounts::default();
    for QueueView { name, spec, jobs } in queues {
        let most = |resource, missing: &str| {
            spec.resources_max.shown(resource).unwrap_or_else(|| missing.to_owned())
        };
        let (memory, cput, walltime) =
            (most("mem", "  --  "), most("cput", "   --   "), most("walltime", "   --   "));
        let (nodes, running, waiting) =
            (most("nodect", "  -- "), jobs.running, jobs.queued + jobs.held);
        let limit = spec.caps.max_running.map_or("--".to_owned(), |limit| limit.to_string());
        let (enabled, started) =
            (if spec.enabled { 'E' } else { 'D' }, if spec.started { 'R' } else { 'S' });
        text += &format!(
            "{name:<16} {memory:>6} {cput:>8} {walltime:>8} {nodes:>5} {running:>3} {waiting:>3} {limit:>2}   {enabled} {started}\n"
        );
        all.combine(jobs, u64::saturating_add);
    }
    text + &format!(
        "{:47}----- -----\n{:47}{:>5} {:>5}\n",
        "",
        "",
        all.running,
        all.queued + all.held
    )
}

pub fn counts(queues: &[QueueView]) -> String {
    let header = "Queue              Max    Tot   Ena   Str   Que   Run   Hld   Wat   Trn   Ext T   Cpt\n\
                  ----------------   ---   ----    --    --   ---   ---   ---   ---   ---   --- -   ---\n";
    let row = |QueueView { name, spec, jobs }: &QueueView| {
        let [enabled, started] =
            [spec.enabled, spec.started].map(|flag| if flag { "yes" } else { "no" });
        let (limit, total, JobCounts { queued, held, running, completed, .. }) =
            (spec.caps.max_running.unwrap_or(0), total(jobs), jobs);
        format!(
            "{name:<16} {limit:>5} {total:>6} {enabled:>5} {started:>5} {queued:>5} {running:>5} {held:>5}     0     0     0 E {completed:>5}\n"
        )
    };
    [header.to_owned()].into_iter().chain(queues.iter().map(row)).collect()
}

pub fn full(QueueView { name, spec, jobs }: &QueueView) -> String {
    let JobCounts { queued, held, running, completed, .. } = jobs;
    let mut list = Attributes::under(format!("Queue: {name}"));
    list.add("queue_type", "Execution");
    list.add_some("Priority", Some(spec.priority).filter(|priority| *priority != 0));
    list.add_some("max_queuable", spec.caps.max_queuable);
    list.add("total_jobs", total(jobs));
    list.add("state_count", format!("Transit:0 Queued:{queued} Held:{held} Waiting:0 Running:{running} Exiting:0 Complete:{completed} "));
    list.add_some("max_running", spec.caps.max_running);
    for (label, acl) in [
        ("acl_hosts", &spec.acl_hosts),
        ("acl_users", &spec.acl_users),
        ("acl_groups", &spec.acl_groups),
    ] {
        list.add_some(label, Some(acl.join(",")).filter(|acl| !acl.is_empty()));
    }
    list.add_resources("resources_max", &spec.resources_max);
    list.add_resources("resources_min", &spec.resources_min);
    list.add_resources("resources_default", &spec.resources_default);
    list.add_some("kill_delay", spec.kill_delay);
    list.add_flag("enabled", spec.enabled);
    list.add_flag("started", spec.started);
    list.finish()
}
