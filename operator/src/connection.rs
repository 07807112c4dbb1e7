//! The streams of orders to the agents.

use std::sync::{Arc, Mutex, PoisonError};

use pbs_protocol::Order;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;

/// Room for an order about every finished job that is kept, which a returning node may be due.
const ORDERS_WAITING: usize = 32_768;

/// There is one for each node, and a container may start with room for only 1,024.
pub fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// One stream to an agent. Reports from any but the node's latest are out of date.
///
/// No order may be skipped, so the stream to an agent that falls too far behind is ended. The
/// agent then connects anew and says what it has, as after any outage.
#[derive(Debug, Clone)]
pub struct Connection(Arc<Mutex<Option<mpsc::Sender<Box<Order>>>>>);

/// The order certainly did not go out.
#[derive(Debug)]
pub struct Closed;

impl Connection {
    /// Orders wait in boxes, since even an idle channel keeps room for a hundred.
    pub fn open() -> (Self, mpsc::Receiver<Box<Order>>) {
        let (sender, orders) = mpsc::channel(ORDERS_WAITING);
        (Self(Arc::new(Mutex::new(Some(sender)))), orders)
    }

    pub fn send(&self, order: Order) -> Result<(), Closed> {
        let mut sender = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        sender.take_if(|sender| sender.try_send(Box::new(order)).is_err());
        sender.as_ref().map(drop).ok_or(Closed)
    }

    pub fn same_channel(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn sender(&self) -> Option<mpsc::Sender<Box<Order>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn is_closed(&self) -> bool {
        self.sender().is_none_or(|sender| sender.is_closed())
    }

    pub async fn closed(&self) {
        if let Some(sender) = self.sender() {
            sender.closed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn an_agent_that_falls_behind_gets_every_order_up_to_the_end_of_its_stream() {
        let (connection, mut orders) = Connection::open();
        let send = || connection.send(Order::DiscardOutput(Uuid::nil())).is_ok();
        assert_eq!((0..2 * ORDERS_WAITING).filter(|_| send()).count(), ORDERS_WAITING);
        assert_eq!(std::iter::from_fn(|| orders.try_recv().ok()).count(), ORDERS_WAITING);
        assert!(!send() && connection.is_closed() && orders.is_closed());
    }
}
