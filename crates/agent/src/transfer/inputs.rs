//! Puts an attempt's inputs in a staging directory, which the keeper renames to the working directory at the start.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allot_model::StartFailure;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use walkdir::WalkDir;

use super::copy::copy;
use super::{Pins, Prepared, Transfer, pwd};
use crate::account::{Account, act_in};
use crate::blocking::blocking;
use crate::cache::{Error, Item};
use crate::protocol::Inputs;
use crate::remove::{self, discard};

/// An input within these limits is always copied, which is quick and lets the task change or move it.
const SMALL_BYTES: u64 = 8 << 20;
const SMALL_ENTRIES: u64 = 1000;
/// This mode distinguishes a mount point from a copy, since the agent does not see the keeper's mounts.
const MOUNT_POINT_MODE: u32 = 0;
const ALL: &str = "the task's files";
const CHECKPOINT: &str = "the checkpoint";

fn is_large(item: &Item) -> bool {
    item.bytes > SMALL_BYTES || item.entries > SMALL_ENTRIES
}

/// Paths in the cache, each with the name of its mount point.
type Mounts = Vec<(PathBuf, String)>;

impl Transfer {
    /// If this is cancelled, `writing` stays locked until nothing more is written to the transfer's directory.
    pub(super) async fn prepare(self: &Arc<Self>, pins: &Pins, writing: &Arc<Mutex<()>>) -> Prepared {
        let this = self.clone();
        let look_up = move || {
            let account = this.plan.account()?;
            account.map(|account| this.shared.accounts.check(account)).transpose()
        };
        let owner = match blocking(look_up).await {
            Ok(owner) => owner,
            Err(error) => return Inputs::Failed(StartFailure::NoAccount, format!("{error:#}")).into(),
        };
        let staged = async {
            if self.plan.inputs.is_empty() && !self.plan.saves_files() {
                return Ok((Inputs::None, None));
            }
            let mounts = self.stage(pins, writing, owner.clone()).await?;
            Ok::<_, Inputs>((Inputs::Staged { mounts }, self.place_script(owner.clone()).await?))
        };
        let (inputs, script) = staged.await.unwrap_or_else(|failed| (failed, None));
        let pwd = pwd::resolve(self.plan.workdir.as_deref(), owner.clone()).await;
        Prepared { inputs, owner, script, pwd }
    }

    fn failure(&self, what: &str, error: Error) -> Inputs {
        match self.shared.cache.blame(error) {
            // An invalid name is the task's fault, and a task must not be able to make the node look faulty.
            Error::Disk(why) if why.kind() != io::ErrorKind::InvalidFilename => {
                Inputs::Failed(StartFailure::NodeFault, format!("cannot store {what}: {why}"))
            }
            why => Inputs::Failed(StartFailure::BadInput, format!("cannot use {what}: {why}")),
        }
    }

    async fn stage(
        self: &Arc<Self>,
        pins: &Pins,
        writing: &Arc<Mutex<()>>,
        account: Option<Account>,
    ) -> Result<Mounts, Inputs> {
        let fetches = self.plan.inputs.iter().map(|input| async move {
            let item = pins[&input.digest].get(input.kind).await;
            item.map_err(|error| self.failure(&format!("{:?}", input.name), error))
        });
        let items = try_join_all(fetches).await?;
        let distinct: BTreeSet<_> = items.iter().map(|item| (&item.path, item.bytes)).collect();
        let bytes = distinct.iter().map(|(_, bytes)| bytes).sum();
        self.shared.cache.admit(bytes).map_err(|error| self.failure(ALL, error))?;
        if let Some(digest) = self.earlier.checkpoint {
            let downloaded = self.download_checkpoint(digest, account.as_ref(), writing).await;
            downloaded.map_err(|error| self.failure(CHECKPOINT, error))?;
        }

        let may_mount = self.shared.may_mount.load(Ordering::Relaxed);
        let mounted: Vec<_> = (self.plan.inputs.iter().zip(&items))
            .map(|(input, item)| may_mount && is_large(item) && !self.is_checkpointed(&input.name))
            .collect();
        let copies_much = items.iter().zip(&mounted).any(|(item, is_mounted)| is_large(item) && !is_mounted);
        let permit = if copies_much { self.shared.large_copies.acquire().await.ok() } else { None };
        let guard = writing.clone().lock_owned().await;
        let still_wanted = Arc::new(());
        let wanted = Arc::downgrade(&still_wanted);
        let owner = account.clone();
        let staged = self.run_blocking(move |this| {
            let _guard = guard;
            let items = items.into_iter().zip(mounted).collect();
            let staged = this.fill_staging(items, owner.as_ref(), &|| wanted.strong_count() > 0);
            Ok(staged.map_err(|(what, error)| {
                // The keeper needs space to say why the attempt failed.
                discard(&this.dir());
                this.failure(what, error)
            }))
        });
        let mounts = staged.await.map_err(|error| self.failure(ALL, error.into()))??;
        drop(permit);

        let leftovers = match &self.plan.workdir {
            Some(workdir) if self.plan.saves_files() => self.prepare_workdir(workdir, account).await?,
            _ => return Ok(mounts),
        };
        let guard = writing.clone().lock_owned().await;
        let stored = self.run_blocking(move |this| {
            let _guard = guard;
            discard(&this.unpacking_dir());
            this.store_leftovers(&leftovers)
        });
        stored.await.map(|()| mounts).map_err(|error| self.failure(ALL, error.into()))
    }

    /// `items` says for each input whether it is to be mounted. An error comes with what it is about. Blocks.
    fn fill_staging(
        &self,
        items: Vec<(Item, bool)>,
        account: Option<&Account>,
        wanted: &dyn Fn() -> bool,
    ) -> Result<Mounts, (&'static str, Error)> {
        let staged = self.shared.directory.staged(self.id);
        let mounts = self.place_inputs(&staged, items, wanted).map_err(|error| (ALL, Error::Disk(error)))?;
        if self.earlier.checkpoint.is_some() && self.plan.workdir.is_none() {
            self.stage_checkpoint().map_err(|error| (CHECKPOINT, error))?;
        }
        if let Some(account) = account {
            // The staging directory itself stays the agent's, so no process of the account can interfere here.
            let mut entries = WalkDir::new(staged).min_depth(1).into_iter();
            entries
                .try_for_each(|entry| account.chown(entry?.path()))
                .map_err(|error| (ALL, Error::Disk(error)))?;
        }
        Ok(mounts)
    }

    fn place_inputs(
        &self,
        staged: &Path,
        items: Vec<(Item, bool)>,
        wanted: &dyn Fn() -> bool,
    ) -> io::Result<Mounts> {
        remove::any(staged)?;
        DirBuilder::new().recursive(true).mode(0o700).create(staged)?;
        self.plan.save(&self.dir())?;
        let permit = |bytes: u64| {
            if wanted() {
                self.shared.cache.make_room(bytes)
            } else {
                Err(io::Error::other("it is no longer wanted"))
            }
        };
        let mut mounts = Vec::new();
        for (input, (item, is_mounted)) in self.plan.inputs.iter().zip(items) {
            let place = staged.join(&input.name);
            place.parent().map_or(Ok(()), fs::create_dir_all)?;
            if !is_mounted {
                copy(&item.path, &place, &permit)?;
                continue;
            }
            if item.path.is_dir() {
                DirBuilder::new().mode(MOUNT_POINT_MODE).create(place)?;
            } else {
                File::options().write(true).create_new(true).mode(MOUNT_POINT_MODE).open(place)?;
            }
            mounts.push((item.path, input.name.clone()));
        }
        Ok(mounts)
    }

    /// Removes the inputs from the working directory of an attempt that has ended. Blocks.
    pub(super) fn remove_inputs(&self, only_mounted: bool) {
        let remove = |work: &Path| {
            for name in self.plan.inputs.iter().map(|input| Path::new(&input.name)) {
                let parents =
                    || name.ancestors().skip(1).filter(|it| *it != Path::new("")).map(|it| work.join(it));
                let path = work.join(name);
                // The task may have replaced a parent directory with a link.
                let is_safe = !parents().chain([work.into()]).any(|parent| parent.is_symlink());
                let is_mount_point =
                    || path.symlink_metadata().is_ok_and(|found| found.mode() & 0o777 == MOUNT_POINT_MODE);
                if is_safe && (!only_mounted || is_mount_point()) {
                    // A mount point is empty, and its mode forbids opening it.
                    fs::remove_dir(&path).unwrap_or_else(|_| discard(&path));
                    let _ = parents().try_for_each(fs::remove_dir);
                }
            }
        };
        if let Some(Ok(account)) = (!self.plan.inputs.is_empty()).then(|| self.plan.account()) {
            let _ = act_in(account.as_ref(), &self.shared.directory.work(self.id), remove);
        }
        if !only_mounted {
            self.shared.directory.mark_ended(self.id);
        }
    }
}
