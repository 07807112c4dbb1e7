//! What the node agents call: their one stream, copies of files, and accounting.

use std::time::{Duration, Instant};

use futures::StreamExt;
use pbs_protocol::{Order, RecordBatch, Refusals, Report, Transfer, agents_server::Agents};
use pbs_syntax::{ErrorCode, NodeName};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Items, Reply, Service, Shared};
use crate::state::{Connection, Place};

const AGENT_PATIENCE: Duration = Duration::from_secs(60);

impl Service {
    async fn listen_to(
        self,
        node: NodeName,
        connection: Connection,
        mut reports: Streaming<Report>,
    ) {
        let state = &self.0.state;
        while let Ok(Some(report)) = reports.message().await {
            let (node, connection) = (node.clone(), connection.clone());
            match report {
                Report::Hello(hello) => {
                    state.tell(move |state| state.node_connected(&node, connection, hello)).await
                }
                Report::Run(id, run) => {
                    state.tell(move |state| state.node_reported(&node, &connection, id, run)).await
                }
                Report::Host(report) => {
                    state.tell(move |state| state.host_reported(&node, &connection, report)).await
                }
                Report::Readings(readings) => {
                    state.tell(move |state| state.readings_reported(&node, readings)).await
                }
                Report::Ahead(memory) => {
                    state.tell(move |state| state.node_is_ahead(node, memory)).await
                }
                Report::Answer { ticket, reply } => {
                    self.0.questions.answered(node, ticket, reply).await
                }
            }
        }
        state.tell(move |state| state.node_disconnected(&node, &connection)).await;
    }
}

#[tonic::async_trait]
impl Agents for Service {
    type AttachStream = Items<Order>;

    async fn transfer(&self, request: Request<Transfer>) -> Reply<Refusals> {
        let (node, Transfer { run, stage }) =
            (self.0.authenticator.node(request.metadata()).await?, *request.get_ref());
        let since = Instant::now();
        let (errand, copies) = loop {
            let node = node.clone();
            let plan = self.0.state.ask(move |state| state.copies_for(&node, run, stage)).await?;
            let is_up = |((_, connection), _): &Place| connection.is_some();
            match plan {
                // An agent that is being replaced is back soon.
                Ok((_, copies))
                    if since.elapsed() < AGENT_PATIENCE
                        && !copies.iter().all(|(from, to)| is_up(from) && is_up(to)) => {}
                Ok(plan) => break plan,
                Err(refusal) => return Ok(Response::new(vec![refusal])),
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        };
        let mut failures = Vec::new();
        for (from, to) in &copies {
            failures.extend(
                self.0
                    .questions
                    .copy(&errand, from, to)
                    .await
                    .err()
                    .map(|cause| ErrorCode::Unavailable.because(cause)),
            );
        }
        // A node that went away halfway deserves another try, which the caller makes.
        match copies
            .iter()
            .any(|(_, ((_, connection), _))| connection.as_ref().is_some_and(Connection::is_closed))
        {
            true if !failures.is_empty() => Err(Status::unavailable("a node went away")),
            _ => {
                if let Some(note) = failures
                    .first()
                    .map(|failure| format!("{} on {node}: {failure}", errand.job.id))
                {
                    self.0.state.tell(move |state| state.warn_about_files(run, &note)).await;
                }
                Ok(Response::new(failures))
            }
        }
    }

    async fn account(&self, request: Request<RecordBatch>) -> Reply<Refusals> {
        let node = self.0.authenticator.node(request.metadata()).await?;
        self.0.accounting.store(node, request.into_inner()).await.map(Response::new)
    }

    async fn attach(&self, request: Request<Streaming<Report>>) -> Reply<Self::AttachStream> {
        let (metadata, _, reports) = request.into_parts();
        let node = self.0.authenticator.host(&metadata).await?;
        let (connection, orders) = Connection::open();
        let _ = connection.send(Order::Welcome {
            term: self.0.term,
            opening_mark: self.0.opening_mark,
            leader: self.0.leader,
            node: node.clone(),
        });
        if node.is_outside() {
            let shared = self.0.clone();
            tokio::spawn(async move {
                let Shared { state, authenticator, questions, .. } = &*shared;
                let (host, stream) = ((node, metadata), (connection, reports));
                crate::submit_hosts::listen_to(host, stream, state, authenticator, questions).await
            });
        } else {
            tokio::spawn(self.clone().listen_to(node, connection, reports));
        }
        Ok(Response::new(ReceiverStream::new(orders).map(|order| Ok(*order)).boxed()))
    }
}
