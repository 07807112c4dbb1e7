//! Sends the mail that jobs ask for.

use std::time::Duration;

use lettre::{
    AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor, message::header::ContentType,
};

use crate::{state::Mail, tls::BoxError};

const TIMEOUT: Duration = Duration::from_secs(30);

pub async fn send(mail: Mail) -> Result<(), BoxError> {
    let mut message = Message::builder()
        .from(mail.from.parse()?)
        .subject(mail.subject)
        .header(ContentType::TEXT_PLAIN);
    for address in &mail.to {
        message = message.to(address.parse()?);
    }
    let relay =
        AsyncSmtpTransport::<Tokio1Executor>::from_url(&mail.relay)?.build::<Tokio1Executor>();
    tokio::time::timeout(TIMEOUT, relay.send(message.body(mail.body)?)).await??;
    Ok(())
}
