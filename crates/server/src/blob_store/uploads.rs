//! The uploads that are in progress on this server, from clients or from other servers.
//!
//! An upload also protects its blob's file from the moment it is complete until the log has committed it.
//! Otherwise the deletion that follows an eviction could remove the file of a new upload of the same bytes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_cache::{Error, Incoming, Store};
use allot_model::{Digest, RequestId, TokenId};
use allot_raft::ServerId;
use allot_state::State;
use bytes::Bytes;
use parking_lot::Mutex;

/// This is far longer than a client keeps retrying.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
/// How long after its last piece an upload still counts as arriving.
const ACTIVE_FOR: Duration = Duration::from_secs(5);
pub const KEEP_COMPLETE_FOR: Duration = Duration::from_secs(600);
/// Unfinished uploads are limited because each keeps a file open.
const MAX_UNFINISHED: usize = 512;
const MAX_UNFINISHED_PER_TOKEN: usize = 128;

#[derive(Clone)]
pub struct Piece {
    pub upload: RequestId,
    pub author: TokenId,
    pub digest: Digest,
    pub size: u64,
    pub offset: u64,
    pub data: Bytes,
}

#[derive(Clone, Copy, Default)]
pub struct UploadProgress {
    pub received: u64,
    /// The whole blob is on disk, and matches its checksum.
    pub complete: bool,
}

#[derive(Default)]
pub struct Uploads(Mutex<HashMap<RequestId, Upload>>);

struct Upload {
    subject: Subject,
    last_piece_at: Instant,
    complete: bool,
    /// The peers that have fallen behind. They get no more pieces unless the majority needs them.
    lagging_peers: BTreeSet<ServerId>,
    stage: Arc<Mutex<Stage>>,
}

/// Who uploads what. Every piece of an upload must agree on it.
#[derive(PartialEq)]
pub(super) struct Subject {
    author: TokenId,
    digest: Digest,
    size: u64,
}

impl Piece {
    pub(super) fn subject(&self) -> Subject {
        Subject { author: self.author, digest: self.digest, size: self.size }
    }
}

enum Stage {
    Empty,
    Receiving(Box<Incoming>),
    Complete,
}

impl Uploads {
    /// Appends the piece if it is the next one, and ignores a repeated or early piece. `check_space` is given
    /// the number of bytes that are still to come. This function blocks.
    pub fn accept(
        &self,
        piece: &Piece,
        store: &Store,
        check_space: impl Fn(u64) -> std::io::Result<()>,
    ) -> Result<UploadProgress, Error> {
        let Some(stage) = self.find_or_begin(piece)? else { return Ok(UploadProgress::default()) };
        let mut stage = stage.lock();
        // The stage stays `Empty` after a failure, which deletes the partial file.
        let mut incoming = match std::mem::replace(&mut *stage, Stage::Empty) {
            Stage::Empty => Box::new(check_space(piece.size).and_then(|()| store.receive(piece.digest))?),
            Stage::Receiving(incoming) => incoming,
            Stage::Complete => {
                *stage = Stage::Complete;
                return Ok(UploadProgress { received: piece.size, complete: true });
            }
        };
        if piece.offset == incoming.received() {
            check_space(piece.size.saturating_sub(piece.offset))?;
            incoming.append(&piece.data)?;
        }
        let received = incoming.received();
        if received < piece.size {
            *stage = Stage::Receiving(incoming);
            return Ok(UploadProgress { received, complete: false });
        }
        store.commit(*incoming)?;
        *stage = Stage::Complete;
        self.0.lock().entry(piece.upload).and_modify(|upload| upload.complete = true);
        Ok(UploadProgress { received, complete: true })
    }

    pub fn contains(&self, upload: RequestId) -> bool {
        self.0.lock().contains_key(&upload)
    }

    /// Whether the blob is being uploaded to this server right now, so that repair need not fetch it.
    pub fn is_receiving(&self, digest: Digest) -> bool {
        let is_active = |upload: &Upload| !upload.complete && upload.last_piece_at.elapsed() < ACTIVE_FOR;
        self.0.lock().values().any(|upload| upload.subject.digest == digest && is_active(upload))
    }

    pub fn lagging_peers(&self, upload: RequestId) -> BTreeSet<ServerId> {
        self.0.lock().get(&upload).map(|upload| upload.lagging_peers.clone()).unwrap_or_default()
    }

    pub fn add_lagging_peers(&self, upload: RequestId, peers: impl IntoIterator<Item = ServerId>) {
        self.0.lock().entry(upload).and_modify(|upload| upload.lagging_peers.extend(peers));
    }

    /// Removes the uploads that `state` has answered or that were abandoned, and returns their blobs. This
    /// function blocks.
    pub fn remove_ended(&self, state: &State) -> Vec<Digest> {
        let has_ended = |id: &RequestId, upload: &mut Upload| {
            let idle = upload.last_piece_at.elapsed();
            let Subject { author, digest, .. } = upload.subject;
            // A server's own upload has no request. It is committed by whatever comes to refer to it.
            let is_own_and_used =
                author == TokenId::default() && state.blobs().references(digest).internal > 0;
            let is_answered = is_own_and_used || state.request_result(*id, author).is_some();
            if upload.complete {
                is_answered || idle >= KEEP_COMPLETE_FOR
            } else {
                idle >= if is_answered { ACTIVE_FOR } else { ABANDONED_AFTER }
            }
        };
        // Collecting them first means that their partial files are deleted after the lock is released.
        let ended: Vec<_> = self.0.lock().extract_if(has_ended).collect();
        ended.iter().map(|(_, upload)| upload.subject.digest).collect()
    }

    /// Runs `remove` unless the blob is being uploaded. No upload can begin or end while it runs.
    pub fn unless_uploading<T>(&self, digest: Digest, remove: impl FnOnce() -> T) -> Option<T> {
        let table = self.0.lock();
        table.values().all(|upload| upload.subject.digest != digest).then(remove)
    }

    fn find_or_begin(&self, piece: &Piece) -> Result<Option<Arc<Mutex<Stage>>>, Error> {
        let mut table = self.0.lock();
        let subject = piece.subject();
        if let Some(upload) = table.get_mut(&piece.upload) {
            upload.last_piece_at = Instant::now();
            return if upload.subject == subject {
                Ok(Some(upload.stage.clone()))
            } else {
                Err(Error::Mismatch)
            };
        }
        if piece.offset > 0 {
            return Ok(None);
        }
        let unfinished = table.values().filter(|upload| !upload.complete);
        if piece.size > piece.data.len() as u64
            && (unfinished.clone().count() >= MAX_UNFINISHED
                || unfinished.filter(|upload| upload.subject.author == piece.author).count()
                    >= MAX_UNFINISHED_PER_TOKEN)
        {
            return Err(std::io::Error::other("too many uploads are under way").into());
        }
        let stage = Arc::new(Mutex::new(Stage::Empty));
        let upload = Upload {
            subject,
            last_piece_at: Instant::now(),
            complete: false,
            lagging_peers: BTreeSet::new(),
            stage: stage.clone(),
        };
        table.insert(piece.upload, upload);
        Ok(Some(stage))
    }

    /// Forgets an upload whose piece has failed, so that it does not count against the limits on unfinished
    /// uploads.
    pub fn abandon(&self, piece: &Piece) {
        let subject = piece.subject();
        let mut table = self.0.lock();
        if table.get(&piece.upload).is_some_and(|upload| upload.subject == subject) {
            table.remove(&piece.upload);
        }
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
    fn pieces_may_be_repeated_or_early_and_the_blob_is_not_deleted() {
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
        let progress = pieces.each_ref().map(|piece| uploads.accept(piece, &store, |_| Ok(())).unwrap());
        assert_eq!(progress.map(|step| step.received), [0, 2, 2, 2, 6, 6]);
        assert_eq!(progress.map(|step| step.complete), [false, false, false, false, true, true]);
        uploads.remove_ended(&State::default());
        assert_eq!(uploads.unless_uploading(pieces[0].digest, || "deleted"), None);
        assert_eq!(uploads.unless_uploading(Digest::default(), || "deleted"), Some("deleted"));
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
