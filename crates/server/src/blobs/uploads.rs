//! The uploads that this server has a part of, whether a client or another server sends it.
//!
//! An upload also keeps its blob on disk from the moment it is whole until the log has answered
//! for it. So the deletion that follows an eviction cannot take the same bytes from a new upload.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allot_cache::{Error, Incoming, Store};
use allot_model::{Digest, RequestId, TokenId};
use allot_raft::ServerId;
use allot_state::State;
use bytes::Bytes;

/// Far longer than a client retries.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
pub(super) const HELD_FOR: Duration = Duration::from_secs(600);
/// Each has a file open.
const UNFINISHED: usize = 512;
const UNFINISHED_OF_A_TOKEN: usize = 128;

#[derive(Clone)]
pub(crate) struct Piece {
    pub(crate) upload: RequestId,
    pub(crate) author: TokenId,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) offset: u64,
    pub(crate) data: Bytes,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Receipt {
    pub(crate) received: u64,
    /// It matches its checksum, and is on disk.
    pub(crate) whole: bool,
}

#[derive(Default)]
pub(super) struct Uploads(Mutex<HashMap<RequestId, Upload>>);

struct Upload {
    subject: (TokenId, Digest, u64),
    touched: Instant,
    whole: bool,
    /// The peers that have fallen behind, and are sent no more unless a majority needs them.
    dropped: BTreeSet<ServerId>,
    stage: Arc<Mutex<Stage>>,
}

enum Stage {
    Empty,
    Receiving(Box<Incoming>),
    Whole,
}

impl Uploads {
    /// Takes the piece if it is the next. Sending one twice, or out of turn, does no harm. `has_room` is asked about
    /// all that is still to come. Blocks.
    pub(super) fn accept(
        &self,
        piece: &Piece,
        store: &Store,
        has_room: impl Fn(u64) -> std::io::Result<()>,
    ) -> Result<Receipt, Error> {
        let Some(stage) = self.find_or_begin(piece)? else { return Ok(Receipt::default()) };
        let mut stage = stage.lock().unwrap_or_else(PoisonError::into_inner);
        // A failure leaves it empty, and so leaves no part of a blob behind.
        let mut incoming = match std::mem::replace(&mut *stage, Stage::Empty) {
            Stage::Empty => Box::new(has_room(piece.size).and_then(|()| store.receive(piece.digest))?),
            Stage::Receiving(incoming) => incoming,
            Stage::Whole => {
                *stage = Stage::Whole;
                return Ok(Receipt { received: piece.size, whole: true });
            }
        };
        if piece.offset == incoming.received() {
            has_room(piece.size.saturating_sub(piece.offset))?;
            incoming.append(&piece.data)?;
        }
        let received = incoming.received();
        if received < piece.size {
            *stage = Stage::Receiving(incoming);
            return Ok(Receipt { received, whole: false });
        }
        store.commit(*incoming)?;
        *stage = Stage::Whole;
        self.table().entry(piece.upload).and_modify(|upload| upload.whole = true);
        Ok(Receipt { received, whole: true })
    }

    pub(super) fn knows(&self, upload: RequestId) -> bool {
        self.table().contains_key(&upload)
    }

    /// Whether the blob is on its way here, so that it need not be fetched.
    pub(super) fn is_arriving(&self, digest: Digest) -> bool {
        let is_lively = |upload: &Upload| !upload.whole && upload.touched.elapsed() < Duration::from_secs(5);
        self.table().values().any(|upload| upload.subject.1 == digest && is_lively(upload))
    }

    pub(super) fn dropped(&self, upload: RequestId) -> BTreeSet<ServerId> {
        self.table().get(&upload).map(|upload| upload.dropped.clone()).unwrap_or_default()
    }

    pub(super) fn drop_peers(&self, upload: RequestId, peers: impl IntoIterator<Item = ServerId>) {
        self.table().entry(upload).and_modify(|upload| upload.dropped.extend(peers));
    }

    /// Forgets those that are answered in `state`, or abandoned, and returns their blobs. Blocks.
    pub(super) fn sweep(&self, state: &State) -> Vec<Digest> {
        let is_over = |id: &RequestId, upload: &mut Upload| match upload.whole {
            true => state.answer(*id).is_some() || upload.touched.elapsed() >= HELD_FOR,
            false => upload.touched.elapsed() >= ABANDONED_AFTER,
        };
        // Their files are deleted after the lock is let go.
        let over: Vec<_> = self.table().extract_if(is_over).collect();
        over.iter().map(|(_, upload)| upload.subject.1).collect()
    }

    /// Runs `remove` unless an upload is of that blob. None can begin or be swept meanwhile.
    pub(super) fn unless_held<T>(&self, digest: Digest, remove: impl FnOnce() -> T) -> Option<T> {
        let table = self.table();
        table.values().all(|upload| upload.subject.1 != digest).then(remove)
    }

    fn find_or_begin(&self, piece: &Piece) -> Result<Option<Arc<Mutex<Stage>>>, Error> {
        let mut table = self.table();
        let subject = (piece.author, piece.digest, piece.size);
        if let Some(upload) = table.get_mut(&piece.upload) {
            upload.touched = Instant::now();
            return if upload.subject == subject {
                Ok(Some(upload.stage.clone()))
            } else {
                Err(Error::Mismatch)
            };
        }
        if piece.offset > 0 {
            return Ok(None);
        }
        let unfinished = table.values().filter(|upload| !upload.whole);
        if piece.size > piece.data.len() as u64
            && (unfinished.clone().count() >= UNFINISHED
                || unfinished.filter(|upload| upload.subject.0 == piece.author).count()
                    >= UNFINISHED_OF_A_TOKEN)
        {
            return Err(std::io::Error::other("too many uploads are under way").into());
        }
        let stage = Arc::new(Mutex::new(Stage::Empty));
        let upload = Upload {
            subject,
            touched: Instant::now(),
            whole: false,
            dropped: BTreeSet::new(),
            stage: stage.clone(),
        };
        table.insert(piece.upload, upload);
        Ok(Some(stage))
    }

    /// After a piece has failed, so that it takes no place among the unfinished.
    pub(super) fn abandon(&self, piece: &Piece) {
        let subject = (piece.author, piece.digest, piece.size);
        let mut table = self.table();
        if table.get(&piece.upload).is_some_and(|upload| upload.subject == subject) {
            table.remove(&piece.upload);
        }
    }

    fn table(&self) -> MutexGuard<'_, HashMap<RequestId, Upload>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(offset: u64, data: &'static [u8]) -> Piece {
        let (digest, size) = allot_cache::checksum(&b"abcdef"[..], drop).unwrap();
        Piece { upload: RequestId(1), author: TokenId(1), digest, size, offset, data: data.into() }
    }

    #[test]
    fn pieces_may_be_repeated_or_early_and_the_whole_is_held_against_deletion() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let uploads = Uploads::default();
        let pieces = [
            piece(3, b"def"),
            piece(0, b"ab"),
            piece(0, b"ab"),
            piece(4, b"ef"),
            piece(2, b"cdef"),
            piece(6, b""),
        ];
        let receipts = pieces.each_ref().map(|piece| uploads.accept(piece, &store, |_| Ok(())).unwrap());
        assert_eq!(receipts.map(|receipt| receipt.received), [0, 2, 2, 2, 6, 6]);
        assert_eq!(receipts.map(|receipt| receipt.whole), [false, false, false, false, true, true]);
        uploads.sweep(&State::default());
        assert_eq!(uploads.unless_held(pieces[0].digest, || "deleted"), None);
        assert_eq!(uploads.unless_held(Digest::default(), || "deleted"), Some("deleted"));
    }

    #[test]
    fn a_finished_upload_proves_nothing_about_another_blob_or_user() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let uploads = Uploads::default();
        uploads.accept(&piece(0, b"abcdef"), &store, |_| Ok(())).unwrap();
        for other in [
            Piece { author: TokenId(2), ..piece(6, b"") },
            Piece { digest: Digest::default(), ..piece(6, b"") },
        ] {
            assert!(matches!(uploads.accept(&other, &store, |_| Ok(())), Err(Error::Mismatch)));
        }
    }
}
