//! The acceptance load: which jobs run where, and which nodes stand out.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pbs_crds::{PbsJobSpec, Phase};
use pbs_protocol::NodeView;
use pbs_syntax::{JobOptions, NodeName};

use super::{
    Finding, Trouble, Verdict,
    jobs::{Runner, job, probing, silenced},
    listed,
    load::Rates,
    probe::Probe,
    say, trouble,
};

/// A node stands out below this part of the median.
const LEAST_SHARE: f64 = 0.75;
const NO_MPI: i32 = 77;
const BURST_PER_NODE: usize = 20;
const LARGEST_BURST: usize = 10_000;

pub struct Plan<'a> {
    pub nodes: &'a [&'a NodeView],
    pub paths: &'a [String],
    pub mpi_setup: Option<&'a str>,
}

#[derive(Default)]
struct Results {
    /// By measure, each node's best. A bad link shows on both its ends, a bad node on all its links.
    rates: BTreeMap<String, BTreeMap<NodeName, f64>>,
    /// By measure, each link's.
    links: BTreeMap<String, Vec<(String, f64)>>,
    failures: Vec<String>,
    unchecked: BTreeSet<String>,
}

/// The links of a ring of `count` nodes, in rounds in which no node has two.
fn rounds_of_pairs(count: usize) -> Vec<Vec<[usize; 2]>> {
    let mut rounds = vec![Vec::new(); 3];
    for node in 0..if count > 2 { count } else { count.saturating_sub(1) } {
        let round = if node + 1 == count && count % 2 == 1 { 2 } else { node % 2 };
        rounds[round].push([node, (node + 1) % count]);
    }
    rounds.retain(|pairs| !pairs.is_empty());
    rounds
}

/// The upper one of two, so that the slower of two nodes can stand out.
fn median(rates: impl Iterator<Item = f64>) -> f64 {
    let mut rates: Vec<_> = rates.collect();
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() / 2).copied().unwrap_or_default()
}

impl Results {
    fn add(&mut self, nodes: &[&NodeName], rates: Rates) {
        for (measure, rate) in rates {
            if let [one, other] = nodes {
                self.links
                    .entry(measure.clone())
                    .or_default()
                    .push((format!("{one}+{other}"), rate));
            }
            let bests = self.rates.entry(measure).or_default();
            for node in nodes {
                let best = bests.entry((*node).clone()).or_default();
                *best = best.max(rate);
            }
        }
    }

    /// The slow nodes of each measure, or if there are none, its slow links.
    fn outliers(&self) -> Vec<String> {
        let mut outliers = Vec::new();
        for (measure, bests) in &self.rates {
            let usual = median(bests.values().copied());
            let slow = |(name, rate): (String, f64)| {
                (rate < LEAST_SHARE * usual).then(|| {
                    format!("{name} has {rate:.0} {measure}, and the median is {usual:.0}")
                })
            };
            let nodes = bests.iter().map(|(node, rate)| (node.to_string(), *rate));
            let links = self.links.get(measure).into_iter().flatten().cloned();
            match nodes.filter_map(slow).collect::<Vec<_>>() {
                none if none.is_empty() => outliers.extend(links.filter_map(slow)),
                nodes => outliers.extend(nodes),
            }
        }
        outliers
    }
}

fn joined(nodes: &[&NodeName]) -> String {
    nodes.iter().map(|node| node.as_str()).collect::<Vec<_>>().join("+")
}

/// The runner, with what it has found and the bar that shows how far it is.
struct Bench<'a> {
    runner: &'a mut Runner,
    results: Results,
    bar: ProgressBar,
}

impl Bench<'_> {
    /// Runs a job on each group of nodes, all at once.
    async fn load(
        &mut self,
        name: &'static str,
        groups: &[Vec<&NodeName>],
        length: Duration,
        spec: impl Fn(&str) -> PbsJobSpec,
    ) -> Result<(), Trouble> {
        self.bar.set_message(name);
        let (since, before, bar) = (Instant::now(), self.bar.position(), &self.bar);
        let advance = async {
            loop {
                bar.set_position(before + since.elapsed().min(length).as_millis() as u64);
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let specs = groups.iter().map(|nodes| spec(&joined(nodes))).collect();
        let results = tokio::select! {
            results = self.runner.run(specs, length) => results?,
            never = advance => never,
        };
        bar.set_position(before + length.as_millis() as u64);
        let mut waiting = Vec::new();
        for (nodes, ran) in groups.iter().zip(results) {
            let account = format!("{} ({})", listed(nodes), ran.account());
            match ran.answer() {
                Some(rates) => self.results.add(nodes, rates),
                None if ran.was_kept_waiting() => waiting.push(account),
                None if ran.status.exit_status == Some(NO_MPI) => {
                    let why = "MPI, where mpicc or mpirun is not on PATH; see --mpi-setup";
                    self.results.unchecked.insert(why.to_owned());
                }
                None => self.results.failures.push(format!("the {name} load failed on {account}")),
            }
        }
        let missed = (!waiting.is_empty()).then(|| format!("{name} on {}", listed(waiting)));
        self.results.unchecked.extend(missed);
        Ok(())
    }

    /// Many jobs that do nothing, on whichever nodes take them.
    async fn burst(&mut self, count: usize) -> Result<Option<String>, Trouble> {
        self.bar.set_message("burst");
        let (command, array) = (vec!["true".to_owned()], format!("1-{count}").as_str().into());
        let options = JobOptions { command, array: Some(array), ..JobOptions::default() };
        let ran = self.runner.run_one(silenced(job("1", options), None)).await?;
        let seconds = ran.between.1.duration_since(ran.between.0).as_secs_f64();
        if ran.status.phase == Some(Phase::Succeeded) {
            return Ok(Some(format!("{count} short jobs in {seconds:.1} seconds")));
        }
        let account = format!("the burst ({})", ran.account());
        match ran.was_kept_waiting() {
            true => _ = self.results.unchecked.insert(account),
            false => self.results.failures.push(format!("{account} failed")),
        }
        Ok(None)
    }
}

impl Plan<'_> {
    /// The first node builds the program and hands it on, so no shared directory is needed.
    fn mpi_job(&self, nodes: &str, pattern: &str, length: Duration) -> PbsJobSpec {
        let (setup, source) = (self.mpi_setup.unwrap_or_default(), include_str!("mpi.c"));
        let script = format!(
            r#"{setup}
command -v mpicc > /dev/null && command -v mpirun > /dev/null || exit {NO_MPI}
set -e
cd "$TMPDIR"
cat > burn.c <<'END'
{source}END
mpicc -O2 -o built burn.c
for node in $(cat "$PBS_NODEFILE"); do
    pbs_tmrsh "$node" 'cat > "$TMPDIR/burn" && chmod +x "$TMPDIR/burn"' < built
done
mpirun "$TMPDIR/burn" {pattern} {seconds} "$PBS_NP"
"#,
            seconds = length.as_secs_f64()
        );
        job(nodes, JobOptions { script: Some(script), ..JobOptions::default() })
    }

    async fn apply(&self, bench: &mut Bench<'_>, length: Duration) -> Result<(), Trouble> {
        let names: Vec<_> = self.nodes.iter().map(|node| &node.name).collect();
        let singly: Vec<_> = names.iter().map(|node| vec![*node]).collect();
        let rounds = rounds_of_pairs(names.len());

        let free: BTreeMap<_, _> = (self.nodes.iter())
            .map(|node| {
                (node.name.as_str(), node.status.np.saturating_sub(node.status.used).max(1))
            })
            .collect();
        let part = length.mul_f64(if rounds.is_empty() { 0.75 } else { 0.4 });
        let on_all_cores = |node: &str| {
            probing(&format!("{node}:ppn={}", free.get(node).unwrap_or(&1)), &Probe::Cpu(part))
        };
        bench.load("CPU", &singly, part, on_all_cores).await?;

        for pairs in &rounds {
            let pairs: Vec<_> = pairs.iter().map(|pair| pair.map(|n| names[n]).into()).collect();
            let part = length.mul_f64(0.15 / rounds.len() as f64);
            bench.load("network", &pairs, part, |nodes| probing(nodes, &Probe::Link(part))).await?;
            bench.load("MPI", &pairs, part, |nodes| self.mpi_job(nodes, "pair", part)).await?;
        }
        if rounds.is_empty() {
            bench.results.unchecked.insert("the network, which takes two nodes".to_owned());
        } else {
            let part = length.mul_f64(0.05);
            bench.load("MPI", &[names], part, |nodes| self.mpi_job(nodes, "all", part)).await?;
        }

        let (part, paths) = (length.mul_f64(0.25), self.paths.iter().map(Into::into).collect());
        let probe = Probe::Storage(paths, part.div_f64(self.paths.len() as f64 + 1.0));
        bench.load("storage", &singly, part, |node| probing(node, &probe)).await?;
        let Results { rates, unchecked, .. } = &mut bench.results;
        let is_measured = |path: &&String| rates.contains_key(&format!("MiB/s read in {path}"));
        let barred = self.paths.iter().filter(|path| !is_measured(path));
        unchecked.extend(barred.map(|path| format!("storage in {path}; a guest must write there")));
        Ok(())
    }

    pub async fn carry_out(&self, runner: &mut Runner, length: Duration) -> Verdict {
        let style = ProgressStyle::with_template("burn-in {wide_bar} {percent:>3}% {msg:8}");
        let bar = ProgressBar::new(length.as_millis() as u64)
            .with_style(style.unwrap_or(ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear);
        let mut bench = Bench { runner, results: Results::default(), bar };
        self.apply(&mut bench, length).await?;
        let burst = bench.burst((BURST_PER_NODE * self.nodes.len()).min(LARGEST_BURST)).await?;
        let Bench { results, bar, .. } = bench;
        bar.finish_and_clear();

        for (measure, bests) in &results.rates {
            let rates = || bests.values().copied();
            let (least, most) = (rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max));
            let usual = median(rates());
            say("", "burn-in", &format!("{usual:.0} {measure} (from {least:.0} to {most:.0})"));
        }
        burst.iter().for_each(|burst| say("", "burn-in", burst));
        let unchecked = Vec::from_iter(results.unchecked.iter().cloned());
        let faults = [results.outliers(), results.failures].concat();
        if faults.is_empty() {
            let sound = (!results.rates.is_empty()).then(|| "no node stands out".to_owned());
            return Ok(Finding { sound, unchecked });
        }
        let _ = super::tell("burn-in", Ok(Finding { sound: None, unchecked }));
        faults.iter().for_each(|fault| say("FAIL", "burn-in", fault));
        trouble(
            "not every node has passed",
            "look at those nodes' cooling, cables, disks and other load; compare only like \
             machines, with --nodes",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_has_two_links_and_never_both_at_once() {
        assert_eq!((rounds_of_pairs(1), rounds_of_pairs(2)), (vec![], vec![vec![[0, 1]]]));
        for count in 3..12 {
            let rounds = rounds_of_pairs(count);
            for ends in rounds.iter().map(|pairs| pairs.concat()) {
                assert_eq!(BTreeSet::from_iter(&ends).len(), ends.len(), "{rounds:?}");
            }
            let ends = rounds.concat().concat();
            assert!((0..count).all(|node| ends.iter().filter(|end| **end == node).count() == 2));
        }
    }

    /// The outliers of a ring whose links, from n0+n1 on, have these rates.
    fn outliers_of(links: [f64; 5]) -> Vec<String> {
        let names = ["n0", "n1", "n2", "n3", "n4"].map(NodeName::from);
        let mut results = Results::default();
        for (first, rate) in links.into_iter().enumerate() {
            results.add(&[&names[first], &names[(first + 1) % 5]], [("MiB/s".into(), rate)].into());
        }
        results.outliers()
    }

    #[test]
    fn a_slow_node_is_named_and_its_neighbours_are_not() {
        assert!(outliers_of([100.0, 90.0, 95.0, 105.0, 85.0]).is_empty());
        let slow_node = outliers_of([100.0, 10.0, 11.0, 100.0, 100.0]);
        assert_eq!(slow_node, ["n2 has 11 MiB/s, and the median is 100"]);
        let slow_link = outliers_of([100.0, 10.0, 100.0, 100.0, 100.0]);
        assert_eq!(slow_link, ["n1+n2 has 10 MiB/s, and the median is 100"]);
    }
}
