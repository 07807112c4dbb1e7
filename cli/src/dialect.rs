//! Whether to speak as Torque or as OpenPBS does, and how the latter words refusals.

use std::{
    env,
    io::{self, Write},
};

use pbs_crds::Dialect;
use pbs_protocol::ServerView;
use pbs_syntax::{ErrorCode, Refusal, ServerName};

use crate::{Failure, deciding, server::Server};

/// OpenPBS's error 15139, which Torque does not have.
const JOB_HAS_FINISHED: u8 = 35;

/// The server's settings, and how this caller is to be answered.
pub struct Site {
    pub dialect: Dialect,
    pub name: ServerName,
    pub view: ServerView,
}

impl Site {
    pub fn new(view: ServerView, chosen: Option<Dialect>) -> Self {
        Self {
            dialect: chosen.or(view.spec.dialect).unwrap_or_default(),
            name: ServerName::or_default(view.spec.server_name.as_deref().unwrap_or_default()),
            view,
        }
    }

    pub async fn ask(server: &Server, chosen: Option<Dialect>) -> Result<Self, Refusal> {
        Ok(Self::new(crate::cluster::server(server).await?, chosen))
    }
}

/// What the caller has chosen in place of the server's dialect.
pub fn chosen() -> Result<Option<Dialect>, Refusal> {
    let name = env::var_os("PBS_DIALECT").unwrap_or_default();
    match name.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" => Ok(None),
        "torque" => Ok(Some(Dialect::Torque)),
        "openpbs" => Ok(Some(Dialect::OpenPbs)),
        _ => {
            Err(ErrorCode::Usage.because(format!("PBS_DIALECT is {name:?}; use torque or openpbs")))
        }
    }
}

/// Ends a command that has had no need of the dialect so far. Success does not ask for it.
pub async fn conclude(name: &str, server: &Server, refusals: Vec<Refusal>) -> Result<u8, Failure> {
    let dialect = match chosen()? {
        _ if refusals.is_empty() => return Ok(0),
        Some(dialect) => dialect,
        None => Site::ask(server, None).await.map(|site| site.dialect).unwrap_or_default(),
    };
    conclude_in(dialect, name, refusals)
}

/// Reports the refusals, if there are any.
pub fn conclude_in(dialect: Dialect, name: &str, refusals: Vec<Refusal>) -> Result<u8, Failure> {
    if dialect == Dialect::Torque && !refusals.is_empty() {
        return Err(Failure(refusals));
    }
    for refusal in &refusals {
        let _ = writeln!(io::stderr(), "{name}: {}", in_openpbs(name, refusal).1);
    }
    Ok(deciding(&refusals).map_or(0, |refusal| in_openpbs(name, refusal).0))
}

const FINISHED: &str = "invalid state for job - COMPLETE ";

/// The server's refusal of a job that is over.
pub fn has_finished(id: pbs_syntax::JobId) -> Refusal {
    ErrorCode::BadState.because(format!("{FINISHED}{id}"))
}

/// The exit code and the wording.
fn in_openpbs(name: &str, refusal: &Refusal) -> (u8, String) {
    let Refusal { code, detail } = refusal;
    match (code, detail.strip_prefix(FINISHED)) {
        (ErrorCode::BadState, Some(id)) if name == "qstat" => (
            JOB_HAS_FINISHED,
            format!("{id} Job has finished, use -x or -H to obtain historical job information"),
        ),
        (ErrorCode::BadState, Some(id)) => (JOB_HAS_FINISHED, format!("Job has finished {id}")),
        (ErrorCode::BadState, None) => (168, refusal.torque_text()),
        (ErrorCode::UnknownJob, _) => (code.exit_code(), format!("Unknown Job Id {detail}")),
        (ErrorCode::UnknownQueue, _) => (170, refusal.torque_text()),
        (ErrorCode::UnknownResource, _) => (187, refusal.torque_text()),
        (ErrorCode::OverLimit, _) => {
            (188, format!("Job violates queue and/or server resource limits MSG={detail}"))
        }
        _ => (code.exit_code(), refusal.torque_text()),
    }
}
