//! The file that ties an agent's directory to one node and one cluster.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use anyhow::{Context, ensure};
use serde::Deserialize;

use crate::directory::Directory;

const VERSION: i64 = 1;
const PRIVATE: u32 = 0o600;

#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    pub directory_id: u64,
    /// Empty until a server first welcomes the node.
    pub cluster: String,
}

/// The keys of the TOML file besides `version`. They are a stored format.
#[derive(Deserialize)]
struct Stored {
    directory: String,
    cluster: String,
}

impl Identity {
    /// Creates the directory if necessary, and returns the agent's lock on it with its identity. Blocks.
    pub fn lock_and_load(directory: &Directory) -> anyhow::Result<(File, Self)> {
        // A server has a file of the same name, and its directory must be refused before anything is written there.
        let table =
            fs::read_to_string(directory.identity()).ok().and_then(|text| text.parse::<toml::Table>().ok());
        ensure!(
            !table.is_some_and(|table| table.contains_key("format") && !table.contains_key("directory")),
            "{} is a server's directory; give the agent one of its own with --dir",
            directory.root().display()
        );
        directory.create()?;
        Ok((directory.lock_for_agent()?, Self::load_or_create(directory)?))
    }

    fn load_or_create(directory: &Directory) -> anyhow::Result<Self> {
        let path = directory.identity();
        // Release 0.1 left the file open to tasks.
        let _ = fs::set_permissions(&path, Permissions::from_mode(PRIVATE));
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // Otherwise the journal of one cluster could be taken for that of the next cluster that the node
                // joins.
                ensure!(
                    !directory.journal().exists(),
                    "{} is missing from a directory that has been used; start with an empty one",
                    path.display()
                );
                let identity =
                    Self { directory_id: rand::random_range(1..=u64::MAX), cluster: String::new() };
                identity.save(directory)?;
                Ok(identity)
            }
            text => (text.map_err(Into::into).and_then(|text| Self::parse(&text)))
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Binds the directory to the first cluster that welcomes it, and refuses any other.
    pub fn join(&mut self, directory: &Directory, cluster: &str) -> anyhow::Result<()> {
        if self.cluster.is_empty() {
            cluster.clone_into(&mut self.cluster);
            self.save(directory)?;
        }
        ensure!(
            self.cluster == cluster,
            "{} belongs to cluster {}, but the server is of cluster {cluster}",
            directory.root().display(),
            self.cluster
        );
        Ok(())
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let brief = |error: toml::de::Error| anyhow::anyhow!("{}", error.message());
        let table: toml::Table = text.parse().map_err(brief)?;
        let version =
            table.get("version").and_then(toml::Value::as_integer).context("it has no `version`")?;
        ensure!(version == VERSION, "it is of version {version}, and this release reads version {VERSION}");
        let Stored { directory, cluster } = table.try_into().map_err(brief)?;
        let directory_id =
            u64::from_str_radix(&directory, 16).context("`directory` is not a hexadecimal id")?;
        Ok(Self { directory_id, cluster })
    }

    fn render(&self) -> String {
        let cluster = toml::Value::from(self.cluster.as_str());
        format!("version = {VERSION}\ndirectory = \"{:016x}\"\ncluster = {cluster}\n", self.directory_id)
    }

    fn save(&self, directory: &Directory) -> anyhow::Result<()> {
        let path = directory.identity();
        let temporary = path.with_extension("new");
        let write = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(PRIVATE).open(&temporary)?;
            file.write_all(self.render().as_bytes())?;
            file.sync_all()?;
            fs::rename(&temporary, &path)?;
            File::open(directory.root())?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = include_str!("../../tests/golden/identity-v1.toml");

    #[test]
    fn version_1_is_written_and_read_as_it_was_released() {
        let identity = Identity { directory_id: 0xf123_4567_89ab_cdef, cluster: "c0ffee".into() };
        assert_eq!(identity.render(), GOLDEN);
        assert_eq!(Identity::parse(GOLDEN).unwrap(), identity);
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        assert!(Identity::parse("version = 2").unwrap_err().to_string().contains("version 2"));
    }
}
