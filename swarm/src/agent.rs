//! One simulated agent: a real connection and real messages, for a machine and jobs that are made up.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use pbs_crds::{IsolationKind, NodeFacts};
use pbs_protocol::{
    Hello, HostReport, KnownRun, Order, Readings, Report, agents_client::AgentsClient,
};
use pbs_syntax::{Cause, Domain, IndexSet, Outcome, RunId, RunState, Size, Usage};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, interval_at, sleep},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, transport::Endpoint};
use uuid::Uuid;

const CORES: u32 = 32;
/// As a real agent has them.
const READINGS_INTERVAL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub static A_JOB_STARTED: Notify = Notify::const_new();

/// A job that runs until it is told to end.
pub struct Started(RunId, mpsc::UnboundedSender<RunId>);

impl Started {
    pub fn end(self) {
        let _ = self.1.send(self.0);
    }
}

struct Agent {
    incarnation: String,
    runs: BTreeMap<RunId, KnownRun>,
    starts: mpsc::UnboundedSender<Started>,
    ends: (mpsc::UnboundedSender<RunId>, mpsc::UnboundedReceiver<RunId>),
}

pub async fn run(operator: Endpoint, token: String, starts: mpsc::UnboundedSender<Started>) {
    let (incarnation, ends) = (Uuid::new_v4().to_string(), mpsc::unbounded_channel());
    let mut agent = Agent { incarnation, runs: BTreeMap::new(), starts, ends };
    loop {
        let _ = agent.session(&operator, &token).await;
        sleep(RETRY).await;
    }
}

/// Two sockets, with two threads to a core.
fn facts() -> NodeFacts {
    let domain = |socket| Domain {
        cores: (socket * CORES / 2..(socket + 1) * CORES / 2).collect(),
        memory: Size(128 << 30),
        gpus: IndexSet::default(),
    };
    NodeFacts {
        domains: vec![domain(0), domain(1)],
        cores: (0..CORES).map(|core| IndexSet::from_iter([core, core + CORES])).collect(),
        gpus: Vec::new(),
        isolation: IsolationKind::CgroupV2,
        uname: "Linux simulated".to_owned(),
        message: None,
    }
}

impl Agent {
    async fn session(&mut self, operator: &Endpoint, token: &str) -> Result<Infallible> {
        let (reports, outbox) = mpsc::unbounded_channel();
        let mut request = Request::new(UnboundedReceiverStream::new(outbox));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
        let mut client = AgentsClient::new(operator.connect().await?);
        let mut orders = client.attach(request).await?.into_inner();
        let mut readings = interval_at(Instant::now() + READINGS_INTERVAL, READINGS_INTERVAL);
        loop {
            let report = tokio::select! {
                order = orders.message() => self.carry_out(order?.context("the operator hung up")?),
                Some(id) = self.ends.1.recv() => {
                    let outcome = Outcome { exit_status: Some(0), ..Outcome::new(Cause::Exited, "") };
                    self.note(id, RunState::Ended(outcome))
                }
                _ = readings.tick() => {
                    // Supervisors report their usage less often than this.
                    for run in self.runs.values() {
                        reports.send(Report::Run(run.id, run.state.clone()))?;
                    }
                    Some(Report::Readings(Readings::default()))
                }
            };
            if let Some(report) = report {
                reports.send(report)?;
            }
        }
    }

    /// Every job is on one node, and so starts without a second order.
    fn carry_out(&mut self, order: Order) -> Option<Report> {
        match order {
            Order::Welcome { .. } => Some(Report::Hello(Hello {
                incarnation: self.incarnation.clone(),
                facts: facts(),
                runs: self.runs.values().cloned().collect(),
                outputs: Vec::new(),
                host: HostReport::default(),
            })),
            Order::Prepare(launch) => {
                let (id, slice) = (launch.run, Some(launch.slice));
                self.runs.insert(id, KnownRun { id, slice, state: RunState::Preparing });
                let _ = self.starts.send(Started(id, self.ends.0.clone()));
                A_JOB_STARTED.notify_one();
                let running = RunState::Running {
                    address: SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 0),
                    session: 1,
                    usage: Usage::default(),
                    course: 0,
                    is_suspended: false,
                };
                self.note(id, running)
            }
            Order::Stop(id, stop) => {
                self.note(id, RunState::Ended(Outcome::new(stop.cause, stop.message)))
            }
            Order::Forget(id) => self.runs.remove(&id).and(None),
            _ => None,
        }
    }

    fn note(&mut self, id: RunId, state: RunState) -> Option<Report> {
        self.runs.get_mut(&id)?.state = state.clone();
        Some(Report::Run(id, state))
    }
}
