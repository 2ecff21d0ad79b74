//! A copy of the cluster's CA certificates that anyone may read, because the agent's own file may be private.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

pub struct CaCopy {
    source: PathBuf,
    path: PathBuf,
    written: Mutex<Option<String>>,
}

impl CaCopy {
    /// The copy is `beside`, with `.pem` added.
    pub fn new(source: &Path, beside: &Path) -> Self {
        Self { source: source.into(), path: beside.with_added_extension("pem"), written: Mutex::default() }
    }

    /// Brings the copy up to date, and returns its path. Blocks.
    pub fn refresh(&self) -> Result<String> {
        let source = fs::read(&self.source).context("the agent cannot read its `ca`")?;
        let current = certificates_in(&String::from_utf8_lossy(&source));
        let mut written = self.written.lock();
        if written.as_ref() != Some(&current) || !self.path.exists() {
            self.write(&current).context("the agent cannot copy its `ca`")?;
            *written = Some(current);
        }
        Ok(self.path.to_string_lossy().into_owned())
    }

    fn write(&self, text: &str) -> Result<()> {
        let mut file = NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new("/")))?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&self.path)?;
        Ok(())
    }
}

/// Leaves out everything else, since a PEM file may hold a private key too.
fn certificates_in(pem: &str) -> String {
    let bodies = pem.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    bodies.flat_map(|body| [BEGIN, body, END, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_not_copied() {
        let key = "-----BEGIN PRIVATE KEY-----\nkey\n-----END PRIVATE KEY-----\n";
        let certificate = format!("{BEGIN}\nabc\n{END}\n");
        assert_eq!(certificates_in(&[key, &certificate, key, &certificate].concat()), certificate.repeat(2));
    }
}
