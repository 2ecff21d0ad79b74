//! Keeps the most recently read pieces of long sweep lists in memory.

use std::collections::VecDeque;
use std::sync::Arc;

use allot_model::Digest;
use bytes::Bytes;
use parking_lot::Mutex;

const PIECES_KEPT: usize = 16;

/// The list's blob, and the number of the piece in it.
pub type PieceId = (Digest, usize);

/// One piece of a list, in which a NUL byte ends each value.
pub struct ListPiece {
    id: PieceId,
    bytes: Bytes,
    /// The offset at which each value ends.
    ends: Vec<u32>,
}

impl ListPiece {
    pub fn value(&self, at: usize) -> Option<String> {
        let start = at.checked_sub(1).map_or(Some(0), |before| Some(*self.ends.get(before)? as usize + 1))?;
        let bytes = self.bytes.get(start..*self.ends.get(at)? as usize)?;
        Some(String::from_utf8_lossy(bytes).into())
    }
}

/// The newest piece is first.
#[derive(Default)]
pub struct ListCache(Mutex<VecDeque<Arc<ListPiece>>>);

impl ListCache {
    pub fn get(&self, id: PieceId) -> Option<Arc<ListPiece>> {
        self.0.lock().iter().find(|piece| piece.id == id).cloned()
    }

    pub fn insert(&self, id: PieceId, bytes: Bytes) -> Arc<ListPiece> {
        let ends = (0..).zip(&bytes).filter(|(_, byte)| **byte == 0).map(|(at, _)| at).collect();
        let piece = Arc::new(ListPiece { id, bytes, ends });
        let mut kept = self.0.lock();
        kept.retain(|other| other.id != id);
        kept.push_front(piece.clone());
        kept.truncate(PIECES_KEPT);
        piece
    }
}
