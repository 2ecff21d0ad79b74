//! The file from which a server that starts learns how far its clock has moved since it last ran.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files::{Staged, passes_checksum, with_checksum};
use crate::OpenError;

const FILE: &str = "time.toml";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedTime {
    /// The cluster time.
    pub time_ms: i64,
    pub unconfirmed: Vec<SavedStep>,
    pub boot: Option<SavedBoot>,
}

/// What holds only until the machine reboots, because it refers to the monotonic clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedBoot {
    /// The kernel's random id for this boot.
    pub id: String,
    /// The monotonic time at [`SavedTime::time_ms`].
    pub monotonic_ms: i64,
    pub jump: Option<Jump>,
}

/// A jump of the wall clock that has not lasted long enough to be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Jump {
    /// The wall clock's offset from the monotonic clock.
    pub to_ms: i64,
    /// The monotonic time at which it was first seen.
    pub since_ms: i64,
}

/// A step forward that still delays deletion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedStep {
    pub length_ms: i64,
    /// How much longer the server must run before the step is trusted.
    pub left_ms: i64,
}

impl SavedTime {
    /// Returns None if the directory has no such file.
    pub(super) fn load(dir: &Path) -> Result<Option<Self>, OpenError> {
        let path = dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(OpenError::at(&path))?,
        };
        let text = String::from_utf8(bytes).ok().filter(|text| passes_checksum(text));
        let advice = "check that this machine's clock is right, and delete the file";
        let damaged = || OpenError::Config(format!("{} is damaged; {advice}", path.display()));
        text.and_then(|text| toml::from_str(&text).ok()).map(Some).ok_or_else(damaged)
    }

    /// This blocks.
    pub fn save(&self, dir: &Path) -> io::Result<()> {
        let text = with_checksum(&toml::to_string(self).map_err(io::Error::other)?);
        let mut staged = Staged::create(dir)?;
        staged.file.write_all(text.as_bytes())?;
        staged.commit(FILE)
    }
}
