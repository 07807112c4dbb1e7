//! The two tables of jobs.

use pbs_protocol::JobView;

use super::{name, queue, state};

const MISSING: &str = " -- ";
const LINE_WIDTH: usize = 77;

/// Scripts split rows at blanks, so a value must stay one word.
fn word(text: &str) -> String {
    text.replace(|c: char| c.is_whitespace() || c.is_control(), "_")
}

pub fn plain(jobs: &[JobView]) -> String {
    let header = "Job ID                    Name             User            Time Use S Queue\n\
                  ------------------------- ---------------- --------------- -------- - -----\n";
    let row = |job: &JobView| {
        let name = word(&name(job));
        let name = match name.chars().count() {
            length @ 17.. => format!("...{}", name.chars().skip(length - 13).collect::<String>()),
            _ => name,
        };
        let cpu_time = job.status.usage.map_or("0".to_owned(), |usage| usage.cput.to_string());
        let (id, owner, state, queue) =
            (job.id.to_string(), &job.owner, state(job), word(queue(job)));
        format!("{id:<26} {name:<16} {owner:<15.15} {cpu_time:>8} {state} {queue:<15.15}\n")
    };
    [header.to_owned()].into_iter().chain(jobs.iter().map(row)).collect()
}

pub fn wide(jobs: &[JobView], with_nodes: bool) -> String {
    let mut text = format!(
        "\n{}: \n{:82}Req'd       Req'd       Elap\n\
         Job ID                  Username    Queue    Jobname          SessID  NDS   TSK   Memory      Time    S   Time\n\
         ----------------------- ----------- -------- ---------------- ------ ----- ------ --------- --------- - ---------\n",
        pbs_syntax::ServerName::DEFAULT,
        ""
    );
    for job in jobs {
        let resources = &job.options.resources;
        let or_missing = |value: Option<String>| value.unwrap_or_else(|| MISSING.to_owned());
        let memory = or_missing(
            ["vmem", "pmem", "pvmem", "mem"].into_iter().find_map(|name| resources.shown(name)),
        );
        let usage = job.status.usage.filter(|_| matches!(state(job), 'R' | 'E'));
        let (asked, used) = match resources.shown("cput") {
            Some(cput) => (Some(cput), usage.map(|usage| usage.cput)),
            None => (resources.shown("walltime"), usage.map(|usage| usage.walltime)),
        };
        let (asked, used) = (or_missing(asked), or_missing(used.map(|time| time.to_string())));
        let session = or_missing(
            job.session.filter(|session| *session > 0).map(|session| session.to_string()),
        );
        let (id, name, queue, state) =
            (job.id.to_string(), word(&name(job)), word(queue(job)), state(job));
        let JobView { owner, node_count, cores, .. } = job;
        text += &format!(
            "{id:<23} {owner:<11.11} {queue:<8.8} {name:<16.16} {session:>6} {node_count:>5} {cores:>6} {memory:>9} {asked:>9} {state} {used:>9}\n"
        );
        if with_nodes {
            text += &host_lines(job.status.exec_host.as_deref().unwrap_or(MISSING));
        }
    }
    text
}

fn host_lines(exec_host: &str) -> String {
    let mut lines = vec![String::new()];
    for (position, host) in exec_host.split('+').enumerate() {
        let entry = if position == 0 { host.to_owned() } else { format!("+{host}") };
        match lines.last_mut() {
            Some(line) if position == 0 || 3 + line.len() + entry.len() < LINE_WIDTH => {
                *line += &entry
            }
            _ => lines.push(entry),
        }
    }
    lines.iter().map(|line| format!("   {line}\n")).collect()
}
