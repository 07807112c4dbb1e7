//! The machine's cores and memory, and the slots that are made of them.

use std::{collections::BTreeSet, fs, io, path::Path, str::FromStr};

use pbs_crds::Gpu;
use pbs_supervisor::at;
use pbs_syntax::{Domain, IndexSet, Size, Slice};

/// One of several nodes that a sandbox makes of one machine.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    position: usize,
    nodes: usize,
    cores: usize,
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(['/', ':']).map(str::parse).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[position, nodes, cores]) if position < nodes && cores > 0 => {
                Ok(Self { position, nodes, cores })
            }
            _ => Err("write it like 0/2:4"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
struct Slot {
    cpus: IndexSet,
    /// Position in `Topology::numa`.
    domain: usize,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Topology {
    slots: Vec<Slot>,
    /// The kernel's number of each NUMA node, and its memory.
    numa: Vec<(u32, Size)>,
    pub gpus: Vec<Gpu>,
    pub message: Option<String>,
}

fn read_list(path: &Path) -> io::Result<IndexSet> {
    at(path, fs::read_to_string(path))?.trim().parse().map_err(io::Error::other)
}

fn memory_total(meminfo: &Path) -> io::Result<u64> {
    let text = at(meminfo, fs::read_to_string(meminfo))?;
    let kilobytes = text
        .split_once("MemTotal:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<u64>().ok());
    at(meminfo, kilobytes.map(|kilobytes| kilobytes << 10).ok_or(io::ErrorKind::InvalidData))
}

/// In the order of their PCI addresses, which is also how `nvidia-smi` numbers them.
fn nvidia_gpus(root: &Path, numa_ids: &[u32]) -> Vec<Gpu> {
    let listed = root.join("proc/driver/nvidia/gpus");
    let addresses: BTreeSet<_> = fs::read_dir(&listed)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name())
        .collect();
    let gpu = |address: &std::ffi::OsString| {
        let information = fs::read_to_string(listed.join(address).join("information")).ok()?;
        let minor = information.lines().find_map(|line| line.strip_prefix("Device Minor:"))?.trim();
        let numa_id =
            fs::read_to_string(root.join("sys/bus/pci/devices").join(address).join("numa_node"))
                .unwrap_or_default();
        let numa_node = numa_ids
            .iter()
            .position(|id| id.to_string() == numa_id.trim())
            .map(|position| position as u32);
        Some(Gpu { device: format!("/dev/nvidia{minor}"), numa_node })
    };
    addresses.iter().filter_map(gpu).collect()
}

impl Topology {
    /// Reads the machine below `root`. A slot is a core with those of its threads that are `allowed`.
    pub fn discover(root: &Path, allowed: &IndexSet) -> io::Result<Self> {
        let system = root.join("sys/devices/system");
        let mut numa_nodes = Vec::new();
        // A kernel built without NUMA has no such directory.
        if system.join("node").exists() {
            for id in read_list(&system.join("node/has_memory"))?.iter() {
                let node = system.join(format!("node/node{id}"));
                numa_nodes.push((
                    id,
                    read_list(&node.join("cpulist"))?,
                    memory_total(&node.join("meminfo"))?,
                ));
            }
        } else {
            numa_nodes.push((0, allowed.clone(), memory_total(&root.join("proc/meminfo"))?));
        }

        let mut slots = Vec::new();
        let mut unseen = allowed.clone();
        while let Some(cpu) = unseen.first() {
            let siblings =
                read_list(&system.join(format!("cpu/cpu{cpu}/topology/thread_siblings_list")))?;
            let mut cpus = siblings.intersection(&unseen);
            cpus.insert(cpu);
            unseen.remove_all(&cpus);
            let domain = numa_nodes.iter().position(|(_, cpus, _)| cpus.contains(cpu)).unwrap_or(0);
            slots.push(Slot { cpus, domain });
        }
        slots.sort_by_key(|slot| slot.domain);

        let numa = numa_nodes.iter().map(|(id, _, bytes)| (*id, Size(*bytes).roughly())).collect();
        let ids: Vec<_> = numa_nodes.iter().map(|(id, ..)| *id).collect();
        Ok(Self { slots, numa, gpus: nvidia_gpus(root, &ids), message: None })
    }

    /// The part that falls to one of a sandbox's nodes. Slots beyond the real cores wrap around.
    pub fn share(mut self, Share { position, nodes, cores }: Share) -> Self {
        let real = self.slots.len();
        self.slots =
            self.slots.iter().cycle().skip(position * cores).take(cores).cloned().collect();
        self.numa
            .iter_mut()
            .for_each(|(_, memory)| *memory = Size(memory.0 / nodes as u64).roughly());
        self.gpus.retain(|_| position == 0);
        self.message = (nodes * cores > real).then(|| {
            format!(
                "{} declared cores are mapped onto {real} real ones so jobs may share a core",
                nodes * cores
            )
        });
        self
    }

    pub fn domains(&self) -> Vec<Domain> {
        let cores_in = |domain| {
            (0..)
                .zip(&self.slots)
                .filter(move |(_, slot)| slot.domain == domain)
                .map(|(number, _)| number)
        };
        let domains = self.numa.iter().enumerate();
        domains
            .map(|(domain, (_, memory))| Domain {
                cores: cores_in(domain).collect(),
                memory: *memory,
                gpus: IndexSet::default(),
            })
            .collect()
    }

    pub fn cpus(&self) -> IndexSet {
        self.slots.iter().flat_map(|slot| slot.cpus.iter()).collect()
    }

    pub fn numa_nodes(&self) -> IndexSet {
        self.numa.iter().map(|(id, _)| *id).collect()
    }

    pub fn cores(&self) -> Vec<IndexSet> {
        self.slots.iter().map(|slot| slot.cpus.clone()).collect()
    }

    /// The CPUs and NUMA nodes behind a slice, or `None` if it names a slot that is not here.
    pub fn locate(&self, slice: &Slice) -> Option<(IndexSet, IndexSet)> {
        let cpus = match slice.threads {
            true => {
                Some(slice.cores.clone()).filter(|cpus| cpus.intersection(&self.cpus()) == *cpus)?
            }
            false => {
                let slots = slice
                    .cores
                    .iter()
                    .map(|slot| self.slots.get(slot as usize))
                    .collect::<Option<Vec<_>>>()?;
                slots.iter().flat_map(|slot| slot.cpus.iter()).collect()
            }
        };
        let charged = slice
            .memory
            .iter()
            .enumerate()
            .filter(|(_, size)| size.0 > 0)
            .map(|(domain, _)| domain);
        let charged: BTreeSet<_> = charged.collect();
        // A job that named no memory may grow into all of it; the kernel gives it near memory first.
        let numa = self
            .numa
            .iter()
            .enumerate()
            .filter(|(domain, _)| !slice.bounded || charged.contains(domain));
        Some((cpus, numa.map(|(_, (id, _))| *id).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets of two cores, numbered as most servers do: a core's second thread is four on.
    fn two_sockets() -> Topology {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            let path = root.path().join("sys/devices/system").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        };
        write("node/has_memory".into(), "0-1".into());
        for (node, cpus) in ["0,2,4,6", "1,3,5,7"].iter().enumerate() {
            write(format!("node/node{node}/cpulist"), cpus.to_string());
            write(
                format!("node/node{node}/meminfo"),
                format!("Node {node} MemTotal:       16777216 kB"),
            );
        }
        for cpu in 0..8 {
            write(
                format!("cpu/cpu{cpu}/topology/thread_siblings_list"),
                format!("{},{}", cpu % 4, cpu % 4 + 4),
            );
        }
        write(
            "../../../proc/driver/nvidia/gpus/0000:b1:00.0/information".into(),
            "Model: X\nDevice Minor: \t 3".into(),
        );
        write("../../bus/pci/devices/0000:b1:00.0/numa_node".into(), "1".into());
        Topology::discover(root.path(), &"0-7".parse().unwrap()).unwrap()
    }

    fn locate(topology: &Topology, cores: &str, bounded: bool) -> Option<String> {
        let memory = vec![Size(0), Size(1 << 30)];
        let slice = Slice {
            node: "n".into(),
            cores: cores.parse().unwrap(),
            gpus: IndexSet::default(),
            threads: false,
            fenced: false,
            memory,
            bounded,
            ranks: 1,
        };
        topology.locate(&slice).map(|(cpus, numa)| format!("{cpus} on {numa}"))
    }

    #[test]
    fn a_slot_is_a_whole_core_and_memory_stays_near() {
        let topology = two_sockets();
        assert_eq!(topology.gpus, [Gpu { device: "/dev/nvidia3".into(), numa_node: Some(1) }]);
        assert_eq!(
            topology.domains()[1],
            Domain {
                cores: "2-3".parse().unwrap(),
                memory: Size(16 << 30),
                gpus: IndexSet::default()
            }
        );
        assert_eq!(locate(&topology, "2", true).unwrap(), "1,5 on 1");
        assert_eq!(locate(&topology, "2", false).unwrap(), "1,5 on 0-1");
        assert_eq!(locate(&topology, "4", true), None);
    }

    #[test]
    fn a_sandbox_node_says_when_its_cores_are_shared() {
        let apart = two_sockets().share("1/2:2".parse().unwrap());
        assert_eq!(
            (apart.cpus().to_string(), apart.domains()[0].memory, apart.message),
            ("1,3,5,7".into(), Size(8 << 30), None)
        );
        assert!(
            two_sockets()
                .share("1/2:3".parse().unwrap())
                .message
                .unwrap()
                .contains("6 declared cores")
        );
    }
}
