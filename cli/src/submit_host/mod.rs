//! `submit-host`: making a host outside Kubernetes a submit host, and undoing that.

mod account;
mod install;

use std::{fs, io, path::PathBuf};

use pbs_syntax::{ErrorCode, Refusal};

use crate::{Failure, finish, server::Route};
use account::Accounts;
use install::Places;

/// Add and remove submit hosts outside Kubernetes
#[derive(clap::Parser)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make this host a submit host. Needs root, and an administrator's kubeconfig this once
    Add {
        /// What to call the host [default: this host's name]
        name: Option<String>,
        /// Change nothing on this host, and print a credential for `join` on another
        #[arg(long, requires = "name", conflicts_with = "Places")]
        print: bool,
        /// Where the host reaches the API server, if not as the kubeconfig says
        #[arg(long, value_name = "URL")]
        server: Option<http::Uri>,
        #[command(flatten)]
        places: Places,
    },
    /// Make this host a submit host, with a credential that `add --print` made within the hour
    Join {
        /// The credential [default: standard input]
        file: Option<PathBuf>,
        #[command(flatten)]
        places: Places,
    },
    /// List the hosts that have a credential
    List,
    /// Revoke a host's credential
    Revoke { name: String },
    /// Remove the agent, the commands and the credential from this host
    Leave {
        #[command(flatten)]
        places: Places,
    },
}

pub async fn run(_name: &str, args: Args, _route: Route) -> Result<u8, Failure> {
    let text = match args.action {
        Action::Add { name, print, server, places } => {
            let own_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
            let name = host_name(&name.unwrap_or_else(own_name))?;
            if print {
                let credential = Accounts::find().await?.add(&name, server).await?;
                String::from_utf8_lossy(&pbs_supervisor::line(&credential)).into_owned()
            } else {
                places.prepare()?;
                places.install(&Accounts::find().await?.add(&name, server).await?).await?
            }
        }
        Action::Join { file, places } => {
            let text = match file {
                Some(file) => pbs_supervisor::at(&file, fs::read_to_string(&file))?,
                None => io::read_to_string(io::stdin())?,
            };
            let credential =
                serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                    ErrorCode::BadInput.because(format!(
                        "that is not what `submit-host add --print` prints: {error}"
                    ))
                })?;
            places.prepare()?;
            places.install(&credential).await?
        }
        Action::List => Accounts::find().await?.list().await?,
        Action::Revoke { name } => {
            let name = host_name(&name)?;
            Accounts::find().await?.revoke(&name).await?;
            format!("{name} is shut out within 30 seconds. Its users' jobs run on.\n")
        }
        Action::Leave { places } => places.uninstall()?,
    };
    finish(&text, Vec::new()).map(|()| 0)
}

/// A host's name as Kubernetes would take it.
fn host_name(text: &str) -> Result<String, Refusal> {
    let is_label = |label: &str| {
        label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && !(label.is_empty() || label.starts_with('-') || label.ends_with('-'))
    };
    if text.len() <= 200 && text.split('.').all(is_label) {
        return Ok(text.to_ascii_lowercase());
    }
    Err(ErrorCode::BadInput.because(format!(
        "{text:?} is not a host name; use up to 200 letters, digits, dots and hyphens"
    )))
}
