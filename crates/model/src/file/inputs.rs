//! The keys and flags that name a task's input and output files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::reader::{ParseError, Table};
use crate::{Input, inner_path};

const EXAMPLE: &str = r#"["a.txt", "lib"]"#;

/// `PATH`, `PATH#NAME` or `sha256:HEX#NAME`, as it was written. Only the disk can tell whether a `#` is part of
/// the path.
#[derive(Clone, Debug, PartialEq)]
pub struct FileRef {
    pub text: String,
    /// The folder from which a relative path starts. Empty means the current directory.
    pub folder: PathBuf,
    pub is_archive: bool,
}

pub(super) fn file_refs(files: Vec<String>, archives: Vec<String>, folder: &Path) -> Vec<FileRef> {
    let file_ref = |is_archive| move |text| FileRef { text, folder: folder.into(), is_archive };
    files.into_iter().map(file_ref(false)).chain(archives.into_iter().map(file_ref(true))).collect()
}

pub(super) fn read_file_refs(table: &Table, folder: &Path) -> Result<Vec<FileRef>, ParseError> {
    let texts = |key| table.read_or_default(key, |value| value.texts(EXAMPLE));
    Ok(file_refs(texts("files")?, texts("archives")?, folder))
}

/// Reads paths that must stay below the task's directory. `what` names such a path in an error.
pub(super) fn read_inner_paths(table: &Table, key: &str, what: &str) -> Result<Vec<String>, ParseError> {
    let paths = table.read_or_default(key, |value| value.one_or_more(EXAMPLE))?;
    paths.into_iter().map(|path| path.locate(inner_path(what, path.text()?))).collect()
}

/// An input in `own` replaces the input of the same name in `base`.
pub(super) fn merge(own: Vec<Input>, mut base: Vec<Input>) -> Vec<Input> {
    let replaced: BTreeSet<_> = own.iter().map(|input| &input.name).collect();
    base.retain(|input| !replaced.contains(&input.name));
    base.extend(own);
    base
}
