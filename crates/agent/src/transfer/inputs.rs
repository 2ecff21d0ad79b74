//! Puts an attempt's inputs in a staging directory, which the keeper renames to the working directory at the start.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allot_model::StartFailure;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use walkdir::WalkDir;

use super::{Pins, Prepared, Transfer};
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
/// A copy that is no longer wanted stops within this many bytes.
const COPY_STEP: u64 = 64 << 20;

fn is_large(item: &Item) -> bool {
    item.bytes > SMALL_BYTES || item.entries > SMALL_ENTRIES
}

fn failure(what: &str, error: Error) -> Inputs {
    match error {
        // An invalid name is the task's fault, and a task must not be able to make the node look faulty.
        Error::Disk(why) if why.kind() != io::ErrorKind::InvalidFilename => {
            Inputs::Failed(StartFailure::NodeFault, format!("cannot store {what}: {why}"))
        }
        why => Inputs::Failed(StartFailure::BadInput, format!("cannot use {what}: {why}")),
    }
}

impl Transfer {
    /// If this is cancelled, `writing` stays locked until nothing more is written.
    pub(super) async fn prepare(self: &Arc<Self>, pins: &Pins, writing: &Arc<Mutex<()>>) -> Prepared {
        let this = self.clone();
        match blocking(move || this.plan.account()).await {
            Ok(owner) if self.plan.inputs.is_empty() && self.plan.outputs.is_empty() => {
                Prepared { inputs: Inputs::None, owner }
            }
            Ok(owner) => Prepared { inputs: self.stage(pins, writing, owner.clone()).await, owner },
            Err(error) => Inputs::Failed(StartFailure::NoAccount, format!("{error:#}")).into(),
        }
    }

    async fn stage(
        self: &Arc<Self>,
        pins: &Pins,
        writing: &Arc<Mutex<()>>,
        account: Option<Account>,
    ) -> Inputs {
        const ALL: &str = "the task's files";
        let fetches = self.plan.inputs.iter().map(|input| async move {
            let item = pins[&input.digest].get(input.kind).await;
            item.map_err(|error| failure(&format!("{:?}", input.name), error))
        });
        let items = match try_join_all(fetches).await {
            Ok(items) => items,
            Err(failed) => return failed,
        };
        let distinct: BTreeSet<_> = items.iter().map(|item| (&item.path, item.bytes)).collect();
        if let Err(error) = self.shared.cache.admit(distinct.iter().map(|(_, bytes)| bytes).sum()) {
            return failure(ALL, error);
        }

        let has_large = items.iter().any(is_large);
        let may_mount = self.shared.may_mount.load(Ordering::Relaxed);
        let _permit =
            if has_large && !may_mount { self.shared.large_copies.acquire().await.ok() } else { None };
        let guard = writing.clone().lock_owned().await;
        let still_wanted = Arc::new(());
        let wanted = Arc::downgrade(&still_wanted);
        let staged = self.run_blocking(move |this| {
            let _guard = guard;
            let staged = this.shared.directory.staged(this.id);
            remove::any(&this.dir())?;
            DirBuilder::new().recursive(true).mode(0o700).create(&staged)?;
            this.plan.save(&this.dir())?;
            let mut mounts = Vec::new();
            for (input, item) in this.plan.inputs.iter().zip(items) {
                let place = staged.join(&input.name);
                place.parent().map_or(Ok(()), fs::create_dir_all)?;
                if !may_mount || !is_large(&item) {
                    copy(&item.path, &place, &|| wanted.strong_count() > 0)?;
                    continue;
                }
                if item.path.is_dir() {
                    DirBuilder::new().mode(MOUNT_POINT_MODE).create(place)?;
                } else {
                    File::options().write(true).create_new(true).mode(MOUNT_POINT_MODE).open(place)?;
                }
                mounts.push((item.path, input.name.clone()));
            }
            if let Some(account) = account {
                // The staging directory itself stays the agent's, so no process of the account can interfere here.
                for entry in WalkDir::new(staged).min_depth(1) {
                    account.chown(entry?.path())?;
                }
            }
            Ok(mounts)
        });
        match staged.await {
            Ok(mounts) => Inputs::Staged { mounts },
            Err(error) => failure(ALL, error.into()),
        }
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

/// Copies a file or a tree.
fn copy(from: &Path, to: &Path, wanted: &dyn Fn() -> bool) -> io::Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let mut target = to.to_owned();
        target.extend(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        if entry.file_type().is_dir() {
            fs::create_dir(target)?;
        } else if entry.file_type().is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
        } else {
            copy_file(entry.path(), &target, wanted)?;
        }
    }
    Ok(())
}

/// The kernel does the copying, and shares the blocks where the file system can.
fn copy_file(from: &Path, to: &Path, wanted: &dyn Fn() -> bool) -> io::Result<()> {
    let from = File::open(from)?;
    let found = from.metadata()?;
    let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
    let mut to = File::options().write(true).create_new(true).mode(mode).open(to)?;
    while wanted() {
        if io::copy(&mut (&from).take(COPY_STEP), &mut to)? < COPY_STEP {
            return to.set_modified(found.modified()?);
        }
    }
    Err(io::Error::other("it is no longer wanted"))
}
