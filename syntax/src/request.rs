//! The one form that every way of asking for resources becomes.

use serde::{Deserialize, Serialize};

use crate::{
    Chunk, Duration, ErrorCode, Refusal, ResourceList, Size, Spread,
    chunks::{self, count},
    resources::stored_warning,
};

/// Less than this cannot even start a shell, so it is a number that lost its unit.
const LEAST_MEMORY: Size = Size(1 << 20);

/// What the scheduler must find for a job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub chunks: Vec<Chunk>,
    pub spread: Spread,
    /// No other job may use the job's nodes.
    pub exclusive: bool,
    pub limits: Limits,
}

/// What the node enforces besides cores and memory.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Limits {
    pub walltime: Option<Duration>,
    pub cpu_time: Option<Duration>,
    pub process_cpu_time: Option<Duration>,
    pub process_address_space: Option<Size>,
    pub file_size: Option<Size>,
    pub nice: Option<i32>,
    /// A signal for the script, and how long before the walltime it is sent.
    pub warning: Option<(i32, Duration)>,
}

impl Request {
    /// Reads a resource list. Whatever is accepted but has no effect is added to `warnings`.
    pub fn parse(list: &ResourceList, warnings: &mut Vec<String>) -> Result<Self, Refusal> {
        list.check_names(warnings)?;
        let (mut chunks, job_memory) = read_chunks(list, warnings)?;
        apply_to_every_chunk(list, &mut chunks)?;
        share_out_memory(list, job_memory, &mut chunks)?;

        let place = read(list, "place", |text| chunks::parse_place(text, warnings))?;
        let (spread, mut exclusive) = place.unwrap_or_default();
        match list.value("naccesspolicy").map(str::to_ascii_lowercase).as_deref() {
            None | Some("shared") => {}
            Some("singlejob" | "singletask" | "singleuser") => exclusive = true,
            Some(other) => warnings.push(stored_warning("naccesspolicy", other)),
        }
        // `pack` puts `nodes=2` on one node too, and `scatter` parts the chunks of `select=2`.
        for chunk in &mut chunks {
            chunk.own_node = spread == Spread::Scatter || chunk.own_node && spread == Spread::Free;
        }
        chunks.shrink_to_fit();
        Ok(Self { chunks, spread, exclusive, limits: read_limits(list)? })
    }

    pub fn cores(&self) -> u64 {
        self.total(|chunk| chunk.cores.into())
    }

    /// How many chunks there are; Torque's `nodect`.
    pub fn node_count(&self) -> u64 {
        self.total(|_| 1)
    }

    /// An amount of each chunk, added up over the whole job.
    pub fn total(&self, amount: impl Fn(&Chunk) -> u64) -> u64 {
        let each = self.chunks.iter().map(|chunk| amount(chunk).saturating_mul(chunk.count.into()));
        each.fold(0, u64::saturating_add)
    }
}

fn read<T>(
    list: &ResourceList,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, Refusal>,
) -> Result<Option<T>, Refusal> {
    let Some(text) = list.value(name) else { return Ok(None) };
    parse(text).map(Some).map_err(|refusal| refusal.within(format!("{name}={text}")))
}

fn read_count(list: &ResourceList, name: &str, least: u32) -> Result<Option<u32>, Refusal> {
    list.value(name).map(|text| count(name, text, least)).transpose()
}

fn read_memory(list: &ResourceList, name: &str) -> Result<Option<Size>, Refusal> {
    // Zero is how scripts ask for no limit.
    read(list, name, str::parse)?
        .filter(|size| *size != Size(0))
        .map(|size| plausible(name, size))
        .transpose()
}

fn plausible(name: &str, size: Size) -> Result<Size, Refusal> {
    (size >= LEAST_MEMORY).then_some(size).ok_or_else(|| {
        ErrorCode::IllegalValue.because(format!(
            "{name}={size} is too little to start a process; a bare number counts bytes, so add mb or gb"
        ))
    })
}

fn read_chunks(
    list: &ResourceList,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Chunk>, Option<Size>), Refusal> {
    let pairs = [
        ("nodes", "ncpus"),
        ("select", "nodes"),
        ("select", "ncpus"),
        ("select", "procs"),
        ("procs", "ncpus"),
    ];
    for (one, other) in pairs {
        if list.contains_key(one) && list.contains_key(other) {
            return Err(ErrorCode::ConflictingOptions.because(format!(
                "Jobs may not mix -l {one} with -l {other}; ask for cores in one way, such as nodes=1:ppn=4"
            )));
        }
    }
    let nodes = read(list, "nodes", |text| chunks::parse_nodes(text, warnings))?;
    let (mut chunks, job_memory) =
        nodes.map(|spec| (spec.chunks, spec.job_memory)).unwrap_or_default();
    chunks.extend(
        read(list, "select", |text| chunks::parse_select(text, warnings))?.unwrap_or_default(),
    );
    chunks.extend(read_count(list, "procs", 1)?.map(|procs| Chunk::new(procs, 1)));
    if chunks.is_empty() {
        chunks.push(Chunk::new(1, read_count(list, "ncpus", 1)?.unwrap_or(1)));
    }
    Ok((chunks, job_memory))
}

fn apply_to_every_chunk(list: &ResourceList, chunks: &mut [Chunk]) -> Result<(), Refusal> {
    let names = |text: &str| {
        chunks::common(text.split([':', '&']))?.into_iter().map(chunks::node_name).collect()
    };
    let features: Vec<_> = read(list, "feature", names)?.unwrap_or_default();
    let host: Vec<_> = read(list, "host", names)?.unwrap_or_default();
    let gpus = read_count(list, "gpus", 0)?.or(read_count(list, "ngpus", 0)?);
    let (ranks, threads) = (read_count(list, "mpiprocs", 0)?, read_count(list, "ompthreads", 1)?);
    for chunk in chunks {
        chunk.names.extend(features.iter().chain(&host).cloned());
        chunk.gpus = chunk.gpus.max(gpus.unwrap_or(0));
        chunk.ranks = ranks.unwrap_or(chunk.ranks);
        chunk.threads = threads.or(chunk.threads);
        // Each rank is a line of the node file, which the node builds in memory.
        if chunk.ranks > chunk.cores.saturating_mul(64) {
            return Err(ErrorCode::IllegalValue.because(format!(
                "mpiprocs={} is more than 64 ranks for each of {} cores; raise ncpus",
                chunk.ranks, chunk.cores
            )));
        }
    }
    Ok(())
}

/// `mem` is for the whole job and `pmem` for each core; the larger share counts, as in Torque.
fn share_out_memory(
    list: &ResourceList,
    from_node_spec: Option<Size>,
    chunks: &mut [Chunk],
) -> Result<(), Refusal> {
    let copies: u64 = chunks.iter().map(|chunk| u64::from(chunk.count)).sum();
    let (mem, pmem) = (read_memory(list, "mem")?, read_memory(list, "pmem")?);
    let mem = from_node_spec.map(|size| plausible("mem", size)).transpose()?.or(mem);
    let (per_job, per_core) = match (mem, pmem) {
        (None, None) => (read_memory(list, "vmem")?, read_memory(list, "pvmem")?),
        resident => resident,
    };
    for chunk in chunks {
        let share = per_job.map(|size| Size(size.0.div_ceil(copies)));
        let by_cores = per_core.map(|size| Size(size.0.saturating_mul(chunk.cores.into())));
        let own = chunk.memory.filter(|size| *size != Size(0)).map(|size| plausible("mem", size));
        chunk.memory = own.transpose()?.or(share.max(by_cores));
    }
    Ok(())
}

/// Reads Moab's `signal=USR1@2:00`.
fn read_warning(text: &str) -> Result<(i32, Duration), Refusal> {
    let (signal, lead) = text.split_once('@').unwrap_or((text, "60"));
    let number = crate::signal_number(signal).filter(|number| *number > 0).ok_or_else(|| {
        ErrorCode::IllegalValue.because("write a signal and seconds, such as USR1@120")
    })?;
    Ok((number, lead.parse()?))
}

fn read_limits(list: &ResourceList) -> Result<Limits, Refusal> {
    let time = |name| {
        read(list, name, |text| match text.parse()? {
            Duration(0) => Err(ErrorCode::IllegalValue.because("leave it out for no limit")),
            time => Ok(time),
        })
    };
    let nice = read(list, "nice", |text| {
        crate::digits(text)
            .filter(|nice| *nice <= 19)
            .ok_or_else(|| ErrorCode::IllegalValue.because("use a number from 0 to 19"))
    })?;
    let address_space = [read_memory(list, "vmem")?, read_memory(list, "pvmem")?];
    Ok(Limits {
        walltime: time("walltime")?,
        cpu_time: time("cput")?,
        process_cpu_time: time("pcput")?,
        process_address_space: address_space.into_iter().flatten().min(),
        file_size: read(list, "file", str::parse)?,
        nice,
        warning: read(list, "signal", read_warning)?,
    })
}
