//! The agent's main loop: the node's runs, and the orders that concern them.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    error::Error,
    io,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::OptionFuture;
use pbs_protocol::{Hello, KnownRun, Launch, Milestone, Order, OutputChunk, Question, Report};
use pbs_supervisor::{record, terminal};
use pbs_syntax::{Course, NodeName, RunId, RunState, Slice};
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
};

use crate::{
    host::{Host, decline},
    reports::{Reports, Unheard},
    run::{Orders, Relay},
    spawner::connect_to,
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// Longer than a kubelet takes a container for crashing, so the restart comes without delay.
const STRANDED_AFTER: Duration = Duration::from_secs(15 * 60);
const SILENT_TERMINAL_POLL: Duration = Duration::from_secs(1);
const MOST_PENDING_STATES: usize = 4096;
const MOST_PENDING_SIGNALS: usize = 256;

struct Run {
    /// `None` if a crash left the run's record empty.
    slice: Option<Slice>,
    state: RunState,
    orders: watch::Sender<Orders>,
    signals: mpsc::Sender<i32>,
    /// The number of the last course passed on that has the run use its cores.
    claim: u32,
    may_have_terminal: bool,
}

impl Run {
    fn is_live(&self) -> bool {
        !matches!(self.state, RunState::Ended(_))
    }

    /// Only its supervisor's word frees a run's cores, and not if an order to resume is on its way.
    fn uses_cores(&self) -> bool {
        match self.state {
            RunState::Running { is_suspended: true, course, .. } => course < self.claim,
            _ => self.is_live(),
        }
    }
}

pub struct Agent {
    host: Arc<Host>,
    runs: HashMap<RunId, Run>,
    /// Courses that wait for their run's cores to be free.
    waiting: BTreeMap<RunId, Course>,
    states: mpsc::Receiver<(RunId, RunState)>,
    state_sender: mpsc::Sender<(RunId, RunState)>,
    readings: watch::Receiver<pbs_protocol::Readings>,
}

impl Agent {
    /// Takes over the runs that earlier agents left on the node.
    pub fn adopt(host: Arc<Host>) -> io::Result<Self> {
        let (state_sender, states) = mpsc::channel(MOST_PENDING_STATES);
        let readings = crate::readings::start(host.clone());
        let mut agent = Self {
            host,
            runs: HashMap::new(),
            waiting: BTreeMap::new(),
            states,
            state_sender,
            readings,
        };
        for id in agent.host.spool.runs()? {
            let slice =
                record::read(&agent.host.spool.run_directory(id))?.map(|(header, _)| header.slice);
            agent.follow(id, slice, None);
        }
        Ok(agent)
    }

    fn follow(&mut self, id: RunId, slice: Option<Slice>, launch: Option<Launch>) {
        // With no other node to wait for, the order to start is not waited for either.
        let is_alone = launch.as_ref().is_some_and(|launch| launch.terms.slices.len() == 1);
        let (order_sender, orders) =
            watch::channel(Orders { start: is_alone.then(Vec::new), ..Orders::default() });
        let (signal_sender, signals) = mpsc::channel(MOST_PENDING_SIGNALS);
        let first_slot = |slice: &Option<Slice>| slice.as_ref()?.cores.first();
        let borrows_slot = self
            .runs
            .values()
            .any(|run| run.is_live() && first_slot(&run.slice) == first_slot(&slice));
        slice.iter().for_each(|slice| self.host.fence_in(id, slice));
        self.runs.insert(
            id,
            Run {
                slice,
                state: RunState::Preparing,
                orders: order_sender,
                signals: signal_sender,
                claim: 0,
                may_have_terminal: launch
                    .as_ref()
                    .is_none_or(|launch| launch.job.options.interactive),
            },
        );
        let states = self.state_sender.clone();
        let relay = Relay {
            id,
            host: self.host.clone(),
            orders,
            signals,
            borrows_slot,
            states,
            may_have_started: launch.is_none(),
            is_reusable: launch.is_some(),
            may_have_files: launch.is_none(),
        };
        tokio::spawn(relay.follow(launch));
    }

    /// Returns when the operator has been out of reach for a long time.
    pub async fn obey(mut self, ready_port: Option<u16>) {
        let (mut last_contact, mut last_error) = (Instant::now(), String::new());
        while last_contact.elapsed() < STRANDED_AFTER {
            let Err(error) = self.session(ready_port, &mut last_contact).await;
            let error = pbs_protocol::causes(error.as_ref());
            if error != std::mem::replace(&mut last_error, error.clone()) {
                tracing::warn!(error, "no connection to the operator");
            }
            tokio::time::sleep((last_contact.elapsed() / 4).clamp(FIRST_RETRY, LONGEST_RETRY))
                .await;
        }
    }

    async fn session(
        &mut self,
        ready_port: Option<u16>,
        last_contact: &mut Instant,
    ) -> Result<Infallible, Box<dyn Error>> {
        self.catch_up();
        let (reports, mut orders) = self.host.operator.attach().await?;
        let Some(Order::Welcome { term, leader, node, opening_mark }) = orders.message().await?
        else {
            return Err("the operator sent no welcome".into());
        };
        let (obeyed, known) = (self.host.spool.leader(), self.host.spool.milestone());
        if obeyed != (term, leader) {
            if term <= obeyed.0 || opening_mark < known.mark {
                reports.send(Report::Ahead(Milestone { term: obeyed.0, ..known }))?;
                // Hanging up at once could lose the report.
                let _ = tokio::time::timeout(LONGEST_RETRY, orders.message()).await;
                return Err(format!(
                    "it began term {term} at mark {opening_mark}, and this node has obeyed another operator of term {} up to mark {}",
                    obeyed.0, known.mark
                ).into());
            }
            self.host.spool.set_leader((term, leader))?;
        }
        self.catch_up();
        let mut pods = self.host.host_report.subscribe();
        reports.send(Report::Hello(self.hello()?))?;
        tracing::info!(%node, term, "connected to the operator");
        // The probe only connects, so a full backlog is all that accepting must prevent.
        let listen = |port| {
            std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))
                .inspect_err(|error| tracing::warn!(port, %error, "cannot open the ready port"))
        };
        let ready = ready_port
            .and_then(|port| listen(port).ok())
            .filter(|ready| ready.set_nonblocking(true).is_ok());
        let ready = ready.map(TcpListener::from_std).transpose()?;
        let mut beats = tokio::time::interval(terminal::BEAT);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        // A connection that does not last is no way to a terminal.
        beats.reset();
        loop {
            tokio::select! {
                _ = beats.tick() => self.beat(),
                order = orders.message() => {
                    *last_contact = Instant::now();
                    self.carry_out(order?.ok_or("the operator hung up")?, &node, &reports)?;
                }
                Some(Ok(_)) = OptionFuture::from(ready.as_ref().map(TcpListener::accept)) => {}
                Ok(()) = pods.changed() => reports.send(Report::Host(pods.borrow_and_update().clone()))?,
                Ok(()) = self.readings.changed() => reports.send(Report::Readings(self.readings.borrow_and_update().clone()))?,
                Some((id, state)) = self.states.recv() => {
                    if self.note(id, state.clone()) {
                        reports.send(Report::Run(id, state))?;
                    }
                }
            }
        }
    }

    /// Tells the terminals that their `qsub` could have reached them; see [`terminal::BEAT`].
    fn beat(&self) {
        for (id, _) in self.runs.iter().filter(|(_, run)| run.may_have_terminal && run.uses_cores())
        {
            let directory = self.host.spool.run_directory(*id);
            tokio::spawn(async move { connect_to(&directory, terminal::SOCKET).await.is_ok() });
        }
    }

    /// Takes what supervisors have said while there was no operator to tell.
    fn catch_up(&mut self) {
        while let Ok((id, state)) = self.states.try_recv() {
            self.note(id, state);
        }
    }

    /// Takes a supervisor's word, and returns whether the run is still known.
    fn note(&mut self, id: RunId, state: RunState) -> bool {
        let Some(run) = self.runs.get_mut(&id) else { return false };
        let used_cores = run.uses_cores();
        run.state = state;
        if used_cores && !run.uses_cores() {
            self.host.neighbours().remove(id);
            std::mem::take(&mut self.waiting)
                .into_iter()
                .for_each(|(id, course)| self.steer(id, course));
        }
        true
    }

    fn steer(&mut self, id: RunId, course: Course) {
        let Some(run) = self.runs.get(&id).filter(|run| run.is_live()) else { return };
        let known = self.waiting.get(&id).copied().or(run.orders.borrow().course);
        if known.is_some_and(|known| known.number >= course.number) {
            return;
        }
        let holder = run.slice.as_ref().and_then(|slice| self.holder_of(slice, id));
        if !course.is_suspended && holder.is_some() {
            self.waiting.insert(id, course);
            return;
        }
        self.waiting.remove(&id);
        let Some(run) = self.runs.get_mut(&id) else { return };
        if !course.is_suspended {
            run.claim = course.number;
            run.slice
                .iter()
                .filter(|_| run.uses_cores())
                .for_each(|slice| self.host.fence_in(id, slice));
            self.host.tend();
        }
        run.orders.send_modify(|orders| orders.course = Some(course));
    }

    fn hello(&self) -> io::Result<Hello> {
        let known = |(id, run): (&RunId, &Run)| KnownRun {
            id: *id,
            slice: run.slice.clone(),
            state: run.state.clone(),
        };
        Ok(Hello {
            incarnation: self.host.spool.incarnation.clone(),
            facts: self.host.facts(),
            runs: self.runs.iter().map(known).collect(),
            host: self.host.host_report.borrow().clone(),
            outputs: self.host.spool.kept_outputs()?,
        })
    }

    fn carry_out(
        &mut self,
        order: Order,
        node: &NodeName,
        reports: &Reports,
    ) -> Result<(), Unheard> {
        match order {
            Order::Welcome { .. } => {}
            Order::Steer(id, course) => self.steer(id, course),
            Order::Signal(id, signal) => {
                if self.runs.get(&id).is_some_and(|run| run.signals.try_send(signal).is_err()) {
                    tracing::warn!(run = %id, signal, "the supervisor takes no more signals");
                }
            }
            Order::Remember(milestone) => {
                let host = self.host.clone();
                tokio::task::spawn_blocking(move || host.spool.set_milestone(milestone));
            }
            Order::LimitMemory(limit) => self.host.neighbours().limit_memory(limit),
            Order::Prepare(launch) if self.runs.contains_key(&launch.run) => {}
            Order::Prepare(launch) => match self.holder_of(&launch.slice, launch.run) {
                None => self.follow(launch.run, Some(launch.slice.clone()), Some(*launch)),
                Some(holder) => {
                    let outcome =
                        decline(format!("slots {} are in use by run {holder}", launch.slice.cores));
                    reports.send(Report::Run(launch.run, RunState::Ended(outcome)))?;
                }
            },
            Order::Start(id, peers) => self.tell(id, |orders| orders.start = Some(peers.to_vec())),
            Order::Examine(checks, scratch) => _ = self.host.checks.send_replace((checks, scratch)),
            // Nothing takes back an order to stop.
            Order::Stop(id, stop) => self.tell(id, |orders| _ = orders.stop.get_or_insert(stop)),
            Order::Forget(id) => {
                if self.runs.get(&id).is_some_and(|run| !run.is_live()) {
                    self.runs.remove(&id);
                }
            }
            Order::Keep(sealed) => self.host.outbox.keep(sealed),
            Order::DiscardOutput(job) => {
                let host = self.host.clone();
                tokio::task::spawn_blocking(move || {
                    if let Err(error) = host.spool.discard_output(job) {
                        tracing::warn!(%job, %error, "cannot discard a deleted job's output");
                    }
                });
            }
            Order::Ask { ticket, question } => {
                let (host, node, reports) = (self.host.clone(), node.clone(), reports.clone());
                let is_asleep = matches!(&*question, Question::Terminal { run, .. }
                    if self.runs.get(run).is_some_and(|run| run.is_live() && !run.uses_cores()));
                tokio::spawn(async move {
                    // A suspended job's terminal is silent and takes no keys, but `qsub` must stay.
                    if is_asleep {
                        tokio::time::sleep(SILENT_TERMINAL_POLL).await;
                        let reply = Ok(Some(OutputChunk::default()));
                        return reports.send(Report::Answer { ticket, reply }).is_ok();
                    }
                    let reply = host.answer(*question, &node).await;
                    reports.send(Report::Answer { ticket, reply }).is_ok()
                });
            }
        }
        Ok(())
    }

    /// The node is the last judge of whether cores are free.
    fn holder_of(&self, wanted: &Slice, by: RunId) -> Option<RunId> {
        let overlaps = |held: &Slice| {
            held.threads != wanted.threads || !held.cores.intersection(&wanted.cores).is_empty()
        };
        let mut others = self.runs.iter().filter(|(id, run)| **id != by && run.uses_cores());
        others.find(|(_, run)| run.slice.as_ref().is_some_and(overlaps)).map(|(id, _)| *id)
    }

    fn tell(&self, id: RunId, change: impl FnOnce(&mut Orders)) {
        if let Some(run) = self.runs.get(&id) {
            run.orders.send_modify(change);
        }
    }
}
