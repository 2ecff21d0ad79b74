//! Deletes the objects in S3 that the index does not name, such as those that failed uploads and earlier leaders
//! have left behind.

use std::sync::Arc;
use std::time::Duration;

use allot_state::State;
use tokio::time::sleep;

use crate::blob_store::{Bucket, Object};
use crate::error::Result;
use crate::server::Server;

pub const DELETED_AT_ONCE: usize = 500;
/// An object that the index has not named for this long after it was listed will never be named.
pub const ORPHANED_AFTER: Duration = Duration::from_secs(3600);

pub async fn delete_orphans(server: &Server) {
    loop {
        let wait = || sleep(ORPHANED_AFTER);
        match server.bucket().ok() {
            Some(bucket) => sweep(&bucket, || server.state(), wait, || server.fresh_state()).await,
            None => wait().await,
        }
    }
}

/// Lists the objects that `state` does not name, waits, and deletes those that `fresh_state` does not name either.
async fn sweep<W, F>(
    bucket: &Bucket,
    state: impl Fn() -> Arc<State>,
    wait: impl FnOnce() -> W,
    fresh_state: impl Fn() -> F,
) where
    W: Future<Output = ()>,
    F: Future<Output = Result<Arc<State>>>,
{
    let listed = bucket.list(|object| !is_named(&state(), object)).await.unwrap_or_default();
    let orphans = Vec::from_iter(listed);
    wait().await;
    for batch in orphans.chunks(DELETED_AT_ONCE) {
        // What is left after a failure is listed again.
        let Ok(state) = fresh_state().await else { return };
        if delete_unnamed(bucket, state, batch).await.is_err() {
            return;
        }
    }
}

/// The state must be fresh, and no command that names one of the objects may still be on its way to the log.
pub async fn delete_unnamed(bucket: &Bucket, state: Arc<State>, objects: &[Object]) -> Result<()> {
    let unnamed = Vec::from_iter(objects.iter().copied().filter(|object| !is_named(&state, object)));
    drop(state);
    bucket.delete(&unnamed).await
}

fn is_named(state: &State, object: &Object) -> bool {
    state.blobs().get(object.digest).is_some_and(|blob| blob.object == Some(object.id))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::future::ready;

    use allot_model::{Digest, RequestId, Timestamp, TokenHash, TokenId, format};
    use allot_raft::ClusterId;
    use allot_state::{Change, Command, EntryHeader, Purpose, Request, StoredBlob};
    use bytes::Bytes;
    use futures_util::stream;
    use object_store::memory::InMemory;

    use super::*;
    use crate::error::Error;

    async fn write(bucket: &Bucket, byte: u8) -> Object {
        let object = Object::new(Digest::of(&[byte]));
        bucket.write(object, 1, stream::iter([Ok(Bytes::from(vec![byte]))])).await.unwrap();
        object
    }

    fn naming(objects: &[Object]) -> Arc<State> {
        let mut commands = vec![
            Command::Bootstrap { admin: "admin".into(), token: TokenHash::of("admin") },
            Command::RaiseVersion(format::LATEST),
        ];
        for (Object { digest, id }, request) in objects.iter().copied().zip(0..) {
            let purpose = Purpose::Input { label: "file".into() };
            let blob = StoredBlob { digest, size: 1, limit: u64::MAX, purpose, object: Some(id) };
            let change = Change::StoreBlob(blob);
            commands.push(Command::Request(Request { id: RequestId(request), author: TokenId(1), change }));
        }
        let mut state = State::default();
        for (command, index) in commands.into_iter().zip(1..) {
            state.apply(EntryHeader { index, stamp: Timestamp(0) }, command, &mut Vec::new()).unwrap();
        }
        Arc::new(state)
    }

    fn bucket() -> Bucket {
        Bucket::new(Arc::new(InMemory::new()), &"prefix".into(), ClusterId(1))
    }

    #[tokio::test]
    async fn only_an_object_that_is_unnamed_before_and_after_the_wait_is_deleted() {
        let bucket = bucket();
        let named = write(&bucket, 1).await;
        let named_late = write(&bucket, 2).await;
        // One orphan is a second object of a blob that the index has.
        write(&bucket, 1).await;
        write(&bucket, 3).await;
        let mut written_late = None;
        let wait = async { written_late = Some(write(&bucket, 4).await) };
        sweep(&bucket, || naming(&[named]), || wait, || ready(Ok(naming(&[named, named_late])))).await;
        let kept = BTreeSet::from([named, named_late, written_late.unwrap()]);
        assert_eq!(bucket.list(|_| true).await.unwrap(), kept);
    }

    #[tokio::test]
    async fn nothing_is_deleted_without_a_quorum() {
        let bucket = bucket();
        let object = write(&bucket, 1).await;
        sweep(&bucket, || naming(&[]), || ready(()), || ready(Err(Error::no_quorum("no quorum")))).await;
        assert_eq!(bucket.list(|_| true).await.unwrap(), BTreeSet::from([object]));
    }
}
