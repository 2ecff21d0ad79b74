//! One server's directory.
//!
//! ```text
//! lock            locked while a replica has the directory open
//! identity.toml   the server's id and name, and the cluster that it is bound to
//! cluster.key     the key by which servers without certificates prove themselves
//! proof-required  exists once the cluster can have no server of release 0.1
//! time.toml       the cluster time at which the server last ran
//! log/            sled: the entries, the vote, and the commit and purge points
//! log/watermark   how far sled is known to have been flushed
//! snapshot        the latest snapshot
//! *.tmp           unfinished files that will take one of those names; removed when the directory is opened
//! ```

mod applier;
mod disk;
mod files;
mod format;
mod identity;
mod keys;
mod log;
mod recovery;
mod saved_time;
mod snapshots;
mod state_machine;
mod tail;
#[cfg(test)]
mod tests;
mod watermark;
mod writer;

use std::sync::Arc;

use openraft::LogIdOptionExt;

pub use self::applier::Progress;
use self::disk::Disk;
pub use self::disk::explain_storage_panic;
use self::files::DirectoryLock;
pub use self::format::{decode_entry, encode_entry};
pub use self::identity::Identity;
pub use self::keys::Keys;
pub use self::log::Log;
pub use self::recovery::{Recovery, recover};
pub use self::saved_time::{Jump, SavedBoot, SavedStep, SavedTime};
pub use self::snapshots::{Snapshot, SnapshotFile, Snapshots};
pub use self::state_machine::StateMachineHandle;
use self::watermark::Watermark;
use crate::lifecycle::Lifecycle;
use crate::{Config, OpenError, ServerId, StateMachine};

/// An open directory whose parts agree with each other.
pub struct Store {
    pub identity: Arc<Identity>,
    pub keys: Arc<Keys>,
    pub log: Log,
    pub saved_time: Option<SavedTime>,
    pub snapshots: Arc<Snapshots>,
    pub state_machine: StateMachineHandle,
    lock: DirectoryLock,
}

impl Store {
    /// This blocks, because it reads and checks everything.
    pub fn open(
        config: &Config,
        machine: Box<dyn StateMachine>,
        lifecycle: &Lifecycle,
    ) -> Result<Self, OpenError> {
        let dir = &config.dir;
        Identity::refuse_agent_directory(dir)?;
        if !dir.is_dir() {
            files::create_private_dir(dir).map_err(OpenError::at(dir))?;
        }
        let lock = DirectoryLock::take(dir)?;
        let known = Identity::load(config)?;
        files::remove_staged(dir).map_err(OpenError::at(dir))?;
        let saved_time = SavedTime::load(dir)?;

        let log_dir = dir.join("log");
        if known.is_some() {
            ensure!(Disk::exists(&log_dir), OpenError::damaged(dir, "its log is missing"));
            ensure!(Watermark::exists(&log_dir), OpenError::damaged(&log_dir, "its watermark is missing"));
        }
        files::create_private_dir(&log_dir).map_err(OpenError::at(&log_dir))?;
        let disk = Disk::open(&log_dir).map_err(OpenError::at(&log_dir))?;
        let recovered = disk.recover()?;
        let snapshots = Arc::new(Snapshots::open(dir)?);
        let snapshot_end = snapshots.current().and_then(|snapshot| snapshot.meta.last_log_id);
        let problem = "its snapshot is missing, or older than the start of its log";
        ensure!(snapshot_end.next_index() >= recovered.purged.next_index(), OpenError::damaged(dir, problem));

        // A server that kept its id but forgot its votes could elect two leaders. So the log names its owner,
        // and the identity is written last.
        let identity = match known {
            Some(identity) if recovered.owner == Some(identity.id) => identity,
            Some(_) => return Err(OpenError::damaged(&log_dir, "it is not the log that this server wrote")),
            None if recovered.vote.is_some() || recovered.last.is_some() || snapshot_end.is_some() => {
                return Err(OpenError::damaged(dir, "it has a log but no identity.toml"));
            }
            None => {
                let id = ServerId(rand::random());
                disk.set_owner(id).and_then(|()| disk.sync()).map_err(OpenError::at(&log_dir))?;
                Identity::create(config, id)?
            }
        };

        let keys = Arc::new(Keys::open(dir, &identity)?);

        let state_machine =
            StateMachineHandle::start(machine, snapshots.clone(), lifecycle).map_err(OpenError::at(dir))?;
        let log = Log::start(disk, recovered, lifecycle).map_err(OpenError::at(&log_dir))?;
        Ok(Self { identity: Arc::new(identity), keys, log, saved_time, snapshots, state_machine, lock })
    }

    /// Stops the replica, and frees the directory once nothing can write to it any more.
    pub async fn close(self, lifecycle: &Lifecycle) {
        lifecycle.stop();
        self.log.close();
        self.state_machine.close();
        lifecycle.join().await;
        let Self { identity, keys, snapshots, lock, .. } = self;
        let release = move || {
            keys.close();
            identity.close();
            snapshots.close();
            drop(lock);
        };
        tokio::task::spawn_blocking(release).await.ok();
    }
}
