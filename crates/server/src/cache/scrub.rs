//! Scrubbing: the cache actor's child that checks every copy in turn, so that damage is found before a task needs it.

use std::ops::Bound::{self, Excluded, Unbounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::Digest;
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::blob_store::BlobStore;
use crate::server::Server;

const BATCH: usize = 256;
const MIN_PAUSE: Duration = Duration::from_secs(1);
/// A copy whose size and times are unchanged is read whole only this often.
const REREAD_AFTER: Duration = Duration::from_secs(7 * 86_400);

/// Asks for a check of the next batch of blobs, in order of checksum, from this point.
pub struct Scrub(Bound<Digest>);

pub struct Scrubber;

impl Actor for Scrubber {
    type Msg = Scrub;
    type State = Arc<Server>;
    type Arguments = Arc<Server>;

    async fn pre_start(
        &self,
        myself: ActorRef<Scrub>,
        server: Arc<Server>,
    ) -> Result<Arc<Server>, ActorProcessingErr> {
        myself.cast(Scrub(Unbounded))?;
        Ok(server)
    }

    async fn handle(
        &self,
        myself: ActorRef<Scrub>,
        Scrub(start): Scrub,
        server: &mut Arc<Server>,
    ) -> Result<(), ActorProcessingErr> {
        let began = Instant::now();
        let index = server.state().blobs().all().clone();
        let mut batch: Vec<_> =
            index.range((start, Unbounded)).take(BATCH).map(|(digest, _)| *digest).collect();
        let next = batch.get(BATCH - 1).map_or(Unbounded, |last| Excluded(*last));
        batch.retain(|digest| index.get(digest).is_some_and(|blob| blob.object.is_none()));
        let check = move |blobs: &BlobStore| {
            for digest in batch {
                if let Err(error) = blobs.files.check(digest, REREAD_AFTER) {
                    blobs.report_read_error(digest, &error);
                }
            }
            Ok(())
        };
        server.blobs.run_blocking(check).await?;
        // Pausing for as long as the batch took leaves the disk free at least half the time.
        myself.send_after(MIN_PAUSE.max(began.elapsed()), move || Scrub(next));
        Ok(())
    }
}
