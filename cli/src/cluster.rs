//! Asking for the server, its queues, its nodes and its reservations, and changing them.

use std::io::{self, Write};

use pbs_protocol::{
    Answer, Change, Configure, Everything, NodeView, QueueView, ReservationView, ServerView,
};
use pbs_syntax::{Refusal, qmgr::Kind};
use uuid::Uuid;

use crate::server::Server;

pub async fn server(server: &Server) -> Answer<ServerView> {
    server.call(async |server| server.server(Everything {}).await).await?
}

/// A list of objects has no refusal but one of the whole.
fn whole<T>((items, mut refusals): (Vec<T>, Vec<Refusal>)) -> Answer<Vec<T>> {
    refusals.pop().map_or(Ok(items), Err)
}

pub async fn queues(server: &Server) -> Answer<Vec<QueueView>> {
    whole(server.list(async |server| server.queues(Everything {}).await).await?)
}

pub async fn nodes(server: &Server) -> Answer<Vec<NodeView>> {
    whole(server.list(async |server| server.nodes(Everything {}).await).await?)
}

pub async fn reservations(server: &Server) -> Answer<Vec<ReservationView>> {
    whole(server.list(async |server| server.reservations(Everything {}).await).await?)
}

/// Makes a change, and returns the server's notices about it.
pub async fn configure(
    server: &Server,
    kind: Kind,
    name: &str,
    change: Change,
) -> Answer<Vec<String>> {
    let request = Configure { token: Uuid::new_v4(), kind, name: name.to_owned(), change };
    Ok(server.call(async |server| server.configure(request.clone()).await).await??.notices)
}

/// Prints the server's notices about a change to an object.
pub fn pass_on(command: &str, object: &str, notices: Vec<String>) {
    for notice in notices {
        let _ = writeln!(io::stderr(), "{command}: note on {object}: {notice}");
    }
}
