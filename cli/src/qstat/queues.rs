//! The views of queues and of the server.

use std::{fmt::Write, io, iter};

use pbs_crds::{JobCounts, attributes};
use pbs_protocol::{QueueView, ServerView};

use super::Page;
use crate::attributes::{Attributes, Kind};

const LIMITS: &str = "\
Queue            Memory CPU Time Walltime Node  Run Que Lm  State
---------------- ------ -------- -------- ----  --- --- --  -----
";
const TORQUE_QUEUES: &str = "\
Queue              Max    Tot   Ena   Str   Que   Run   Hld   Wat   Trn   Ext T   Cpt
----------------   ---   ----    --    --   ---   ---   ---   ---   ---   --- -   ---
";
const OPENPBS_QUEUES: &str = "\
Queue              Max   Tot Ena Str   Que   Run   Hld   Wat   Trn   Ext Type
---------------- ----- ----- --- --- ----- ----- ----- ----- ----- ----- ----
";
const TORQUE_SERVER: &str = "\
Server             Max   Tot   Que   Run   Hld   Wat   Trn   Ext   Com Status    \n\
----------------   ---   ---   ---   ---   ---   ---   ---   ---   --- ----------
";
const OPENPBS_SERVER: &str = "\
Server             Max   Tot   Que   Run   Hld   Wat   Trn   Ext Status
---------------- ----- ----- ----- ----- ----- ----- ----- ----- -----------
";

/// No job is ever in transit, and one that exits still counts as running.
fn states(JobCounts { queued, held, waiting, running, .. }: &JobCounts) -> String {
    format!("{queued:>5} {running:>5} {held:>5} {waiting:>5}     0     0")
}

impl Page {
    /// OpenPBS does not count finished jobs.
    fn counted(&self, jobs: &JobCounts) -> JobCounts {
        JobCounts { completed: if self.is_torque() { jobs.completed } else { 0 }, ..*jobs }
    }

    fn total(&self, jobs: &JobCounts) -> u64 {
        jobs.unfinished() + self.counted(jobs).completed
    }

    fn settings(&self, kind: Kind, name: &str, settings: Vec<(String, String)>) -> Attributes {
        let mut list = Attributes::of(kind, name);
        for (label, mut value) in settings {
            if label == "state_count" && !self.is_torque() {
                value = value.replace("Complete", "Begun");
            }
            list.add_setting(label, value);
        }
        list
    }

    pub(super) fn write_server(&self, out: &mut impl io::Write) -> io::Result<()> {
        let (name, ServerView { spec, jobs, version, .. }) =
            (self.site.name.as_str(), &self.site.view);
        if self.args.lists_attributes() {
            let settings = attributes::list_server(spec, &self.counted(jobs), version);
            let text = self.object(&self.settings(Kind::Server, name, settings));
            return self.write_objects(out, Kind::Server, iter::once(text));
        }
        let (limit, total) = (spec.caps.max_running.unwrap_or(0), self.total(jobs));
        let start = format!("{name:16.16} {limit:>5} {total:>5} {}", states(jobs));
        let state = if spec.scheduling { "Active" } else { "Idle" };
        match self.is_torque() {
            true => writeln!(out, "{TORQUE_SERVER}{start} {:>5} {state:10}", jobs.completed),
            false => writeln!(out, "{OPENPBS_SERVER}{start} {state}"),
        }
    }

    pub(super) fn write_queues(
        &self,
        out: &mut impl io::Write,
        queues: &[QueueView],
    ) -> io::Result<()> {
        let list = |QueueView { name, spec, jobs }: &QueueView| {
            let settings = attributes::list_queue(spec, &self.counted(jobs));
            self.object(&self.settings(Kind::Queue, name, settings))
        };
        match queues {
            _ if self.args.lists_attributes() => {
                self.write_objects(out, Kind::Queue, queues.iter().map(list))
            }
            [] => Ok(()),
            _ if self.args.limits => out.write_all(self.limits(queues).as_bytes()),
            _ => out.write_all(self.counts(queues).as_bytes()),
        }
    }

    fn limits(&self, queues: &[QueueView]) -> String {
        let mut text = format!("\nserver: {}\n\n{LIMITS}", self.site.name);
        let (mut all_running, mut all_waiting) = (0, 0);
        for QueueView { name, spec, jobs } in queues {
            let most = |resource, missing: &str| {
                spec.resources_max.shown(resource).unwrap_or_else(|| missing.to_owned())
            };
            let (memory, nodes) = (self.size(most("mem", "  --  ")), most("nodect", "  -- "));
            let (cput, walltime) = (most("cput", "   --   "), most("walltime", "   --   "));
            let (running, waiting) = (jobs.running, jobs.unfinished() - jobs.running);
            let limit = spec.caps.max_running.map_or("--".to_owned(), |limit| limit.to_string());
            let (enabled, started) =
                (if spec.enabled { 'E' } else { 'D' }, if spec.started { 'R' } else { 'S' });
            let _ = writeln!(
                text,
                "{name:16} {memory:>6} {cput:>8} {walltime:>8} {nodes:>5} {running:>3} {waiting:>3} \
                 {limit:>2}   {enabled} {started}"
            );
            (all_running, all_waiting) = (all_running + running, all_waiting + waiting);
        }
        text + &format!("{0:47}----- -----\n{0:47}{all_running:>5} {all_waiting:>5}\n", "")
    }

    fn counts(&self, queues: &[QueueView]) -> String {
        let mut text = String::from(if self.is_torque() { TORQUE_QUEUES } else { OPENPBS_QUEUES });
        for queue @ QueueView { name, spec, jobs } in queues {
            let [enabled, started] =
                [spec.enabled, spec.started].map(|flag| if flag { "yes" } else { "no" });
            let (limit, total) = (spec.caps.max_running.unwrap_or(0), self.total(jobs));
            let (states, kind) = (states(jobs), if queue.spec.is_route() { "Rou" } else { "Exec" });
            let _ = match self.is_torque() {
                true => writeln!(
                    text,
                    "{name:16} {limit:>5} {total:>6} {enabled:>5} {started:>5} {states} {kind:.1} {:>5}",
                    jobs.completed
                ),
                false => writeln!(
                    text,
                    "{name:16} {limit:>5} {total:>5} {enabled:>3} {started:>3} {states} {kind}"
                ),
            };
        }
        text
    }
}
