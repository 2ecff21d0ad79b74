//! The key by which servers without certificates prove themselves to each other.
//!
//! Every directory starts with a key of its own, and takes its cluster's when it is bound. The key is in no log
//! entry and no snapshot, so it is in no backup.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use allot_tls::{ClusterKey, SigningKey};
use parking_lot::Mutex;

use super::files::Staged;
use super::format::damaged;
use super::identity::Identity;
use crate::OpenError;
use crate::lifecycle::stopped;
use crate::member::{Binding, KeyTerms};

const KEY_FILE: &str = "cluster.key";
/// A bound directory lacks this empty file while its cluster may have servers of release 0.1, which cannot prove
/// themselves. The key's own file cannot say so, because an operator may copy it here before the upgrade.
const PROOF_FILE: &str = "proof-required";

pub struct Keys {
    at_start: ClusterKey,
    current: Mutex<ClusterKey>,
    /// Whether peers may connect without proof.
    pub has_old_peers: Arc<AtomicBool>,
    proof_file: PathBuf,
    /// This is locked during a write. It is None once the directory is closed.
    dir: Mutex<Option<PathBuf>>,
}

impl Keys {
    pub fn open(dir: &Path, identity: &Identity) -> Result<Self, OpenError> {
        let file = dir.join(KEY_FILE);
        let key = match fs::read_to_string(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => create(dir),
            text => text.and_then(|text| ClusterKey::from_pem(&text).map_err(damaged)),
        };
        let key = key.map_err(OpenError::at(&file))?;
        // An operator may have copied the file here. If it is another user's, its mode is that user's to choose.
        fs::set_permissions(&file, Permissions::from_mode(0o600)).ok();
        let proof_file = dir.join(PROOF_FILE);
        Ok(Self {
            at_start: key.clone(),
            current: Mutex::new(key),
            has_old_peers: Arc::new(AtomicBool::new(identity.binding().is_some() && !proof_file.exists())),
            proof_file,
            dir: Mutex::new(Some(dir.to_owned())),
        })
    }

    pub fn current(&self) -> ClusterKey {
        self.current.lock().clone()
    }

    /// A bootstrap may replace the key, and must be safe to repeat with a proof by the earlier one.
    pub fn signing_keys(&self) -> [SigningKey; 2] {
        [self.at_start.signing_key().clone(), self.current().signing_key().clone()]
    }

    pub fn has_old_peers(&self) -> bool {
        self.has_old_peers.load(Ordering::SeqCst)
    }

    /// Ends every connection that was made without proof, and accepts no more.
    pub fn require_proof(&self) {
        if self.has_old_peers() && self.has_old_peers.swap(false, Ordering::SeqCst) {
            // If the file is lost, this is called again at the next start.
            fs::write(&self.proof_file, "").ok();
        }
    }

    /// Binds the directory unless it is bound already, and returns the binding that is in effect. If that is the
    /// wanted one, the directory takes the key. This blocks.
    pub fn bind(&self, identity: &Identity, wanted: Binding, terms: KeyTerms) -> io::Result<Binding> {
        let dir = self.dir.lock();
        let dir = dir.as_ref().ok_or_else(stopped)?;
        if identity.binding().is_none() {
            if terms.has_old_peers {
                // An earlier binding may have been interrupted after writing the file.
                fs::remove_file(&self.proof_file).ok();
            } else {
                write(dir, PROOF_FILE, "")?;
            }
            self.has_old_peers.store(terms.has_old_peers, Ordering::SeqCst);
        }
        let actual = identity.bind(wanted.clone())?;
        if let Some(key) = terms.key.filter(|key| actual == wanted && key.pem() != self.current().pem()) {
            write(dir, KEY_FILE, key.pem())?;
            *self.current.lock() = key;
        }
        Ok(actual)
    }

    pub(super) fn close(&self) {
        self.dir.lock().take();
    }
}

fn create(dir: &Path) -> io::Result<ClusterKey> {
    let key = ClusterKey::generate().map_err(io::Error::other)?;
    write(dir, KEY_FILE, key.pem()).map(|()| key)
}

fn write(dir: &Path, name: &str, text: &str) -> io::Result<()> {
    let mut staged = Staged::create(dir)?;
    staged.file.write_all(text.as_bytes())?;
    staged.commit(name)
}
