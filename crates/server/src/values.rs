//! Each task's values in its sweep. A long list is read from the cache, a piece at a time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allot_model::limits::BLOB_PIECE;
use allot_model::{Digest, List, Rows, Values};
use allot_state::Job;
use bytes::Bytes;

use crate::error::{Error, Result};
use crate::server::Server;

const PIECES_KEPT: usize = 16;

struct Piece {
    of: (Digest, usize),
    bytes: Bytes,
    /// Where each value ends.
    ends: Vec<u32>,
}

/// Those that were read last, newest first.
#[derive(Default)]
pub(crate) struct ListPieces(Mutex<VecDeque<Arc<Piece>>>);

impl Piece {
    fn value(&self, at: usize) -> Option<String> {
        let start = at.checked_sub(1).map_or(Some(0), |before| Some(*self.ends.get(before)? as usize + 1))?;
        let bytes = self.bytes.get(start..*self.ends.get(at)? as usize)?;
        Some(String::from_utf8_lossy(bytes).into())
    }
}

impl ListPieces {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Piece>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Server {
    /// Empty unless the group is a sweep.
    pub(crate) async fn values_of(&self, job: &Job, group: u32, index: u32) -> Result<Values> {
        let Some(sweep) = job.spec.groups.get(group as usize).and_then(|group| group.sweep()) else {
            return Ok(Values::new());
        };
        let (row, mut values) = sweep.locate(index);
        if let Some(list) = &sweep.list {
            let row = self
                .row(list, row as usize)
                .await?
                .filter(|row| row.iter().map(String::len).sum::<usize>() <= allot_model::limits::ROW_BYTES);
            values.extend(
                list.names
                    .iter()
                    .cloned()
                    .zip(row.ok_or_else(|| Error::data_loss("the sweep's list is malformed"))?),
            );
        }
        Ok(values)
    }

    async fn row(&self, List { names, rows }: &List, mut row: usize) -> Result<Option<Vec<String>>> {
        let (digest, pieces) = match rows {
            Rows::Inline(values) => return Ok(values.chunks(names.len().max(1)).nth(row).map(<[_]>::to_vec)),
            Rows::Cached { digest, pieces } => (*digest, pieces),
        };
        for (number, &rows) in pieces.iter().enumerate() {
            if row < rows as usize {
                let piece = self.list_piece((digest, number)).await?;
                return Ok((0..names.len()).map(|column| piece.value(row * names.len() + column)).collect());
            }
            row -= rows as usize;
        }
        Ok(None)
    }

    async fn list_piece(&self, of: (Digest, usize)) -> Result<Arc<Piece>> {
        if let Some(piece) = self.list_pieces.lock().iter().find(|piece| piece.of == of) {
            return Ok(piece.clone());
        }
        let bytes = self.read_anywhere(of.0, (of.1 * BLOB_PIECE) as u64).await?;
        let ends = (0..).zip(&bytes).filter(|(_, byte)| **byte == 0).map(|(at, _)| at).collect();
        let piece = Arc::new(Piece { of, bytes, ends });
        let mut kept = self.list_pieces.lock();
        kept.retain(|other| other.of != of);
        kept.push_front(piece.clone());
        kept.truncate(PIECES_KEPT);
        Ok(piece)
    }
}
