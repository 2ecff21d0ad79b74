//! Makes a blob of what an attempt has left.

use std::fs;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;

use allot_api::Purpose;
use allot_cache::{archive, checksum};
use allot_model::End;

use super::Transfer;
use crate::account::{Account, act_in};
use crate::cache::PAUSE;
use crate::output;

impl Transfer {
    pub(super) fn owes_outputs(&self, end: End) -> bool {
        !self.plan.outputs.is_empty()
            && matches!(end, End::Exited(_) | End::Signalled(_) | End::TimedOut | End::OutOfMemory { .. })
    }

    /// Returns the end to report. What went wrong is in the attempt's standard error by then.
    pub(super) async fn save_outputs(self: &Arc<Self>, end: End) -> End {
        let (notes, end) = match self.upload().await {
            Ok(missing) => {
                let absent = (0..u64::BITS).zip(&self.plan.outputs).filter(|(at, _)| missing >> at & 1 == 1);
                (
                    absent
                        .map(|(_, output)| format!("allot: the output {output:?} matched nothing\n"))
                        .collect(),
                    end,
                )
            }
            Err(error) => {
                let end = if end == End::Exited(0) { End::OutputsNotSaved } else { end };
                (format!("allot: cannot save the outputs: {error}\n"), end)
            }
        };
        if !notes.is_empty() {
            let trace = self.shared.directory.attempt(self.id);
            let text = notes.clone();
            if let Err(error) = self.on_disk(move |_| output::postscript(&trace, &text)).await {
                tracing::warn!(attempt = %self.id, "cannot add to its standard error ({error}): {}", notes.trim());
            }
        }
        end
    }

    /// Returns the mask of outputs that matched nothing.
    async fn upload(self: &Arc<Self>) -> anyhow::Result<u64> {
        let _turn = self.shared.uploads.acquire().await;
        let packed = self.on_disk(|this| {
            // From here these look empty, and a glob would save them so.
            this.remove_inputs(true);
            let account = this.plan.account().map_err(io::Error::other)?;
            let mut file = tempfile::tempfile_in(this.folder())?;
            let pack = |root: &Path| archive::pack_outputs(root, &this.plan.outputs, &file);
            let packed = match &this.plan.workdir {
                Some(workdir) => {
                    let _assumed = account.as_ref().map(Account::assume).transpose()?;
                    pack(Path::new(workdir))
                }
                None => {
                    // The keeper has removed it if it was empty.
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
                Err(allot_api::Error::Unavailable { .. }) => tokio::time::sleep(PAUSE).await,
                uploaded => return Ok(uploaded.map(|()| missing)?),
            }
        }
    }
}
