//! The task that owns the state. Everything else sends it closures.

use std::time::Duration;

use jiff::Timestamp;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::MissedTickBehavior,
};
use tonic::Status;

use crate::{
    effects::Writer,
    lease::Holder,
    state::{Effect, State},
};

const TICK: Duration = Duration::from_millis(250);
/// Senders wait when this many messages do.
const CAPACITY: usize = 1024;

type Message = Box<dyn FnOnce(&mut State) + Send>;

/// Whole seconds, as everywhere in Kubernetes' objects.
pub fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}

pub fn channel() -> (Handle, Inbox) {
    let (sender, receiver) = mpsc::channel(CAPACITY);
    (Handle(sender), Inbox(receiver))
}

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Message>);

impl Handle {
    pub async fn tell(&self, event: impl FnOnce(&mut State) + Send + 'static) {
        // The owner ends only with the process.
        let _ = self.0.send(Box::new(event)).await;
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.tell(move |state| drop(reply.send(question(state)))).await;
        answer.await.map_err(|_| Status::unavailable("the operator is stopping"))
    }
}

pub struct Inbox(mpsc::Receiver<Message>);

impl Inbox {
    /// Takes in events without acting on them, until all that was sent before `loaded` is in.
    pub async fn load<T>(&mut self, state: &mut State, loaded: impl Future<Output = T>) -> T {
        tokio::pin!(loaded);
        let result = loop {
            tokio::select! {
                Some(message) = self.0.recv() => message(state),
                result = &mut loaded => break result,
            }
        };
        while let Ok(message) = self.0.try_recv() {
            message(state);
        }
        result
    }

    /// Returns the reason when the operator must give up.
    pub async fn run(
        mut self,
        mut state: State,
        writer: Writer,
        holder: &watch::Receiver<Holder>,
    ) -> String {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut batch, since) = (Vec::new(), std::time::Instant::now());
        loop {
            let began = std::time::Instant::now();
            let effects = state.step();
            state.stepped(began.elapsed());
            for effect in effects {
                match effect {
                    Effect::Resign(reason) => return reason,
                    effect => writer.start(effect),
                }
            }
            // Whatever has piled up is taken in at once, so one cycle and one write serve it all.
            let is_tick = tokio::select! {
                _ = self.0.recv_many(&mut batch, CAPACITY) => false,
                _ = ticks.tick() => true,
            };
            // After a pause, this may be the first task to run.
            if !holder.borrow().is_me() {
                return "the lease has run out".to_owned();
            }
            (state.now, state.instant) = (now(), since.elapsed());
            batch.drain(..).for_each(|message| message(&mut state));
            if is_tick {
                state.tick();
            }
        }
    }
}
