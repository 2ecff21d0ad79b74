//! Looks up a task's values in its sweep. A long list is a blob, and is read one piece at a time.

use allot_model::limits::{BLOB_PIECE, ROW_BYTES};
use allot_model::{List, Rows, Values};
use allot_state::Job;

use crate::error::{Error, Result};
use crate::server::Server;

impl Server {
    /// The result is empty unless the group is a sweep.
    pub async fn values_of(&self, job: &Job, group: u32, index: u32) -> Result<Values> {
        let group = job.spec.groups.get(group as usize);
        let Some((group, sweep)) = group.and_then(|group| Some((group, group.sweep()?))) else {
            return Ok(Values::new());
        };
        let (row, mut values) = sweep.locate(group.sweep_index(index));
        if let Some(list) = &sweep.list {
            let row = self.list_row(list, row as usize).await?;
            let row = row.filter(|row| row.iter().map(String::len).sum::<usize>() <= ROW_BYTES);
            let row = row.ok_or_else(|| Error::data_loss("the sweep's list is malformed"))?;
            values.extend(list.names.iter().cloned().zip(row));
        }
        Ok(values)
    }

    async fn list_row(&self, List { names, rows }: &List, mut row: usize) -> Result<Option<Vec<String>>> {
        let (digest, pieces) = match rows {
            Rows::Inline(values) => return Ok(values.chunks(names.len().max(1)).nth(row).map(<[_]>::to_vec)),
            Rows::Cached { digest, pieces } => (*digest, pieces),
        };
        for (number, &rows) in pieces.iter().enumerate() {
            if row < rows as usize {
                let id = (digest, number);
                let offset = (number * BLOB_PIECE) as u64;
                let piece = match self.list_cache.get(id) {
                    Some(piece) => piece,
                    None => self.list_cache.insert(id, self.read_anywhere(digest, offset).await?),
                };
                return Ok((0..names.len()).map(|column| piece.value(row * names.len() + column)).collect());
            }
            row -= rows as usize;
        }
        Ok(None)
    }
}
