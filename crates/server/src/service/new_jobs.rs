//! The checks of a new job that need more than its spec.

use allot_model::limits::BLOB_PIECE;
use allot_model::{JobSpec, RowCheck, Rows, format};

use crate::auth::Caller;
use crate::error::Result;

impl Caller {
    /// Returns the job as this cluster's version runs it, once the values of its sweeps have been checked.
    pub async fn accept(&self, spec: JobSpec) -> Result<JobSpec> {
        let mut version = self.state.version();
        // This server may not know yet that the version has risen.
        if version < format::LATEST && version < format::required_version(&spec) {
            version = self.server().fresh_state().await?.version();
        }
        let spec = spec.for_cluster_version(version);
        self.check_version(&spec).await?;
        self.check_cached_lists(&spec).await?;
        Ok(spec)
    }

    async fn check_cached_lists(&self, spec: &JobSpec) -> Result<()> {
        for mut rows in spec.groups.iter().filter_map(RowCheck::of) {
            let list = rows.list;
            let Rows::Cached { digest, pieces } = &list.rows else { continue };
            // A refusal quotes a value, so the caller must be allowed to read the list. Otherwise the submission
            // is refused for that reason, or this is a dry run, for which nothing is uploaded.
            if self.server().fresh_state().await?.blobs().open_to(*digest, self.identity()).is_err() {
                continue;
            }
            for (number, &count) in pieces.iter().enumerate() {
                let piece = self.server().read_anywhere(*digest, (number * BLOB_PIECE) as u64).await?;
                list.rows_in(&piece, count).try_for_each(|row| rows.check(&row))?;
            }
        }
        Ok(())
    }
}
