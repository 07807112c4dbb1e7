//! The grammars that ask for cores: `nodes=`, `select=`, `place=` and `-L`.

use crate::{
    ErrorCode, Refusal, Size,
    resources::{near_miss, stored_warning},
};

/// Far above any cluster, and low enough that products of two counts cannot overflow.
const MAX_COUNT: u32 = 10_000_000;

/// What applies to every part is copied into each, so their product is bounded too.
const MAX_PARTS: usize = 5000;
const MAX_COMMON_NAMES: usize = 16;

const GPU_MODES: &[&str] =
    &["exclusive_thread", "exclusive", "exclusive_process", "default", "shared", "reseterr"];

/// `count` copies of a piece of a request, each of which must fit on one node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chunk {
    pub count: u32,
    pub cores: u32,
    pub gpus: u32,
    pub memory: Option<Size>,
    /// Lines in the node file.
    pub ranks: u32,
    /// `OMP_NUM_THREADS`, which only `select=` sets.
    pub threads: Option<u32>,
    /// Host names and properties, all of which the node must have.
    pub names: Vec<String>,
    /// No other chunk with this flag may be on the same node.
    pub own_node: bool,
}

impl Chunk {
    pub fn new(count: u32, cores: u32) -> Self {
        let names = Vec::new();
        Self {
            count,
            cores,
            gpus: 0,
            memory: None,
            ranks: cores,
            threads: None,
            names,
            own_node: false,
        }
    }
}

/// How chunks are laid over nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spread {
    #[default]
    Free,
    Pack,
    Scatter,
}

fn bad_syntax(detail: String) -> Refusal {
    ErrorCode::BadSyntax.because(detail)
}

pub(crate) fn count(name: &str, text: &str, least: u32) -> Result<u32, Refusal> {
    crate::digits(text.trim()).filter(|count| (least..=MAX_COUNT).contains(count)).ok_or_else(
        || {
            bad_syntax(format!(
                "{name} must be a whole number from {least} to {MAX_COUNT}, not {text:?}"
            ))
        },
    )
}

fn parts(text: &str) -> Result<impl Iterator<Item = &str>, Refusal> {
    let is_within = text.matches('+').count() < MAX_PARTS;
    is_within
        .then(|| text.split('+'))
        .ok_or_else(|| bad_syntax(format!("the limit is {MAX_PARTS} parts; use counts")))
}

/// Checks the names that every part of a request is to have.
pub(crate) fn common<'a>(names: impl Iterator<Item = &'a str>) -> Result<Vec<&'a str>, Refusal> {
    let names: Vec<_> = names.collect();
    let is_within = names.len() <= MAX_COMMON_NAMES
        && names.iter().map(|name| name.len()).sum::<usize>() <= 256;
    is_within.then_some(names).ok_or_else(|| {
        bad_syntax(format!("the limit is {MAX_COMMON_NAMES} properties of 256 bytes in all"))
    })
}

pub(crate) fn node_name(text: &str) -> Result<String, Refusal> {
    let is_name =
        !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-._".contains(c));
    is_name.then(|| text.to_owned()).ok_or_else(|| {
        bad_syntax(format!("{text:?} is not a host name or a property; write it like 2:ppn=8:ib"))
    })
}

/// Splits `2:a:b` into its count, which may be left out, and its items.
fn counted_items(part: &str) -> Result<(u32, Vec<&str>), Refusal> {
    let mut items: Vec<_> = part.split(':').map(str::trim).collect();
    let is_count = items[0].chars().all(|c| c.is_ascii_digit() || c == '-');
    let copies = if is_count { count("the count", items.remove(0), 1)? } else { 1 };
    Ok((copies, items))
}

/// What a `nodes=` value asks for.
pub(crate) struct NodeSpec {
    pub chunks: Vec<Chunk>,
    /// `nodes=1:ppn=4:mem=8gb` is a slip for `,mem=8gb`, so it counts for the whole job.
    pub job_memory: Option<Size>,
}

pub(crate) fn parse_nodes(text: &str, warnings: &mut Vec<String>) -> Result<NodeSpec, Refusal> {
    let mut sections = text.split('#');
    let parts = parts(sections.next().unwrap_or_default())?;
    // `#shared` meant time-shared nodes long ago; nodes are shared unless a job says otherwise.
    let common = common(sections.filter(|item| *item != "shared"))?;
    let mut spec = NodeSpec { chunks: Vec::new(), job_memory: None };
    for part in parts {
        let (copies, items) = counted_items(part)?;
        let mut chunk = Chunk { own_node: true, ..Chunk::new(copies, 1) };
        for item in items.iter().chain(&common) {
            let Some((key, value)) = item.split_once('=') else {
                if chunk.gpus > 0 && GPU_MODES.contains(item) {
                    warnings.push(format!("GPU mode {item} is stored but has no effect"));
                } else {
                    chunk.names.push(node_name(item)?);
                }
                continue;
            };
            match key.to_ascii_lowercase().as_str() {
                "ppn" | "ncpus" => chunk.cores = count(key, value, 1)?,
                "gpus" | "ngpus" => chunk.gpus = count(key, value, 0)?,
                "mem" => spec.job_memory = Some(value.parse()?),
                "mics" => warnings.push(stored_warning(key, value)),
                _ => {
                    return Err(bad_syntax(format!(
                        "{item:?} cannot be part of a node request, which takes ppn=, gpus= and \
                         properties; put a comma before another resource"
                    )));
                }
            }
        }
        chunk.ranks = chunk.cores;
        spec.chunks.push(chunk);
    }
    Ok(spec)
}

pub(crate) fn parse_select(text: &str, warnings: &mut Vec<String>) -> Result<Vec<Chunk>, Refusal> {
    const KEYS: [&str; 6] = ["ncpus", "mem", "mpiprocs", "ompthreads", "ngpus", "host"];
    let read_chunk = |part| {
        let (copies, items) = counted_items(part)?;
        let mut chunk = Chunk::new(copies, 1);
        for item in items {
            let (key, value) = item.split_once('=').ok_or_else(|| {
                bad_syntax(format!("{item:?} has no value; write it like 2:ncpus=8:mem=4gb"))
            })?;
            match key.to_ascii_lowercase().as_str() {
                "ncpus" => chunk.cores = count(key, value, 1)?,
                "mem" => chunk.memory = Some(value.parse()?),
                "mpiprocs" => chunk.ranks = count(key, value, 0)?,
                "ompthreads" => chunk.threads = Some(count(key, value, 1)?),
                "ngpus" | "gpus" => chunk.gpus = count(key, value, 0)?,
                "host" | "vnode" | "feature" => chunk.names.push(node_name(value)?),
                "ppn" => return Err(bad_syntax(format!("write ncpus={value} for {item}"))),
                "walltime" | "cput" | "place" => {
                    return Err(bad_syntax(format!("put a comma before {item}, not a colon")));
                }
                other => match near_miss(other, KEYS.into_iter()) {
                    Some(known) if other != "vmem" => {
                        let detail = format!("unknown resource {item}; write {known}={value}");
                        return Err(ErrorCode::UnknownResource.because(detail));
                    }
                    _ => warnings.push(stored_warning(key, value)),
                },
            }
        }
        chunk.threads = chunk.threads.or(Some((chunk.cores / chunk.ranks.max(1)).max(1)));
        Ok(chunk)
    };
    parts(text)?.map(read_chunk).collect()
}

/// Reads `place=` into the spread, and whether nodes are the job's alone.
pub(crate) fn parse_place(
    text: &str,
    warnings: &mut Vec<String>,
) -> Result<(Spread, bool), Refusal> {
    let (mut spread, mut exclusive) = (Spread::Free, false);
    for word in text.to_ascii_lowercase().split(':') {
        match word {
            "free" => spread = Spread::Free,
            "pack" => spread = Spread::Pack,
            "scatter" | "vscatter" => spread = Spread::Scatter,
            "excl" | "exclhost" => exclusive = true,
            "shared" => exclusive = false,
            _ if word.starts_with("group=") => warnings.push(stored_warning("place", word)),
            _ => {
                return Err(ErrorCode::IllegalValue.because(format!(
                    "{word:?} is not a placement; use free, pack or scatter, then :excl or :shared"
                )));
            }
        }
    }
    Ok((spread, exclusive))
}

/// Rewrites Torque's `-L tasks=2:lprocs=4` as the `select=` chunk that means the same.
/// Also says whether each task wants a whole node.
pub(crate) fn tasks_as_select(
    text: &str,
    warnings: &mut Vec<String>,
) -> Result<(String, bool), Refusal> {
    let mut is_exclusive = false;
    let mut items = text.split(':');
    let tasks = items.next().and_then(|first| first.strip_prefix("tasks=")).ok_or_else(|| {
        ErrorCode::Usage.because(format!("{text:?} must begin with tasks=, as in tasks=2:lprocs=4"))
    })?;
    let mut select = count("tasks", tasks, 1)?.to_string();
    for item in items {
        select += &match item.split_once('=').unwrap_or((item, "")) {
            ("lprocs", "all") => {
                warnings.push(
                    "-L lprocs=all gives each task a whole node, but one line in $PBS_NODEFILE; \
                     for more, give the number of cores"
                        .to_owned(),
                );
                is_exclusive = true;
                continue;
            }
            ("lprocs", cores) => format!(":ncpus={cores}:mpiprocs={cores}"),
            ("memory", size) => format!(":mem={size}"),
            ("gpus" | "feature", _) => format!(":{item}"),
            ("place", "node") => {
                is_exclusive = true;
                continue;
            }
            // A task's cores are always as close together as the node allows.
            ("usecores" | "allowthreads" | "cph", "") | ("place", "core") => continue,
            ("usethreads" | "cpt" | "place" | "swap" | "maxtpn" | "mics" | "gres", _) => {
                warnings.push(format!("-L {item} has no effect"));
                continue;
            }
            (mode, "") if GPU_MODES.contains(&mode) => {
                warnings.push(format!("GPU mode {mode} has no effect"));
                continue;
            }
            _ => {
                return Err(ErrorCode::Usage.because(format!(
                    "{item:?} is not part of -L, which takes tasks, lprocs, memory, gpus and feature"
                )));
            }
        };
    }
    Ok((select, is_exclusive))
}
