//! The lease that makes one operator the leader. It only keeps the others from trying: what makes
//! a second leader harmless is that writes are conditional and agents obey the newest term.
//!
//! No clocks are compared. A standby counts from when it saw the lease change, and the leader from
//! before it asked for that change, so the leader stops first.

use std::{convert::Infallible, net::IpAddr, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease as LeaseObject, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, api::PostParams, runtime::watcher::watch_object};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use crate::{Error, Settings, cannot};

const NAME: &str = "kube-pbs";
const DURATION: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// How much sooner than a standby the leader takes the lease to have run out.
const MARGIN: Duration = Duration::from_secs(1);
/// Short enough to try a second connection before the lease runs out.
const CALL_DEADLINE: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Holder {
    Nobody,
    Other(IpAddr),
    Me { until: Instant },
}

impl Holder {
    /// Also false in the instant after a pause, before any timer has fired.
    pub fn is_me(self) -> bool {
        matches!(self, Self::Me { until } if Instant::now() < until)
    }
}

pub struct Lease {
    pub holder: watch::Receiver<Holder>,
    is_wanted: watch::Sender<bool>,
    /// Says why, once this process can no longer lead.
    end: watch::Receiver<Option<String>>,
}

impl Lease {
    /// The keeper has a thread of its own, so that a long step of the state does not cost the lease.
    pub async fn watch(settings: &Settings) -> Result<Self, Error> {
        let config =
            kube::Config::infer().await.map_err(cannot("find the Kubernetes API server"))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(cannot("start the lease's thread"))?;
        let client = {
            let _on_that_thread = runtime.enter();
            kube::Client::try_from(config).map_err(cannot("find the Kubernetes API server"))?
        };
        let (announcer, holder) = watch::channel(Holder::Nobody);
        let ((is_wanted, wish), (last_word, end)) = (watch::channel(false), watch::channel(None));
        let mut keeper = Keeper {
            api: Api::namespaced(client, &settings.namespace),
            me: format!("{}@{}", settings.identity, settings.address),
            address: settings.address,
            seen: LeaseObject::default(),
            free_at: Instant::now(),
            holder: announcer,
        };
        std::thread::spawn(move || {
            let Err(reason) = runtime.block_on(keeper.keep(wish));
            keeper.holder.send_replace(Holder::Nobody);
            last_word.send_replace(Some(reason));
        });
        Ok(Self { holder, is_wanted, end })
    }

    pub async fn take(&self) {
        self.is_wanted.send_replace(true);
        if self.holder.clone().wait_for(|holder| holder.is_me()).await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn lost(&self) -> String {
        let mut end = self.end.clone();
        end.wait_for(Option::is_some).await.ok().and_then(|end| end.clone()).unwrap_or_default()
    }

    /// Spares the next operator the wait for the lease to run out.
    pub async fn release(&self) {
        self.is_wanted.send_replace(false);
        let is_held = self.holder.borrow().is_me();
        if is_held {
            let _ = timeout(CALL_DEADLINE, self.lost()).await;
        }
    }
}

struct Keeper {
    api: Api<LeaseObject>,
    /// With the address, which is how a standby knows where to send callers.
    me: String,
    address: IpAddr,
    /// Empty if there is no lease.
    seen: LeaseObject,
    /// When the lease may be taken, unless it changes.
    free_at: Instant,
    holder: watch::Sender<Holder>,
}

fn version_of(lease: &LeaseObject) -> Option<u64> {
    lease.metadata.resource_version.as_ref()?.parse().ok()
}

fn holder_of(lease: &LeaseObject) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    crate::api::call_within(CALL_DEADLINE, request).await
}

impl Keeper {
    async fn keep(&mut self, mut wish: watch::Receiver<bool>) -> Result<Infallible, String> {
        let since = self.stand_by(&mut wish).await?;
        tokio::select! {
            lost = self.hold(since) => return lost,
            _ = wish.wait_for(|is_wanted| !is_wanted) => {}
        }
        // A renewal that was cut short may have gone through.
        self.refresh().await?;
        if holder_of(&self.seen) == Some(&self.me) {
            let _ = self.write(LeaseSpec::default()).await;
        }
        Err("it has given the lease up".to_owned())
    }

    /// Returns when the lease was asked for.
    async fn stand_by(&mut self, wish: &mut watch::Receiver<bool>) -> Result<Instant, String> {
        let mut changes = watch_object(self.api.clone(), NAME).boxed();
        loop {
            let is_wanted = *wish.borrow_and_update();
            tokio::select! {
                Some(change) = changes.next() => match change {
                    Ok(Some(lease)) if version_of(&lease) > version_of(&self.seen) => self.see(lease),
                    Ok(_) => {}
                    Err(_) => sleep(RETRY).await,
                },
                Ok(()) = wish.changed() => {}
                () = sleep_until(self.free_at), if is_wanted => {
                    // It may be the watch that has gone silent.
                    let is_known = self.refresh().await?;
                    let since = Instant::now();
                    if is_known && self.free_at <= since && self.claim().await {
                        return Ok(since);
                    }
                    sleep(RETRY).await;
                }
            }
        }
    }

    async fn hold(&mut self, mut since: Instant) -> Result<Infallible, String> {
        loop {
            let until = since + DURATION - MARGIN;
            self.holder.send_replace(Holder::Me { until });
            sleep_until(since + RENEW_INTERVAL).await;
            let renewed = timeout_at(until, self.renew()).await;
            since = renewed.map_err(|_| "the lease ran out before it could be renewed")??;
        }
    }

    async fn renew(&mut self) -> Result<Instant, String> {
        loop {
            let since = Instant::now();
            if self.claim().await {
                return Ok(since);
            }
            sleep(RETRY).await;
            self.refresh().await?;
            if holder_of(&self.seen) != Some(&self.me) {
                return Err("the lease has been taken away".to_owned());
            }
        }
    }

    async fn claim(&mut self) -> bool {
        let spec = LeaseSpec {
            holder_identity: Some(self.me.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let written = self.write(spec).await;
        written.inspect_err(|error| tracing::warn!(%error, "cannot write the lease")).is_ok()
    }

    /// On condition that the lease is still as it was last seen.
    async fn write(&mut self, spec: LeaseSpec) -> kube::Result<()> {
        let mut lease = LeaseObject { metadata: self.seen.metadata.clone(), spec: Some(spec) };
        lease.metadata.name = Some(NAME.to_owned());
        let params = PostParams::default();
        self.seen = match version_of(&lease) {
            Some(_) => call(self.api.replace(NAME, &params, &lease)).await?,
            None => call(self.api.create(&params, &lease)).await?,
        };
        Ok(())
    }

    /// Reads the lease, and returns whether the API server answered.
    async fn refresh(&mut self) -> Result<bool, String> {
        let Ok(lease) = call(self.api.get_opt(NAME)).await else {
            return Ok(false);
        };
        let lease = lease.unwrap_or_default();
        match (version_of(&lease), version_of(&self.seen)) {
            (new, old) if new == old => {}
            (Some(new), Some(old)) if new < old => {
                return Err("the API server has gone back to an earlier state".to_owned());
            }
            _ => self.see(lease),
        }
        Ok(true)
    }

    fn see(&mut self, lease: LeaseObject) {
        // Under this name, it is left from this replica's last process, which is no more.
        let other = holder_of(&lease).filter(|holder| *holder != self.me);
        let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
        let duration =
            seconds.map_or(DURATION, |seconds| Duration::from_secs(seconds.unsigned_abs().into()));
        self.free_at = Instant::now() + other.map_or(Duration::ZERO, |_| duration);
        let address = other.and_then(|holder| holder.rsplit_once('@')?.1.parse().ok());
        // A pod may be given the address of a leader that has died.
        let holder = address.filter(|address| *address != self.address);
        if holder_of(&lease) != Some(&self.me) {
            self.holder.send_replace(holder.map_or(Holder::Nobody, Holder::Other));
        }
        self.seen = lease;
    }
}
