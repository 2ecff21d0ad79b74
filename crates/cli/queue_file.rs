//! Reads a queue file, in Allot's format or another scheduler's.

use std::path::Path;

use allot_import::Import;
use allot_model::file::QueueFile;
use anyhow::Result;

use crate::{files, show};

/// Reads a queue file, converting it if it is YARN's or YuniKorn's, and prints the conversion's warnings.
/// Parsing it in the client lets an error name the file.
pub fn load(path: &Path) -> Result<Import> {
    let import = files::load(path, |text, _| {
        if allot_import::is_foreign(text) {
            return allot_import::import(text);
        }
        Ok(Import { text: text.to_owned(), file: QueueFile::parse(text)?, remarks: Vec::new() })
    })?;
    show::warn(import.remarks.iter().map(|remark| remark.in_file(path.display())));
    Ok(import)
}
