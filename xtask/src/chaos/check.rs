//! The checker. It knows the promises, and nothing of how the product keeps them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use super::evidence::{Evidence, Harm, Outcome, Run, Stored, Submitted};

/// A job that ended this many seconds before its node went down has its result on disk.
const RECORDED_AFTER: f64 = 5.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Lost,
    Duplicated,
    NeverEnded,
    StartedTwice,
    WrongResult,
    OutOfOrder,
    CoreShared,
    LeftOver,
}

pub struct Violation {
    pub kind: Kind,
    detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.kind, self.detail)
    }
}

struct Checker<'a> {
    evidence: &'a Evidence,
    stored: BTreeMap<&'a str, Vec<&'a Stored>>,
    found: Vec<Violation>,
}

pub fn violations(evidence: &Evidence) -> Vec<Violation> {
    let mut checker = Checker { evidence, stored: BTreeMap::new(), found: Vec::new() };
    let mut numbers = BTreeSet::new();
    for job in &evidence.stored {
        checker.stored.entry(&job.tag).or_default().push(job);
        if !job.id.is_empty() && !numbers.insert(job.id.split(['.', '[']).next()) {
            checker.object(Kind::Duplicated, format!("two jobs have the number of {}", job.id));
        }
    }
    evidence.submitted.iter().for_each(|job| checker.check_job(job));
    checker.check_cores();
    evidence.leftovers.iter().for_each(|process| checker.object(Kind::LeftOver, process.clone()));
    checker.found
}

impl<'a> Checker<'a> {
    fn object(&mut self, kind: Kind, detail: String) {
        self.found.push(Violation { kind, detail });
    }

    fn runs_of(&self, tag: &str, index: u32) -> &'a [Run] {
        self.evidence.runs.get(&(tag.to_owned(), index)).map_or(&[], Vec::as_slice)
    }

    fn check_job(&mut self, job: &Submitted) {
        let (tag, indices) = (&job.tag, job.elements.min(1)..=job.elements);
        indices.clone().for_each(|index| self.check_starts(job, index));
        let has_run = indices.clone().any(|index| !self.runs_of(tag, index).is_empty());
        let stored = match self.stored.get(tag.as_str()).map_or(&[][..], Vec::as_slice) {
            [] if job.is_deleted || job.id.is_none() && !has_run => return,
            [] => return self.object(Kind::Lost, format!("{tag} is not stored")),
            [stored] => *stored,
            _ => return self.object(Kind::Duplicated, format!("{tag} is stored more than once")),
        };
        if !job.is_manifest && job.id.as_ref().is_some_and(|id| *id != stored.id) {
            self.object(Kind::Lost, format!("{tag} was {:?} and is {}", job.id, stored.id));
        }
        for index in indices {
            let Some(outcome) = stored.results.get(&index) else {
                return self.object(Kind::NeverEnded, format!("{tag} is {}", stored.phase));
            };
            let last = self.runs_of(tag, index).last();
            if !self.is_true(outcome, job, last) {
                let detail = format!("{tag}[{index}] has {outcome:?}, and last ran as {last:?}");
                self.object(Kind::WrongResult, detail);
            }
        }
    }

    fn check_starts(&mut self, job: &Submitted, index: u32) {
        let (tag, runs) = (&job.tag, self.runs_of(&job.tag, index));
        for (earlier, later) in runs.iter().zip(runs.iter().skip(1)) {
            let objection = if later.first() <= earlier.last() {
                "while it still ran"
            } else if !job.is_rerunnable {
                "though it is not rerunnable"
            } else if !self.was_destroyed(job, Some(earlier), later.first()) {
                "though no fault had destroyed it"
            } else {
                continue;
            };
            let detail = format!(
                "{tag}[{index}] started again at {} {objection}: {earlier:?}",
                later.first()
            );
            self.object(Kind::StartedTwice, detail);
        }
        if let Some((parent, run)) = job.parent.as_ref().zip(runs.first()) {
            let is_in_order = |last: &Run| last.exit_code == Some(0) && last.last() < run.first();
            if !self.runs_of(parent, 0).last().is_some_and(is_in_order) {
                self.object(
                    Kind::OutOfOrder,
                    format!("{tag} started before {parent} had succeeded"),
                );
            }
        }
    }

    fn is_true(&self, outcome: &Outcome, job: &Submitted, last: Option<&Run>) -> bool {
        let exited_so = outcome.exit_status.is_some()
            && last.and_then(|run| run.exit_code) == outcome.exit_status;
        match outcome.reason.as_str() {
            "Completed" => {
                let processes = last.iter().flat_map(|run| &run.processes);
                let tasks = processes.filter(|process| process.is_task);
                let nodes: BTreeSet<_> = tasks.map(|task| &task.node).collect();
                exited_so
                    && outcome.exit_status == Some(0)
                    && (job.nodes < 2 || nodes.len() == job.nodes)
            }
            "NonZeroExit" => exited_so && outcome.exit_status != Some(0),
            "Walltime" => job.overruns,
            "Cancelled" => job.is_cancelled,
            "DependencyFailed" => {
                let parents = job.parent.iter().filter_map(|tag| self.stored.get(tag.as_str()));
                let mut results = parents.flatten().flat_map(|parent| parent.results.values());
                last.is_none() && results.any(|result| result.reason != "Completed")
            }
            "Lost" => self.was_destroyed(job, last, f64::MAX),
            _ => false,
        }
    }

    /// Whether a fault before that time accounts for the loss of this run, or of one that left no line.
    fn was_destroyed(&self, job: &Submitted, run: Option<&Run>, before: f64) -> bool {
        let faults = || self.evidence.faults.iter().filter(|fault| fault.from < before);
        faults().any(|fault| {
            let (Harm::Jobs(node) | Harm::Records(node)) = &fault.harm else { return false };
            let Some(run) = run else { return fault.to > job.at };
            // One node of several may go down between preparing and the script's start.
            let since = if job.nodes > 1 { job.at } else { run.first() };
            let was_disk_full = faults().any(|full| {
                full.harm == Harm::DiskFull(node.clone())
                    && full.from < run.last() + RECORDED_AFTER
                    && run.last() < full.to
            });
            let is_result_safe = run.exit_code == Some(0)
                && run.last() + RECORDED_AFTER < fault.from
                && matches!(fault.harm, Harm::Jobs(_))
                && !was_disk_full;
            run.nodes.contains(node) && fault.to > since && !is_result_safe
        })
    }

    fn check_cores(&mut self) {
        let mut uses = BTreeMap::<_, Vec<_>>::new();
        for (element, runs) in &self.evidence.runs {
            for (number, run) in runs.iter().enumerate() {
                for process in &run.processes {
                    for cpu in &process.cpus {
                        let span = (process.first, process.last, (element, number));
                        uses.entry((&process.node, *cpu)).or_default().push(span);
                    }
                }
            }
        }
        for ((node, cpu), mut spans) in uses {
            spans.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut longest = spans[0];
            for span @ (from, to, run) in spans {
                if from < longest.1 && run != longest.2 {
                    let detail = format!(
                        "{:?} and {:?} had CPU {cpu} of {node} at {from}",
                        longest.2.0, run.0
                    );
                    self.object(Kind::CoreShared, detail);
                }
                if to > longest.1 {
                    longest = span;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Kind::*, *};
    use crate::chaos::evidence::{Fault, read_jobs, read_runs};

    /// A run on CPU 0 of `n1`.
    fn ran(tag: &str, from: u32, to: u32, last_note: &str) -> String {
        let line = |time, note| format!("{time} {tag} 0 r{from} script 7 n1 0 {note}\n");
        line(from, "on=n1,") + &line(to, last_note)
    }

    fn job(tag: &str) -> Submitted {
        let id = Some(format!("{tag}.pbs"));
        Submitted { tag: tag.into(), id, nodes: 1, is_rerunnable: true, ..Submitted::default() }
    }

    fn ended(tag: &str, reason: &str, exit_status: i32) -> Value {
        let status = json!({"id": format!("{tag}.pbs"), "finishedAt": "", "reason": reason, "exitStatus": exit_status});
        json!({"spec": {"jobName": tag}, "status": status})
    }

    fn fault(at: f64, harm: Harm) -> Fault {
        Fault { name: String::new(), from: at, to: at + 1.0, harm }
    }

    fn check(
        submitted: &[Submitted],
        records: &[String],
        stored: &[Value],
        faults: &[Fault],
    ) -> Vec<Kind> {
        let evidence = Evidence {
            submitted: submitted.into(),
            faults: faults.into(),
            runs: read_runs(&records.concat()).unwrap(),
            stored: read_jobs(&json!({"items": stored})),
            leftovers: Vec::new(),
        };
        violations(&evidence).iter().map(|violation| violation.kind).collect()
    }

    #[test]
    fn an_accepted_job_is_stored_once_and_ends() {
        let (jobs, runs, done) =
            ([job("1")], [ran("1", 10, 20, "exit=0")], ended("1", "Completed", 0));
        assert_eq!(check(&jobs, &runs, std::slice::from_ref(&done), &[]), []);
        assert_eq!(check(&jobs, &[], &[], &[]), [Lost]);
        assert_eq!(check(&jobs, &runs, &[done.clone(), done], &[]), [Duplicated, Duplicated]);
        let waiting = json!({"spec": {"jobName": "1"}, "status": {"id": "1.pbs"}});
        assert_eq!(check(&jobs, &[], &[waiting], &[]), [NeverEnded]);

        let unanswered = [Submitted { id: None, ..job("1") }];
        assert_eq!(check(&unanswered, &[], &[], &[]), []);
        assert_eq!(check(&unanswered, &runs, &[], &[]), [Lost]);
    }

    #[test]
    fn a_result_is_the_one_that_the_job_recorded() {
        for (note, reason, exit_status) in [
            ("exit=3", "Completed", 0),
            ("alive", "Completed", 0),
            ("exit=3", "NonZeroExit", 4),
            ("alive", "Cancelled", 271),
            ("alive", "Walltime", -11),
            ("alive", "Lost", -4),
            ("alive", "LaunchFailed", -1),
        ] {
            let found = check(
                &[job("1")],
                &[ran("1", 10, 20, note)],
                &[ended("1", reason, exit_status)],
                &[],
            );
            assert_eq!(found, [WrongResult], "{note} as {reason}");
        }
        let wide = [Submitted { nodes: 2, ..job("1") }];
        let on_one_node = [ran("1", 10, 20, "exit=0"), "11 1 0 r10 task 8 n1 0 exit=0\n".into()];
        assert_eq!(check(&wide, &on_one_node, &[ended("1", "Completed", 0)], &[]), [WrongResult]);
    }

    #[test]
    fn each_element_of_an_array_has_its_own_result() {
        let runs = ["1 1 1 a script 7 n1 0 exit=0\n2 1 2 b script 8 n1 0 exit=3\n".to_owned()];
        let with_failure = |index: u32| {
            let failures = json!([{"index": index, "reason": "NonZeroExit", "exitStatus": 3}]);
            let mut array = ended("1", "ElementsFailed", 1);
            array["spec"]["array"] = json!("1-2%1");
            array["status"]["array"] = json!({"failed": index.to_string(), "failures": failures});
            check(&[Submitted { elements: 2, ..job("1") }], &runs, &[array], &[])
        };
        assert_eq!((with_failure(2), with_failure(1)), (vec![], vec![WrongResult; 2]));
    }

    #[test]
    fn only_a_fault_that_destroyed_a_run_excuses_another() {
        let twice = |job: Submitted, first_note, fault| {
            let runs = [ran("1", 10, 20, first_note), ran("1", 50, 60, "exit=0")];
            check(&[job], &runs, &[ended("1", "Completed", 0)], &[fault])
        };
        let reboot = |at, node: &str| fault(at, Harm::Jobs(node.into()));
        assert_eq!(twice(job("1"), "alive", reboot(20.0, "n1")), []);
        assert_eq!(twice(job("1"), "exit=0", fault(40.0, Harm::Records("n1".into()))), []);
        for (note, fault) in [
            ("alive", fault(20.0, Harm::None)),
            ("alive", reboot(20.0, "n2")),
            ("alive", reboot(2.0, "n1")),
            ("alive", reboot(55.0, "n1")),
            ("exit=0", reboot(40.0, "n1")),
        ] {
            assert_eq!(twice(job("1"), note, fault.clone()), [StartedTwice], "{fault:?}");
        }
        let once_only = Submitted { is_rerunnable: false, ..job("1") };
        assert_eq!(twice(once_only, "alive", reboot(20.0, "n1")), [StartedTwice]);

        let overlapping = [ran("1", 10, 55, "alive"), ran("1", 50, 60, "exit=0")];
        let found =
            check(&[job("1")], &overlapping, &[ended("1", "Completed", 0)], &[reboot(20.0, "n1")]);
        assert_eq!(found, [StartedTwice, CoreShared]);
    }

    #[test]
    fn a_job_waits_for_its_parent_and_for_the_last_process_on_its_core() {
        let jobs = [job("1"), Submitted { parent: Some("1".into()), ..job("2") }];
        let stored = [ended("1", "Completed", 0), ended("2", "Completed", 0)];
        let mut runs = vec![ran("1", 10, 20, "exit=0"), ran("2", 30, 40, "exit=0")];
        assert_eq!(check(&jobs, &runs, &stored, &[]), []);
        runs.push("11 1 0 r10 daemon 8 n1 0-1 alive\n35 1 0 r10 daemon 8 n1 0-1 alive\n".into());
        assert_eq!(check(&jobs, &runs, &stored, &[]), [OutOfOrder, CoreShared]);

        let dropped = [stored[0].clone(), ended("2", "DependencyFailed", 0)];
        assert_eq!(check(&jobs, &runs[..1], &dropped, &[]), [WrongResult]);
        let leftovers = vec!["sleep".to_owned()];
        assert_eq!(violations(&Evidence { leftovers, ..Evidence::default() })[0].kind, LeftOver);
    }
}
