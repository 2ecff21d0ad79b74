//! Decides what is saved of an attempt that has ended, and what becomes of the attempt if that fails.

use std::sync::Arc;

use allot_api::Purpose;
use allot_cache::archive::Archive;
use allot_model::End;
use tokio::sync::watch;

use super::Transfer;
use super::upload::{Failure, Uploader};
use crate::protocol::Stop;

/// Whether the cluster ended the attempt, which usually has something waiting for the attempt's resources.
pub fn was_stopped(end: End) -> bool {
    !matches!(end, End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. })
}

impl Transfer {
    /// Saves the outputs and the checkpoint, and returns the exit reason to report. Any problem has been written to
    /// the attempt's standard error by then. `stop` tells why the attempt cannot wait for ever for the store.
    pub(super) async fn save(self: &Arc<Self>, end: End, stop: watch::Receiver<Option<Stop>>) -> End {
        let mut uploader = match Uploader::open(self, stop).await {
            Ok(uploader) => uploader,
            Err(error) => return self.report_unsaved(end, Failure::Final(error.to_string())).await,
        };
        // What the next step needs goes first. Even a success may run again, with its gang or for a missing output.
        if !end.is_success() {
            self.save_checkpoint(&mut uploader).await;
        }
        let reported = match self.save_outputs(&mut uploader, end).await {
            Ok(end) => end,
            Err(failure) => self.report_unsaved(end, failure).await,
        };
        if end.is_success() {
            uploader.wait_little = true;
            self.save_checkpoint(&mut uploader).await;
        }
        reported
    }

    async fn report_unsaved(self: &Arc<Self>, end: End, failure: Failure) -> End {
        self.note([format!("cannot save the outputs: {failure}")]).await;
        match failure {
            _ if !end.is_success() => end,
            // A member that is stopped because its leader has ended counts as a success, but not without its outputs.
            Failure::Stopped(stop, _) if !stop.is_success() => stop,
            Failure::Stopped(..) | Failure::Final(_) => End::OutputsNotSaved,
        }
    }

    async fn save_outputs(self: &Arc<Self>, uploader: &mut Uploader, end: End) -> Result<End, Failure> {
        if self.plan.outputs.is_empty() {
            return Ok(end);
        }
        let leftovers = self.run_blocking(Self::load_leftovers).await?;
        let archive = uploader.list(self.plan.outputs.clone(), leftovers).await?;
        // An attempt that was stopped before it wrote anything leaves the outputs of the one before it.
        if was_stopped(end) && archive.is_empty() {
            self.note_omissions("outputs", &archive).await;
            return Ok(end);
        }
        let missing = archive.missing();
        let archive =
            uploader.store("the outputs", archive, Purpose::Outputs { attempt: self.id, missing }).await?;
        self.note_omissions("outputs", &archive).await;
        let absent = (0..u64::BITS).zip(&self.plan.outputs).filter(|(at, _)| missing >> at & 1 == 1);
        let notes =
            Vec::from_iter(absent.map(|(_, output)| format!("the output {output:?} matched nothing")));
        self.note(notes).await;
        let has_loss = archive.omissions().iter().any(|omission| omission.is_loss);
        Ok(if has_loss && end.is_success() { End::OutputsNotSaved } else { end })
    }

    async fn save_checkpoint(self: &Arc<Self>, uploader: &mut Uploader) {
        if self.plan.checkpoints.is_empty() {
            return;
        }
        // The next attempt counts its checkpoint as its own work, so a stale output must not get into it.
        let leftovers = self.run_blocking(Self::load_leftovers).await.unwrap_or_default();
        let saved = match uploader.list(self.plan.checkpoints.clone(), leftovers).await {
            // The earlier checkpoint stays.
            Ok(archive) if archive.is_empty() => Ok(Arc::new(archive)),
            Ok(archive) => uploader.store("the checkpoint", archive, Purpose::Checkpoint(self.id)).await,
            Err(failure) => Err(failure),
        };
        match saved {
            Ok(archive) => self.note_omissions("checkpoint", &archive).await,
            Err(failure) => {
                self.note([format!("cannot save the checkpoint, so any earlier one stays: {failure}")]).await;
            }
        }
    }

    async fn note_omissions(self: &Arc<Self>, of: &str, archive: &Archive) {
        let omissions = archive.omissions().into_iter();
        let notes =
            Vec::from_iter(omissions.map(|omission| format!("left out of the {of}: {}", omission.text)));
        self.note(notes).await;
    }
}
