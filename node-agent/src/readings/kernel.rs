//! The readings that `/proc` and `/sys` give.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use pbs_protocol::Levels;
use pbs_syntax::IndexSet;

const SECTOR: u64 = 512;
/// InfiniBand counts words of this many bytes.
const WORD: u64 = 4;
/// The type of an IPoIB interface, whose traffic its port counts too.
const IP_OVER_INFINIBAND: u64 = 32;
/// The drivers whose first sensor is that of a whole socket. Reading a core's would interrupt it.
const SOCKET_SENSORS: [&str; 4] = ["coretemp", "k10temp", "zenpower", "cpu_thermal"];

/// Bytes so far, by the file that says so. Devices may come and go between two looks.
type Traffic = BTreeMap<PathBuf, u64>;

/// What the kernel has counted since it started.
pub struct Counters {
    busy_ticks: u64,
    all_ticks: u64,
    context_switches: Option<u64>,
    disk: Traffic,
    network: Traffic,
}

fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number(path: PathBuf) -> Option<u64> {
    text(path).trim().parse().ok()
}

fn numbers(line: &str) -> Vec<u64> {
    line.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

fn numbers_after(key: &str, text: &str) -> Vec<u64> {
    numbers(text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default())
}

fn entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Bridges, RAID and the like have no `device`, and would count the same bytes again.
fn hardware(class: PathBuf) -> impl Iterator<Item = PathBuf> {
    entries(class).filter(|entry| entry.join("device").exists())
}

impl Counters {
    pub fn read(root: &Path) -> Self {
        let stat = text(root.join("proc/stat"));
        // User, nice, system, idle, waiting for I/O, two kinds of interrupt, and stolen.
        let ticks = numbers_after("cpu ", &stat);
        let all_ticks: u64 = ticks.iter().take(8).sum();

        // Each path to an NVMe disk is a hidden disk of its own.
        let disks =
            hardware(root.join("sys/block")).filter(|disk| number(disk.join("hidden")) != Some(1));
        let disk = disks.filter_map(|disk| {
            let fields = numbers(&text(disk.join("stat")));
            Some((disk, (fields.get(2)? + fields.get(6)?) * SECTOR))
        });

        let interfaces = hardware(root.join("sys/class/net"))
            .filter(|interface| number(interface.join("type")) != Some(IP_OVER_INFINIBAND))
            .flat_map(|interface| {
                ["rx_bytes", "tx_bytes"].map(|name| (interface.join("statistics").join(name), 1))
            });
        let ports = entries(root.join("sys/class/infiniband"))
            .flat_map(|adapter| entries(adapter.join("ports")))
            .flat_map(|port| {
                ["port_rcv_data", "port_xmit_data"]
                    .map(|name| (port.join("counters").join(name), WORD))
            });
        let network = interfaces
            .chain(ports)
            .filter_map(|(file, unit)| Some((file.clone(), number(file)?.saturating_mul(unit))));

        Self {
            busy_ticks: all_ticks - ticks.iter().skip(3).take(2).sum::<u64>(),
            all_ticks,
            context_switches: numbers_after("ctxt ", &stat).pop(),
            disk: disk.collect(),
            network: network.collect(),
        }
    }
}

pub fn levels(root: &Path, before: &Counters, now: &Counters, elapsed: Duration) -> Levels {
    let rate = |count: u64| count as f32 / elapsed.as_secs_f32();
    let throughput = |before: &Traffic, now: &Traffic| {
        let moved = |(file, bytes): (&PathBuf, &u64)| bytes.checked_sub(*before.get(file)?);
        now.iter().filter_map(moved).reduce(u64::saturating_add).map(rate)
    };
    let ticks = now.all_ticks.checked_sub(before.all_ticks).filter(|ticks| *ticks > 0);
    let busy = now.busy_ticks.saturating_sub(before.busy_ticks);
    let switches = now.context_switches.zip(before.context_switches);
    let sensors = entries(root.join("sys/class/hwmon"))
        .filter(|sensor| SOCKET_SENSORS.contains(&text(sensor.join("name")).trim()));
    Levels {
        cpu: ticks.map(|ticks| busy.min(ticks) as f32 / ticks as f32),
        load: text(root.join("proc/loadavg")).split(' ').next().and_then(|load| load.parse().ok()),
        free_memory: numbers_after("MemAvailable:", &text(root.join("proc/meminfo")))
            .pop()
            .map(|kilobytes| kilobytes as f32 * 1024.0),
        disk: throughput(&before.disk, &now.disk),
        network: throughput(&before.network, &now.network),
        context_switches: switches.and_then(|(now, before)| now.checked_sub(before)).map(rate),
        temperature: sensors
            .filter_map(|sensor| number(sensor.join("temp1_input")))
            .max()
            .map(|thousandths| thousandths as f32 / 1000.0),
        gpu: None,
    }
}

pub fn sockets(root: &Path) -> Vec<IndexSet> {
    let mut sockets: Vec<IndexSet> = entries(root.join("sys/devices/system/cpu"))
        .filter_map(|cpu| fs::read_to_string(cpu.join("topology/core_siblings_list")).ok())
        .filter_map(|list| list.trim().parse().ok())
        .collect();
    sockets.sort_by_key(IndexSet::first);
    sockets.dedup();
    sockets
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine on which every counter has gone up `step` times.
    fn machine(root: &Path, step: u64) -> Counters {
        let disk = format!("1 0 {0} 0 1 0 {0} 0 0 0 0", 1000 * step);
        let (ticks, bytes) = (100 * step, (5000 * step).to_string());
        let stat = format!("cpu  {0} 0 {ticks} 0 {ticks} 0 0 0 {0} 0\nctxt {bytes}\n", 2 * ticks);
        for (path, content) in [
            ("proc/stat", stat.as_str()),
            ("proc/loadavg", "3.50 2.00 1.00 1/100 42\n"),
            ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:    2048 kB\n"),
            ("sys/block/nvme0n1/device", ""),
            ("sys/block/nvme0n1/stat", &disk),
            ("sys/block/nvme0c0n1/device", ""),
            ("sys/block/nvme0c0n1/hidden", "1\n"),
            ("sys/block/nvme0c0n1/stat", &disk),
            ("sys/block/md0/stat", &disk),
            ("sys/class/net/eth0/device", ""),
            ("sys/class/net/eth0/statistics/rx_bytes", &bytes),
            ("sys/class/net/veth1/statistics/rx_bytes", &bytes),
            ("sys/class/net/ib0/device", ""),
            ("sys/class/net/ib0/type", "32\n"),
            ("sys/class/net/ib0/statistics/rx_bytes", &bytes),
            ("sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data", &bytes),
            ("sys/class/hwmon/hwmon0/name", "nvme\n"),
            ("sys/class/hwmon/hwmon0/temp1_input", "99000\n"),
            ("sys/class/hwmon/hwmon1/name", "coretemp\n"),
            ("sys/class/hwmon/hwmon1/temp1_input", "61500\n"),
            ("sys/devices/system/cpu/cpu0/topology/core_siblings_list", "0,2\n"),
            ("sys/devices/system/cpu/cpu1/topology/core_siblings_list", "1\n"),
            ("sys/devices/system/cpu/cpu2/topology/core_siblings_list", "0,2\n"),
        ] {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        Counters::read(root)
    }

    #[test]
    fn each_byte_and_tick_counts_once() {
        let root = tempfile::tempdir().unwrap();
        let (before, now) = (machine(root.path(), 1), machine(root.path(), 2));
        let expected = Levels {
            cpu: Some(0.75),
            load: Some(3.5),
            free_memory: Some(2048.0 * 1024.0),
            disk: Some(102_400.0),
            network: Some(2500.0),
            context_switches: Some(500.0),
            temperature: Some(61.5),
            gpu: None,
        };
        assert_eq!(levels(root.path(), &before, &now, Duration::from_secs(10)), expected);
        assert_eq!(sockets(root.path()), ["0,2".parse().unwrap(), "1".parse().unwrap()]);
    }

    #[test]
    fn counters_that_went_back_and_files_that_are_missing_give_no_reading() {
        let (root, empty) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (before, now) = (machine(root.path(), 2), machine(root.path(), 1));
        assert_eq!(levels(empty.path(), &before, &now, Duration::from_secs(10)), Levels::default());
    }
}
