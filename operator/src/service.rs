//! The gRPC services. They find out who calls, and leave every decision to the state.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use pbs_crds::PbsJob;
use pbs_protocol::{
    Answer, Cancel, Configure, Configured, Control, Everything, FileOperation, JobQuery, JobView,
    NodeView, Order, OutputChunk, OutputQuery, Page, PageRequest, Question, QueueView, Record,
    RecordBatch, RecordQuery, Refusals, Report, ReservationView, ServerView, Submit, TerminalCall,
    Transfer,
    agents_server::{Agents, AgentsServer},
    commands_server::{Commands, CommandsServer},
};
use pbs_syntax::{ErrorCode, JobId, NodeName};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Server, ServerTlsConfig},
};
use uuid::Uuid;

use crate::{
    Settings,
    accounting::Accounting,
    auth::Authenticator,
    configure::Configurer,
    dashboard::Dashboard,
    effects::{call, has_code, is_final_word},
    overload::Turnstile,
    owner::Handle,
    questions::Questions,
    standby::Doors,
    state::{Caller, Connection, Place, State},
    tls::{Authority, BoxError, RENEW_AFTER},
    tunnel,
};

const PING_INTERVAL: Duration = Duration::from_secs(10);
const AGENT_PATIENCE: Duration = Duration::from_secs(60);
const CREATES_AT_ONCE: usize = 16;
/// A long list is made as it is read, so that it neither holds up scheduling nor doubles the memory.
const DESCRIBED_AT_ONCE: usize = 1024;
/// On one connection: a copy of files for each of a node's jobs, and its users' commands.
const MOST_CALLS: u32 = 4096;

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Service(Arc<Shared>);

struct Shared {
    state: Handle,
    term: u64,
    opening_mark: u64,
    leader: Uuid,
    authenticator: Arc<Authenticator>,
    jobs: Api<PbsJob>,
    creates: Arc<Semaphore>,
    questions: Questions,
    configurer: Configurer,
    dashboard: Dashboard,
    accounting: Accounting,
}

impl Service {
    pub fn new(
        client: Client,
        settings: &Settings,
        (term, opening_mark): (u64, u64),
        state: Handle,
    ) -> Self {
        let namespace = &settings.namespace;
        Self(Arc::new(Shared {
            configurer: Configurer::new(client.clone(), state.clone()),
            dashboard: Dashboard::new(state.clone()),
            accounting: Accounting::new(state.clone()),
            state,
            term,
            opening_mark,
            leader: Uuid::new_v4(),
            authenticator: Arc::new(Authenticator::new(client.clone(), namespace)),
            jobs: Api::namespaced(client, namespace),
            creates: Arc::new(Semaphore::new(CREATES_AT_ONCE)),
            questions: Questions::default(),
        }))
    }

    pub async fn serve(self, doors: Doors, authority: &Authority) -> Result<Infallible, BoxError> {
        let (tunnels, tunnelled) = mpsc::channel(16);
        tokio::spawn(tunnel::serve(doors.http, self.0.state.clone(), tunnels));
        let shared = self.0.clone();
        tokio::spawn(async move { shared.authenticator.sweep().await });
        let mut connections =
            stream::select(ReceiverStream::new(doors.grpc), ReceiverStream::new(tunnelled))
                .map(Ok::<_, Infallible>);
        let commands =
            Turnstile::new(CommandsServer::new(self.clone()), self.0.authenticator.clone());
        loop {
            let server = Server::builder()
                .tls_config(
                    ServerTlsConfig::new().identity(authority.issue()?).timeout(PING_INTERVAL),
                )?
                .http2_keepalive_interval(Some(PING_INTERVAL))
                .http2_keepalive_timeout(Some(PING_INTERVAL))
                .max_concurrent_streams(MOST_CALLS)
                .initial_stream_window_size(pbs_protocol::CALL_WINDOW)
                .initial_connection_window_size(pbs_protocol::CONNECTION_WINDOW)
                .add_service(AgentsServer::new(self.clone()))
                .add_service(commands.clone())
                .serve_with_incoming(&mut connections);
            // Only the certificate is replaced; open connections have tasks of their own.
            if let Ok(ended) = tokio::time::timeout(RENEW_AFTER, server).await {
                ended?;
            }
        }
    }

    async fn caller(&self, metadata: &tonic::metadata::MetadataMap) -> Result<Caller, Status> {
        let caller = self.0.authenticator.caller(metadata).await?;
        if let Caller::Remote { since, .. } = caller
            && self.0.state.ask(move |state| state.wants_session_after(since)).await?
        {
            return Err(Status::unauthenticated("the admission policy has just changed"));
        }
        Ok(caller)
    }

    /// Authenticates the caller, and puts a question to the state in their name.
    async fn ask<M: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<M>,
        question: impl FnOnce(&mut State, &Caller, M) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (metadata, _, message) = request.into_parts();
        let caller = self.caller(&metadata).await?;
        self.0.state.ask(move |state| question(state, &caller, message)).await
    }

    async fn create(
        self,
        caller: Caller,
        submit: Submit,
        _turn: OwnedSemaphorePermit,
    ) -> Result<Answer<JobId>, Status> {
        let Shared { state, jobs, .. } = &*self.0;
        let asker = caller.clone();
        let object = match state.ask(move |state| state.prepare_submission(&asker, submit)).await? {
            Ok(object) => object
                .ok_or_else(|| Status::unavailable("the operator is not ready for the job"))?,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let name = object.name_any();
        let created = match call(jobs.create(&PostParams::default(), &object)).await {
            Err(error) if has_code(&error, 409) => call(jobs.get(&name)).await,
            created => created,
        };
        let error = match created {
            Ok(object) => {
                return state.ask(move |state| state.complete_submission(&caller, object)).await;
            }
            Err(error) => error,
        };
        state.tell(move |state| _ = state.abandon_submission(&name)).await;
        match error {
            kube::Error::Api(status) if is_final_word(&status) => {
                Ok(Err(ErrorCode::InvalidRequest
                    .because(format!("Kubernetes refused the job: {}", status.message))))
            }
            error => Err(Status::unavailable(format!(
                "the Kubernetes API server did not answer: {error}"
            ))),
        }
    }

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

/// Answers with the refusals once the other changes are stored.
async fn durable((refusals, commits): crate::state::Changes) -> Reply<Refusals> {
    futures::future::try_join_all(commits)
        .await
        .map_err(|_| Status::unavailable("a job changed meanwhile"))?;
    Ok(Response::new(refusals))
}

fn listed<T: Send + 'static>(answer: Answer<Vec<T>>) -> Reply<Items<Answer<T>>> {
    let items: Vec<_> = answer
        .map_or_else(|refusal| vec![Err(refusal)], |items| items.into_iter().map(Ok).collect());
    Ok(Response::new(stream::iter(items).map(Ok).boxed()))
}

#[tonic::async_trait]
impl Commands for Service {
    type JobsStream = Items<Answer<JobView>>;
    type RecordsStream = Items<Answer<Record>>;
    type QueuesStream = Items<Answer<QueueView>>;
    type NodesStream = Items<Answer<NodeView>>;
    type ReservationsStream = Items<Answer<ReservationView>>;

    async fn submit(&self, request: Request<Submit>) -> Reply<Answer<JobId>> {
        let caller = self.caller(request.metadata()).await?;
        let turn = self.0.creates.clone().acquire_owned().await;
        let turn = turn.map_err(|error| Status::internal(error.to_string()))?;
        // In a task of its own, so that a caller who hangs up leaves nothing half done.
        let creation = tokio::spawn(self.clone().create(caller, request.into_inner(), turn));
        creation.await.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
    }

    async fn cancel(&self, request: Request<Cancel>) -> Reply<Refusals> {
        durable(
            self.ask(request, |state, caller, cancel| state.cancel_jobs(caller, &cancel)).await?,
        )
        .await
    }

    async fn control(&self, request: Request<Control>) -> Reply<Refusals> {
        durable(
            self.ask(request, |state, caller, control| state.control_jobs(caller, &control))
                .await?,
        )
        .await
    }

    async fn configure(&self, request: Request<Configure>) -> Reply<Answer<Configured>> {
        let caller = self.caller(request.metadata()).await?;
        self.0.configurer.apply(caller, request.into_inner()).await.map(Response::new)
    }

    async fn page(&self, request: Request<PageRequest>) -> Reply<Answer<Page>> {
        let caller = self.caller(request.metadata()).await?;
        self.0.dashboard.page(caller, request.into_inner()).await.map(Response::new)
    }

    async fn records(&self, request: Request<RecordQuery>) -> Reply<Self::RecordsStream> {
        let caller = self.caller(request.metadata()).await?;
        self.0.accounting.records(caller, request.into_inner()).await.map(Response::new)
    }

    async fn server(&self, request: Request<Everything>) -> Reply<Answer<ServerView>> {
        self.ask(request, |state, caller, _| state.query_server(caller)).await.map(Response::new)
    }

    async fn jobs(&self, request: Request<JobQuery>) -> Reply<Self::JobsStream> {
        let (picked, caller, query) = self
            .ask(request, |state, caller, query| {
                (state.pick_jobs(caller, &query), caller.clone(), query)
            })
            .await?;
        let recall = self.0.accounting.recall(caller.clone(), query.clone());
        // With its variables, one job can take a quarter of a megabyte.
        let at_once = if query.full { DESCRIBED_AT_ONCE / 8 } else { DESCRIBED_AT_ONCE };
        let (state, asked) = (self.0.state.clone(), Arc::new((caller, query)));
        let batches =
            stream::iter(picked).chunks(at_once).then(move |batch| {
                let (state, asked) = (state.clone(), asked.clone());
                async move {
                    state.ask(move |state| state.describe_jobs(&asked.0, &asked.1, batch)).await
                }
            });
        let matches =
            batches.map_ok(|batch| stream::iter(batch).map(Ok::<_, Status>)).try_flatten();
        let views = matches.map_ok(move |found| match found {
            Ok(found) => stream::iter(found.into_views().map(Ok).map(Ok::<_, Status>)).boxed(),
            Err(refusal) => recall(refusal).map(Ok).boxed(),
        });
        Ok(Response::new(views.try_flatten().boxed()))
    }

    async fn queues(&self, request: Request<Everything>) -> Reply<Self::QueuesStream> {
        listed(self.ask(request, |state, caller, _| state.query_queues(caller)).await?)
    }

    async fn nodes(&self, request: Request<Everything>) -> Reply<Self::NodesStream> {
        listed(self.ask(request, |state, caller, _| state.query_nodes(caller)).await?)
    }

    async fn reservations(&self, request: Request<Everything>) -> Reply<Self::ReservationsStream> {
        listed(self.ask(request, |state, caller, _| state.query_reservations(caller)).await?)
    }

    async fn output(&self, request: Request<OutputQuery>) -> Reply<Answer<OutputChunk>> {
        let offset = request.get_ref().offset;
        let (job, places) = match self
            .ask(request, |state, caller, query| {
                state.locate_output(caller, query.job, query.stream)
            })
            .await?
        {
            Ok(found) => found,
            Err(refusal) => return Ok(Response::new(Err(refusal))),
        };
        let mut answer = Ok(OutputChunk::default());
        for place in places {
            match self.0.questions.about_file(&job, &place, FileOperation::Read { offset }).await {
                Ok(Some(chunk)) => return Ok(Response::new(Ok(chunk))),
                Ok(None) => {}
                Err(cause) => {
                    answer =
                        Err(ErrorCode::Unavailable
                            .because(format!("cannot read the output: {cause}")))
                }
            }
        }
        Ok(Response::new(answer))
    }

    async fn terminal(&self, request: Request<TerminalCall>) -> Reply<Answer<OutputChunk>> {
        let (found, request) = self
            .ask(request, |state, caller, call| {
                (state.locate_terminal(caller, call.job), call.request)
            })
            .await?;
        let exchange = async {
            let (run, reach) = found?;
            let reply = self.0.questions.ask(&reach, Question::Terminal { run, request }).await;
            reply
                .map(Option::unwrap_or_default)
                .map_err(|cause| ErrorCode::Unavailable.because(cause))
        };
        Ok(Response::new(exchange.await))
    }
}

#[tonic::async_trait]
impl Agents for Service {
    type AttachStream = Items<Order>;

    async fn transfer(&self, request: Request<Transfer>) -> Reply<Refusals> {
        let (node, Transfer { run, stage }) =
            (self.0.authenticator.node(request.metadata()).await?, *request.get_ref());
        let since = Instant::now();
        let (job, copies) = loop {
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
                    .copy(&job, from, to)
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
                if let Some(note) =
                    failures.first().map(|failure| format!("{} on {node}: {failure}", job.id))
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
        Ok(Response::new(ReceiverStream::new(orders).map(Ok).boxed()))
    }
}
