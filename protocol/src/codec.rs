//! Messages travel as JSON, so the types of the API serve here too and can gain fields.

use std::marker::PhantomData;

use bytes::{Buf, BufMut};
use serde::{Serialize, de::DeserializeOwned};
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

/// Buffers start small and grow, since each of thousands of idle streams has two.
fn buffers() -> BufferSettings {
    BufferSettings::new(1 << 10, 32 << 10)
}

pub struct Json<Sent, Received>(PhantomData<fn(Sent) -> Received>);

impl<Sent, Received> Default for Json<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent: Serialize + Send + 'static, Received: DeserializeOwned + Send + 'static> Codec
    for Json<Sent, Received>
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Sent: Serialize, Received> Encoder for Json<Sent, Received> {
    type Item = Sent;
    type Error = Status;

    fn encode(&mut self, message: Sent, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        serde_json::to_writer(buffer.writer(), &message)
            .map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}

impl<Sent, Received: DeserializeOwned> Decoder for Json<Sent, Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        serde_json::from_slice(&buffer.copy_to_bytes(buffer.remaining()))
            .map(Some)
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}
