//! Receives the body of a request, within limits on its size and on how long it takes to arrive.

use std::time::Duration;

use allot_model::limits::MESSAGE_BYTES;
use axum::body::Body;
use futures_util::StreamExt;

use super::Protocol;
use crate::call_limits::CallSlot;

use crate::error::{Error, Result};

/// A gRPC message starts with a compression flag and a 4-byte length.
const PREFIX_BYTES: usize = 5;
/// A request up to this size is buffered while its call waits for permits.
const SMALL_BYTES: usize = 16 << 10;
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn receive(body: Body, protocol: Protocol, slot: &CallSlot) -> Result<Body> {
    let late = |_| Error::deadline_exceeded(format!("the request did not arrive within {ARRIVAL_TIMEOUT:?}"));
    tokio::time::timeout(ARRIVAL_TIMEOUT, read(body, protocol, slot)).await.map_err(late)?.map(Body::from)
}

async fn read(body: Body, protocol: Protocol, slot: &CallSlot) -> Result<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut message = Vec::new();
    let mut is_large = false;
    while let Some(chunk) = chunks.next().await {
        message.extend_from_slice(&chunk.map_err(|_| Error::unavailable("the request broke off"))?);
        let length = match (protocol, message.first_chunk::<PREFIX_BYTES>()) {
            (Protocol::Grpc, Some(&[_, length @ ..])) => u32::from_be_bytes(length) as usize,
            (Protocol::Grpc, None) | (Protocol::Http, _) => message.len(),
        };
        if length > MESSAGE_BYTES {
            let most = MESSAGE_BYTES >> 20;
            return Err(Error::invalid_argument(format!(
                "the request is larger than the limit of {most} MiB"
            )));
        }
        if message.len() > PREFIX_BYTES + length {
            return Err(Error::invalid_argument("this call takes one message"));
        }
        if length > SMALL_BYTES && !std::mem::replace(&mut is_large, true) {
            slot.try_acquire_large()?;
            message.reserve_exact((PREFIX_BYTES + length).saturating_sub(message.len()));
        }
    }
    Ok(message)
}
