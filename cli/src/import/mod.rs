//! `import`.

use crate::{Failure, server::Route};

/// Turn a Torque server's settings into manifests
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {}

/// `name` is what the command was called as. Returns its exit code.
pub async fn run(name: &str, _args: Args, _route: Route) -> Result<u8, Failure> {
    Err(pbs_syntax::ErrorCode::InvalidRequest.because(format!("{name} is not built")).into())
}
