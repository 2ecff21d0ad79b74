//! Packs an attempt's outputs into a blob, and uploads it.

use std::fs;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;

use allot_api::Purpose;
use allot_cache::{archive, checksum};
use allot_model::End;

use super::Transfer;
use crate::account::{Account, act_in};
use crate::cache::RETRY_DELAY;
use crate::output;

impl Transfer {
    pub(super) fn must_save_outputs(&self, end: End) -> bool {
        (!self.plan.outputs.is_empty() || self.plan.read_error.is_some())
            && matches!(end, End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. })
    }

    /// Returns the exit reason to report. Any problem has been written to the attempt's standard error by then.
    pub(super) async fn save_outputs(self: &Arc<Self>, end: End) -> End {
        let (notes, end) = match self.upload().await {
            Ok(missing) => {
                let absent = (0..u64::BITS).zip(&self.plan.outputs).filter(|(at, _)| missing >> at & 1 == 1);
                let note = |(_, output)| format!("allot: the output {output:?} matched nothing\n");
                (absent.map(note).collect(), end)
            }
            Err(error) => {
                let end = if end == End::Exited(0) { End::OutputsNotSaved } else { end };
                (format!("allot: cannot save the outputs: {error}\n"), end)
            }
        };
        if !notes.is_empty() {
            let attempt_dir = self.shared.directory.attempt(self.id);
            let text = notes.clone();
            if let Err(error) =
                self.run_blocking(move |_| output::append_to_stderr(&attempt_dir, &text)).await
            {
                tracing::warn!(attempt = %self.id, "cannot add to its standard error ({error}): {}", notes.trim());
            }
        }
        end
    }

    /// Returns the mask of outputs that matched nothing.
    async fn upload(self: &Arc<Self>) -> anyhow::Result<u64> {
        if let Some(error) = &self.plan.read_error {
            anyhow::bail!("the attempt's transfer plan cannot be read: {error}");
        }
        let _permit = self.shared.uploads.acquire().await;
        let packed = self.run_blocking(|this| {
            // The agent does not see the keeper's mounts, so a glob would save the mounted inputs as empty files.
            this.remove_inputs(true);
            let account = this.plan.account().map_err(io::Error::other)?;
            let mut file = tempfile::tempfile_in(this.dir())?;
            let pack = |root: &Path| archive::pack_outputs(root, &this.plan.outputs, &file);
            let packed = match &this.plan.workdir {
                Some(workdir) => {
                    let _impersonation = account.as_ref().map(Account::impersonate).transpose()?;
                    pack(Path::new(workdir))
                }
                None => {
                    // The keeper has removed the working directory if it was empty.
                    let work = this.shared.directory.work(this.id);
                    fs::create_dir_all(&work)?;
                    act_in(account.as_ref(), &work, pack)?
                }
            };
            let missing = packed.map_err(io::Error::other)?;
            file.rewind()?;
            Ok((checksum(&file, drop)?, file, missing))
        });
        let (blob, file, missing) = packed.await?;
        loop {
            let purpose = Purpose::Outputs { attempt: self.id, missing };
            match self.shared.client.upload(file.try_clone()?, blob, purpose, drop).await {
                Err(allot_api::Error::Unavailable { .. }) => tokio::time::sleep(RETRY_DELAY).await,
                uploaded => return Ok(uploaded.map(|()| missing)?),
            }
        }
    }
}
