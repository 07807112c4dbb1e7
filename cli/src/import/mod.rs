//! `kube-pbs import`: Torque's and Maui's files as manifests or chart values.

mod maui;
mod output;
mod site;
mod standing;
#[cfg(test)]
mod tests;
mod torque;

use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
};

use clap::ArgGroup;
use jiff::tz::TimeZone;
use pbs_syntax::{ErrorCode, Refusal};

use self::site::Site;
use crate::{Failure, finish, qmgr::read_text, server::Route};

/// Turn Torque's and Maui's settings into manifests or chart values
///
/// Each setting that has no equivalent is listed on standard error. A queue whose access rules
/// cannot be kept is left disabled.
#[derive(clap::Parser)]
#[command(group(ArgGroup::new("input").multiple(true).required(true)))]
pub struct Args {
    /// What `qmgr -c 'print server'` prints; - for standard input
    #[arg(long, value_name = "FILE", group = "input")]
    server: Option<PathBuf>,
    /// server_priv/nodes
    #[arg(long, value_name = "FILE", group = "input")]
    nodes: Option<PathBuf>,
    /// mom_priv/config, which is applied to all the nodes
    #[arg(long, value_name = "FILE", group = "input")]
    mom_config: Option<PathBuf>,
    /// maui.cfg
    #[arg(long, value_name = "FILE", group = "input")]
    maui: Option<PathBuf>,
    /// The zone of Maui's standing reservations, such as Europe/Berlin; defaults to this host's
    #[arg(long, value_name = "ZONE", requires = "maui", value_parser = TimeZone::get)]
    time_zone: Option<TimeZone>,
    /// Print values for the Helm chart instead of manifests
    #[arg(long)]
    values: bool,
}

/// A file's name and text.
pub type Input = Option<(String, String)>;

pub async fn run(_: &str, args: Args, _: Route) -> Result<u8, Failure> {
    let files = [read(args.server)?, read(args.nodes)?, read(args.mom_config)?, read(args.maui)?];
    let zone = args.time_zone.unwrap_or_else(TimeZone::system);
    let (yaml, notes) = convert(&files, &zone, args.values)?;
    for note in notes {
        writeln!(io::stderr(), "{note}")?;
    }
    finish(&yaml, Vec::new()).map(|()| 0)
}

fn read(path: Option<PathBuf>) -> Result<Input, Refusal> {
    let Some(path) = path else { return Ok(None) };
    let name = path.display().to_string();
    let text =
        if name == "-" { read_text(io::stdin()) } else { File::open(&path).and_then(read_text) };
    let text =
        text.map_err(|error| ErrorCode::BadInput.because(format!("cannot read {name}: {error}")))?;
    Ok(Some((name, text)))
}

/// Takes a dump, a nodes file, a MOM's configuration and Maui's. Returns the YAML, and the notes on what it leaves out.
pub fn convert(
    files: &[Input; 4],
    zone: &TimeZone,
    as_values: bool,
) -> Result<(String, Vec<String>), Refusal> {
    let mut site = Site::default();
    let [dump, nodes, mom_config, maui] = files;
    site.read(dump, torque::read_dump)?;
    site.read(nodes, torque::read_nodes)?;
    site.read(mom_config, torque::read_mom_config)?;
    site.read(maui, |site, text| maui::read(site, text, zone))?;
    let documents =
        if as_values { vec![output::values(&mut site)] } else { output::manifests(&site) };
    let yaml = documents.iter().map(pbs_crds::to_yaml).collect::<Result<Vec<_>, _>>();
    let yaml = yaml.map_err(|error| ErrorCode::BadInput.because(error.to_string()))?;
    Ok((yaml.join("---\n"), site.notes))
}
