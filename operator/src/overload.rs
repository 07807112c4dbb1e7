//! What keeps one user's commands from filling the operator's memory or holding everyone else up.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use hyper::body::{Bytes, Frame};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};
use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, Service},
    metadata::MetadataMap,
    server::NamedService,
};

use crate::{auth::Authenticator, state::Caller};

/// Of one user's calls in one lane. More are turned away, and their commands try again.
const CALLS_WAITING: usize = 256;
/// From a call's arrival to the last byte of its answer. Commands wait no longer.
const CALL_DEADLINE: Duration = Duration::from_secs(60);

/// A user's calls wait only for their own of the same lane, so their `qdel` gets past their `qstat`s.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    /// Each may hold a copy of every job.
    Lists,
    /// Half of the creations that the API server is given at once.
    Submissions,
    /// These mostly wait for a node.
    Relays,
    Others,
}

impl Lane {
    fn of(path: &str) -> Self {
        match path.rsplit('/').next().unwrap_or_default() {
            "Jobs" | "Nodes" | "Records" | "Page" => Self::Lists,
            "Submit" => Self::Submissions,
            "Terminal" | "Output" => Self::Relays,
            _ => Self::Others,
        }
    }

    fn width(self) -> usize {
        match self {
            Self::Lists => 3,
            Self::Submissions | Self::Others => 8,
            Self::Relays => 64,
        }
    }
}

/// Each call that waits or runs holds its lane's semaphore, so the count of references counts them.
#[derive(Default)]
struct Lanes(Mutex<HashMap<(String, Lane), Arc<Semaphore>>>);

impl Lanes {
    async fn turn(&self, user: &str, lane: Lane) -> Result<OwnedSemaphorePermit, Status> {
        let turns = {
            let mut lanes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            lanes.retain(|_, turns| Arc::strong_count(turns) > 1);
            let fresh = || Arc::new(Semaphore::new(lane.width()));
            lanes.entry((user.to_owned(), lane)).or_insert_with(fresh).clone()
        };
        if Arc::strong_count(&turns) - 1 > lane.width() + CALLS_WAITING {
            return Err(Status::resource_exhausted(format!(
                "{CALLS_WAITING} commands of {user} are waiting already; run fewer at once"
            )));
        }
        turns.acquire_owned().await.map_err(|error| Status::internal(error.to_string()))
    }
}

/// Has each command wait for its user's turn. Nothing of a call is read before that.
#[derive(Clone)]
pub struct Turnstile<S> {
    service: S,
    authenticator: Arc<Authenticator>,
    lanes: Arc<Lanes>,
}

impl<S> Turnstile<S> {
    pub fn new(service: S, authenticator: Arc<Authenticator>) -> Self {
        Self { service, authenticator, lanes: Arc::default() }
    }
}

fn user_of(caller: Caller) -> String {
    match caller {
        Caller::Local { user, .. } => user,
        Caller::Remote { claims, .. } => claims
            .user
            .or(claims.guest_of.map(|namespace| format!("the guest of {namespace}")))
            .unwrap_or_else(|| "callers with no account".to_owned()),
    }
}

fn too_late() -> Status {
    Status::unavailable(format!("the call took over {} seconds", CALL_DEADLINE.as_secs()))
}

impl<S: NamedService> NamedService for Turnstile<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for Turnstile<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { mut service, authenticator, lanes } = self.clone();
        let deadline = Instant::now() + CALL_DEADLINE;
        let (metadata, lane) =
            (MetadataMap::from_headers(request.headers().clone()), Lane::of(request.uri().path()));
        let answer = async move {
            let turn = lanes.turn(&user_of(authenticator.caller(&metadata).await?), lane).await?;
            let Ok(response) = service.call(request).await;
            Ok(response.map(|body| Body::new(Answering::new(body, turn, deadline))))
        };
        Box::pin(async move {
            let answer = timeout_at(deadline, answer).await.unwrap_or_else(|_| Err(too_late()));
            Ok(answer.unwrap_or_else(Status::into_http))
        })
    }
}

/// An answer keeps its turn until it has been read. One that is not is dropped by a timer, since
/// nothing polls it then.
struct Answering {
    rest: Arc<Mutex<Option<(Body, OwnedSemaphorePermit)>>>,
    _timer: JoinSet<()>,
}

impl Answering {
    fn new(body: Body, turn: OwnedSemaphorePermit, deadline: Instant) -> Self {
        let (rest, mut timer) = (Arc::new(Mutex::new(Some((body, turn)))), JoinSet::new());
        let doomed = Arc::downgrade(&rest);
        timer.spawn(async move {
            sleep_until(deadline).await;
            if let Some(rest) = doomed.upgrade() {
                rest.lock().unwrap_or_else(PoisonError::into_inner).take();
            }
        });
        Self { rest, _timer: timer }
    }
}

impl hyper::body::Body for Answering {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        match &mut *self.rest.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((body, _)) => Pin::new(body).poll_frame(context),
            None => Poll::Ready(Some(Err(too_late()))),
        }
    }

    /// An error travels in the headers alone, which must then end the stream.
    fn is_end_stream(&self) -> bool {
        let rest = self.rest.lock().unwrap_or_else(PoisonError::into_inner);
        rest.as_ref().is_some_and(|(body, _)| body.is_end_stream())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use hyper::body::Body as _;

    use super::*;

    #[test]
    fn a_flood_waits_and_is_then_refused_while_other_calls_go_straight_in() {
        let lanes = Lanes::default();
        let list = || lanes.turn("ann", Lane::Lists).boxed();
        let mut running: Vec<_> = (0..3).map(|_| list().now_or_never().unwrap().unwrap()).collect();
        let mut waiting: Vec<_> = (0..CALLS_WAITING).map(|_| list()).collect();
        assert!(waiting.iter_mut().all(|call| call.now_or_never().is_none()));

        let refusal = list().now_or_never().unwrap().unwrap_err();
        assert!(refusal.message().starts_with("256 commands of ann are waiting"));
        for (user, lane) in [("bob", Lane::Lists), ("ann", Lane::of("/pbs.Commands/Cancel"))] {
            assert!(lanes.turn(user, lane).now_or_never().unwrap().is_ok());
        }
        running.pop();
        assert!(waiting.remove(0).now_or_never().unwrap().is_ok());
    }

    #[tokio::test]
    async fn an_answer_that_nobody_reads_gives_its_turn_back_and_ends_in_an_error() {
        let turns = Arc::new(Semaphore::new(1));
        let turn = turns.clone().acquire_owned().await.unwrap();
        let mut answer = Answering::new(Body::new("jobs".to_owned()), turn, Instant::now());
        drop(turns.acquire().await);
        let frame = std::future::poll_fn(|context| Pin::new(&mut answer).poll_frame(context)).await;
        assert!(frame.unwrap().is_err());
    }
}
