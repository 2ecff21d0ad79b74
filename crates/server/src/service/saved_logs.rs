//! Reads tasks' output from the blob in which a drained node saved it.

use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use allot_api::proto::{AttemptOutput, LogIndex, Output, OutputRead, log_index};
use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use bytes::Bytes;
use prost::Message;

use crate::error::{Error, Result};
use crate::server::Server;

/// The largest index that is read. An agent writes far smaller ones.
const INDEX_BYTES: u32 = 16 << 20;
/// One call fetches at most this many pieces, besides those of the index. The remaining reads get no bytes,
/// so the client asks for them again.
const PIECES_IN_A_CALL: usize = 8;

struct Archive<'a> {
    server: &'a Server,
    digest: Digest,
    /// The pieces that have been fetched, by offset.
    pieces: HashMap<u64, Bytes>,
}

fn damaged() -> Error {
    Error::data_loss("it is not in a format that this release reads")
}

impl Server {
    /// Answers as the node's agent would have, with `None` for an attempt that the blob does not have.
    pub async fn read_saved(
        &self,
        (digest, size): (Digest, u64),
        reads: Vec<OutputRead>,
        mut budget: u64,
    ) -> Result<Vec<Option<AttemptOutput>>> {
        let mut archive = Archive { server: self, digest, pieces: HashMap::new() };
        let attempts = archive.index(size).await?.attempts;
        let most_pieces = archive.pieces.len() + PIECES_IN_A_CALL;
        let mut outputs = Vec::new();
        for read in reads {
            let id = read.attempt.unwrap_or_default();
            let found = attempts.binary_search_by_key(&(id.group, id.index, id.number), |saved| {
                (saved.group, saved.index, saved.number)
            });
            let Ok(saved) = found.map(|at| attempts[at]) else {
                outputs.push(None);
                continue;
            };
            if archive.pieces.len() >= most_pieces {
                budget = 0;
            }
            // Standard error gets at most half of the budget, so that a flood there cannot hide standard
            // output.
            let stderr =
                archive.stream(saved.stderr, read.stderr_offset, read.tail_bytes, budget.div_ceil(2)).await?;
            budget -= stderr.data.len() as u64;
            let stdout = archive.stream(saved.stdout, read.stdout_offset, read.tail_bytes, budget).await?;
            budget -= stdout.data.len() as u64;
            outputs.push(Some(AttemptOutput { missing: false, stdout: Some(stdout), stderr: Some(stderr) }));
        }
        Ok(outputs)
    }
}

impl Archive<'_> {
    async fn index(&mut self, size: u64) -> Result<LogIndex> {
        let end = size.checked_sub(size_of::<u32>() as u64).ok_or_else(damaged)?;
        let length = u32::from_le_bytes(self.bytes(end..size).await?.try_into().map_err(|_| damaged())?);
        let start = end.checked_sub(length.into()).filter(|_| length <= INDEX_BYTES).ok_or_else(damaged)?;
        LogIndex::decode(&*self.bytes(start..end).await?).map_err(|_| damaged())
    }

    async fn stream(
        &mut self,
        saved: Option<log_index::Stream>,
        offset: u64,
        tail: Option<u32>,
        max_bytes: u64,
    ) -> Result<Output> {
        let log_index::Stream { position, length, written } = saved.unwrap_or_default();
        let wanted = tail.map_or(length, |tail| length.min(tail.into()));
        let offset = offset.max(written.saturating_sub(wanted));
        let left = written.saturating_sub(offset);
        let start = position.saturating_add(length - left);
        let data = self.bytes(start..start.saturating_add(left.min(max_bytes))).await?;
        Ok(Output { offset, data: data.into(), written })
    }

    async fn bytes(&mut self, mut range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while !range.is_empty() {
            let within = range.start % BLOB_PIECE as u64;
            let piece = match self.pieces.entry(range.start - within) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let piece = self.server.read_anywhere(self.digest, *new.key()).await?;
                    new.insert(piece)
                }
            };
            let rest = piece.get(within as usize..).filter(|rest| !rest.is_empty()).ok_or_else(damaged)?;
            let part = &rest[..rest.len().min((range.end - range.start) as usize)];
            bytes.extend_from_slice(part);
            range.start += part.len() as u64;
        }
        Ok(bytes)
    }
}
