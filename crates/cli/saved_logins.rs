//! The tokens that `allot login` has saved, each with the addresses of the cluster that issued it.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

use allot_model::Timestamp;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::files;
use crate::login_socket::covers;

const MOST_CLUSTERS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedLogin {
    pub servers: Vec<String>,
    pub ca: Option<PathBuf>,
    pub token: String,
    pub token_id: u64,
    /// Milliseconds since the Unix epoch.
    pub expires_at: u64,
}

impl SavedLogin {
    /// Finds the sign-in whose token may be sent to `servers` or, if none are given, the latest one.
    pub fn find(servers: Option<&[String]>) -> Result<Option<Self>> {
        Ok(load()?.into_iter().find(|login| covers(&login.servers, servers.unwrap_or_default())))
    }

    pub fn has_expired(&self) -> bool {
        Timestamp(self.expires_at) <= Timestamp::from(SystemTime::now())
    }

    /// Replaces any earlier sign-in to the same cluster.
    pub fn save(self) -> Result<()> {
        // A new sign-in also mends a damaged file.
        let mut all = load().unwrap_or_default();
        all.retain(|other| !covers(&self.servers, &other.servers));
        all.insert(0, self);
        all.truncate(MOST_CLUSTERS);
        store(&all)
    }

    pub fn forget(&self) -> Result<()> {
        let mut all = load()?;
        all.retain(|other| other.token != self.token);
        store(&all)
    }
}

fn path() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("allot/logins.json"))
}

/// The latest sign-in is first.
fn load() -> Result<Vec<SavedLogin>> {
    let Some(path) = path().filter(|path| path.exists()) else { return Ok(Vec::new()) };
    // The parser's own message could repeat a token.
    let parsed = serde_json::from_str(&files::read_text(&path)?).ok();
    parsed.with_context(|| format!("{} is damaged; remove it, and run `allot login`", path.display()))
}

fn store(all: &[SavedLogin]) -> Result<()> {
    let path = path().context("there is no home directory to keep the sign-in in")?;
    if let Some(dir) = path.parent() {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        created.with_context(|| format!("cannot create {}", dir.display()))?;
    }
    files::write_private(&path, serde_json::to_vec_pretty(all)?)
}
