//! The file that says which server and cluster a directory belongs to. It is text, so that an operator can
//! read it too.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::files::{Staged, passes_checksum, with_checksum};
use super::format::damaged;
use crate::error::UnknownVersion;
use crate::lifecycle::stopped;
use crate::member::Binding;
use crate::{ClusterId, Config, OpenError, ServerId};

const FILE: &str = "identity.toml";
const VERSION: u32 = 1;

pub struct Identity {
    pub id: ServerId,
    pub(super) name: String,
    binding: OnceLock<Binding>,
    /// This is locked during a write. It is None once the directory is closed.
    dir: Mutex<Option<PathBuf>>,
}

#[derive(Deserialize)]
struct Envelope {
    format: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct IdentityV1 {
    format: u32,
    id: String,
    name: String,
    cluster: Option<BindingV1>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct BindingV1 {
    id: String,
    founders: Vec<String>,
}

impl Identity {
    /// An agent's directory has a file of the same name. This check writes nothing, so it can run before the
    /// directory is locked.
    pub fn refuse_agent_directory(dir: &Path) -> Result<(), OpenError> {
        let text = std::fs::read_to_string(dir.join(FILE)).unwrap_or_default();
        let table: toml::Table = text.parse().unwrap_or_default();
        let message =
            format!("{} is an agent's directory; give the server one of its own with --dir", dir.display());
        ensure!(!table.contains_key("directory") || table.contains_key("format"), OpenError::Config(message));
        Ok(())
    }

    /// Returns None if the directory has no identity yet.
    pub fn read(dir: &Path) -> Result<Option<Self>, OpenError> {
        let file = dir.join(FILE);
        let (id, name, binding) = match std::fs::read_to_string(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.and_then(|text| decode(&text)).map_err(OpenError::at(&file))?,
        };
        let binding = binding.map(OnceLock::from).unwrap_or_default();
        Ok(Some(Self { id, name, binding, dir: Mutex::new(Some(dir.to_owned())) }))
    }

    /// Like [`Self::read`], but also checks that the identity is of the server and the cluster that `config`
    /// expects.
    pub fn load(config: &Config) -> Result<Option<Self>, OpenError> {
        let Some(identity) = Self::read(&config.dir)? else { return Ok(None) };
        let path = config.dir.clone();
        // An unbound directory may be renamed, because no other server knows its name. Binding writes the
        // name again.
        if identity.name != config.name && identity.binding().is_some() {
            return Err(OpenError::OtherServer { path, found: identity.name, expected: config.name.clone() });
        }
        if let (Some(found), Some(expected)) = (identity.cluster(), config.cluster)
            && found != expected
        {
            return Err(OpenError::OtherCluster { path, found, expected });
        }
        Ok(Some(Self { name: config.name.clone(), ..identity }))
    }

    pub fn create(config: &Config, id: ServerId) -> Result<Self, OpenError> {
        let dir = Mutex::new(Some(config.dir.clone()));
        let identity = Self { id, name: config.name.clone(), binding: OnceLock::new(), dir };
        identity.write(&config.dir, None).map_err(OpenError::at(&config.dir))?;
        Ok(identity)
    }

    /// Writes a new identity for a recovered server, which is now the only initial member of its cluster.
    pub(super) fn rebind_after_recovery(self, id: ServerId, dir: &Path) -> io::Result<()> {
        let binding = self.cluster().map(|cluster| Binding { cluster, initial_members: vec![id] });
        Self { id, ..self }.write(dir, binding.as_ref())
    }

    pub fn binding(&self) -> Option<&Binding> {
        self.binding.get()
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.binding().map(|binding| binding.cluster)
    }

    /// Binds the directory unless it is bound already, and returns the binding that is in effect. This
    /// blocks.
    pub fn bind(&self, wanted: Binding) -> io::Result<Binding> {
        let dir = self.dir.lock();
        if self.binding().is_none() {
            self.write(dir.as_ref().ok_or_else(stopped)?, Some(&wanted))?;
        }
        Ok(self.binding.get_or_init(|| wanted).clone())
    }

    pub(super) fn close(&self) {
        self.dir.lock().take();
    }

    fn write(&self, dir: &Path, binding: Option<&Binding>) -> io::Result<()> {
        let mut staged = Staged::create(dir)?;
        staged.file.write_all(encode(self.id, &self.name, binding)?.as_bytes())?;
        staged.commit(FILE)
    }
}

pub(super) fn encode(id: ServerId, name: &str, binding: Option<&Binding>) -> io::Result<String> {
    let cluster = binding.map(|binding| BindingV1 {
        id: binding.cluster.to_string(),
        founders: binding.initial_members.iter().map(ServerId::to_string).collect(),
    });
    let stored = IdentityV1 { format: VERSION, id: id.to_string(), name: name.to_owned(), cluster };
    Ok(with_checksum(&toml::to_string(&stored).map_err(io::Error::other)?))
}

pub(super) fn decode(text: &str) -> io::Result<(ServerId, String, Option<Binding>)> {
    let Envelope { format } = toml::from_str(text).map_err(|error| damaged(error.message()))?;
    ensure!(format == VERSION, UnknownVersion(format).into());
    ensure!(passes_checksum(text), damaged("it fails its checksum"));
    let stored: IdentityV1 = toml::from_str(text).map_err(|error| damaged(error.message()))?;
    let binding = stored.cluster.map(|cluster| {
        let initial_members = cluster.founders.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        cluster.id.parse().map(|cluster| Binding { cluster, initial_members })
    });
    Ok((stored.id.parse().map_err(damaged)?, stored.name, binding.transpose().map_err(damaged)?))
}
