//! Gets a job's own `workdir` ready. It may be shared, and may hold the files of earlier jobs and attempts.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use allot_cache::archive::{self, Leftovers, Origin, Proceed};
use allot_model::StartFailure;

use super::copy::update;
use super::watchdog::{STALL, unless_stalled};
use super::{Earlier, Transfer};
use crate::account::{Account, RESERVED_UMASK, act_in};
use crate::protocol::Inputs;

const LEFTOVERS: &str = "leftovers";
/// A smaller difference from a file system's clock may be only the rounding of its times.
const NOTABLE_SKEW: Duration = Duration::from_millis(100);

impl Transfer {
    /// Puts the unpacked checkpoint back, and returns what the outputs match already.
    pub(super) async fn prepare_workdir(
        self: &Arc<Self>,
        workdir: &str,
        account: Option<Account>,
    ) -> Result<Leftovers, Inputs> {
        let this = self.clone();
        let path = Path::new(workdir).to_owned();
        let who = account.as_ref().map(|account| format!(" as {}", account.name)).unwrap_or_default();
        let is_reserved = account.as_ref().is_some_and(|account| account.is_reserved);
        let umask = if is_reserved { RESERVED_UMASK } else { 0 };
        let prepared = unless_stalled(
            || Some(STALL),
            move |proceed| {
                let has_checkpoint = this.earlier.checkpoint.is_some();
                let dir = if has_checkpoint { this.unpacked_checkpoint() } else { this.dir() };
                act_in(account.as_ref(), &dir, |dir| {
                    fs::metadata(path.join("."))?;
                    Ok(this.restore_and_survey(&path, has_checkpoint.then_some(dir), umask, proceed))
                })?
            },
        );
        match prepared.await {
            Ok(surveyed) => surveyed.map_err(|why| Inputs::Failed(StartFailure::BadInput, why)),
            Err(error) => {
                let why = format!("cannot enter the working directory {workdir:?}{who}: {error}");
                Err(Inputs::Failed(StartFailure::NoWorkdir, why))
            }
        }
    }

    fn restore_and_survey(
        &self,
        workdir: &Path,
        checkpoint: Option<&Path>,
        umask: u32,
        proceed: Proceed,
    ) -> Result<Leftovers, String> {
        if let Some(checkpoint) = checkpoint {
            let permit =
                |_: u64| if proceed() { Ok(()) } else { Err(io::Error::other(archive::Error::Abandoned)) };
            update(checkpoint, workdir, umask, &permit)
                .map_err(|error| format!("cannot use the checkpoint: {error}"))?;
        }
        if self.plan.outputs.is_empty() {
            return Ok(Leftovers::default());
        }
        let Earlier { job_started_at, resumes, .. } = self.earlier;
        let own_since = job_started_at.map(|time| by_clock_of(workdir, time));
        let origin = |name: &Path, changed: SystemTime| {
            if checkpoint.is_some_and(|tree| tree.join(name).symlink_metadata().is_ok()) {
                None
            } else if own_since.is_some_and(|since| changed >= since) {
                (!resumes).then_some(Origin::FailedAttempt)
            } else {
                Some(Origin::Other)
            }
        };
        Leftovers::find(workdir, &self.plan.outputs, origin, proceed).map_err(|error| {
            format!("cannot list the outputs that are in the working directory already: {error}")
        })
    }

    pub(super) fn store_leftovers(&self, leftovers: &Leftovers) -> io::Result<()> {
        if leftovers.is_empty() {
            Ok(())
        } else {
            fs::write(self.dir().join(LEFTOVERS), leftovers.to_bytes())
        }
    }

    pub(super) fn load_leftovers(&self) -> io::Result<Leftovers> {
        match fs::read(self.dir().join(LEFTOVERS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Leftovers::default()),
            bytes => Leftovers::from_bytes(&bytes?).ok_or_else(|| {
                io::Error::other("the list of the working directory's earlier files is damaged")
            }),
        }
    }
}

/// Converts a time to the clock of a folder's file system, which may be another machine's.
fn by_clock_of(folder: &Path, time: SystemTime) -> SystemTime {
    let before = SystemTime::now();
    let Ok(probe) = tempfile::tempfile_in(folder).and_then(|file| file.metadata()) else { return time };
    let seconds = probe.ctime().try_into().unwrap_or(0);
    let theirs = SystemTime::UNIX_EPOCH + Duration::new(seconds, probe.ctime_nsec().try_into().unwrap_or(0));
    match (theirs.duration_since(SystemTime::now()), before.duration_since(theirs)) {
        (Ok(ahead), _) if ahead >= NOTABLE_SKEW => time + ahead,
        (_, Ok(behind)) if behind >= NOTABLE_SKEW => time - behind,
        _ => time,
    }
}
