//! What `qsub` and the other commands call.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use kube::{ResourceExt, api::PostParams};
use pbs_protocol::{
    Answer, Cancel, Configure, Configured, Control, Everything, FileOperation, JobQuery, JobView,
    NodeView, OutputChunk, OutputQuery, Page, PageRequest, Question, QueueView, Record,
    RecordQuery, Refusals, ReservationView, ServerView, Submit, TerminalCall,
    commands_server::Commands,
};
use pbs_syntax::{ErrorCode, JobId};
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Request, Response, Status};

use super::{Items, Reply, Service, Shared};
use crate::{
    api::{call, has_code, is_final_word},
    state::{Caller, State},
};

/// A long list is made as it is read, so that it neither holds up scheduling nor doubles the memory.
const DESCRIBED_AT_ONCE: usize = 1024;

impl Service {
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
    type JobsStream = Items<Answer<Box<JobView>>>;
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
            Err(refusal) => recall(refusal).map_ok(Box::new).map(Ok).boxed(),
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
