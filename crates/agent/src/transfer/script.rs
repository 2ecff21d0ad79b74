//! Runs the script of a job with a `workdir` as it was submitted, if the file has changed since.
//!
//! Scripts find their modules and helpers through their own path, so the submitted copy runs from beside the file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_cache::archive::Proceed;
use allot_model::{Input, InputKind, SCRIPT_FOLDER, StartFailure};

use super::Transfer;
use super::watchdog::{STALL, unless_stalled};
use crate::account::{Account, act_in};
use crate::protocol::Inputs;

/// This file has the script's path if a copy runs in its place, so that any later agent can remove the copy.
const CHANGED: &str = "changed-script";
/// This bounds the links that are made to the entries of the script's folder.
const MOST_NEIGHBOURS: usize = 10_000;

/// The argument of a command that names its script.
#[derive(Clone, Debug, PartialEq)]
pub struct Script {
    pub position: usize,
    pub path: String,
}

impl Script {
    /// Returns the first argument that has the name of a submitted script, and the input that is this script.
    pub fn find(command: &[String], inputs: &[Input]) -> Option<(Self, Input)> {
        inputs.iter().filter(|input| input.kind != InputKind::Archive).find_map(|input| {
            let name = Path::new(&input.name).strip_prefix(SCRIPT_FOLDER).ok()?.as_os_str();
            let position = command.iter().position(|word| Path::new(word).file_name() == Some(name))?;
            Some((Self { position, path: command[position].clone() }, input.clone()))
        })
    }
}

impl Transfer {
    /// Returns the argument that must replace the command's own, if any. The inputs must have been staged.
    pub(super) async fn place_script(
        self: &Arc<Self>,
        account: Option<Account>,
    ) -> Result<Option<Script>, Inputs> {
        let Some(((script, input), workdir)) = self.plan.script.clone().zip(self.plan.workdir.clone()) else {
            return Ok(None);
        };
        let this = self.clone();
        let Script { position, path } = script;
        let named = format!("{path:?} in the working directory {workdir:?}");
        let place = move |proceed: Proceed| {
            let copy = this.copy_if_changed(Path::new(&workdir), &path, &input, account.as_ref(), proceed)?;
            Ok(copy.map(|copy| Script { position, path: copy.to_string_lossy().into() }))
        };
        let placed = unless_stalled(|| Some(STALL), place).await;
        placed
            .map_err(|error| Inputs::Failed(StartFailure::NoWorkdir, format!("cannot use {named}: {error}")))
    }

    fn copy_if_changed(
        &self,
        workdir: &Path,
        script: &str,
        input: &Input,
        account: Option<&Account>,
        proceed: Proceed,
    ) -> io::Result<Option<PathBuf>> {
        let staged = self.shared.directory.staged(self.id);
        let submitted = fs::read(staged.join(&input.name))?;
        let current = workdir.join(script);
        let is_unchanged = |_: &Path| {
            current.metadata().is_ok_and(|found| found.is_file() && found.len() == submitted.len() as u64)
                && fs::read(&current).is_ok_and(|bytes| bytes == submitted)
        };
        if act_in(account, &staged, is_unchanged)? || !proceed() {
            return Ok(None);
        }
        fs::write(self.dir().join(CHANGED), script)?;
        act_in(account, &staged.join(SCRIPT_FOLDER), |own_folder| {
            let hidden = self.hidden_copy_of(script);
            let mode = if input.kind == InputKind::Executable { 0o700 } else { 0o600 };
            let created = File::options().write(true).create_new(true).mode(mode).open(workdir.join(&hidden));
            if created.and_then(|mut file| file.write_all(&submitted)).is_ok() {
                return Some(hidden);
            }
            // The task cannot write to the script's folder, so it runs its input, among links to the neighbours.
            let neighbours = current.parent().and_then(|folder| fs::read_dir(folder).ok());
            for entry in
                neighbours.into_iter().flatten().flatten().take(MOST_NEIGHBOURS).take_while(|_| proceed())
            {
                let _ = symlink(entry.path(), own_folder.join(entry.file_name()));
            }
            Some(self.shared.directory.work(self.id).join(&input.name))
        })
    }

    /// The name ends as the script's does, since some interpreters go by the extension.
    fn hidden_copy_of(&self, script: &str) -> PathBuf {
        let name = Path::new(script).file_name().unwrap_or_default().to_string_lossy();
        Path::new(script).with_file_name(format!(".allot-{}-{name}", self.id))
    }

    /// Removes the copy of a changed script, if there is one, and returns the script's path.
    pub(super) async fn remove_script_copy(self: &Arc<Self>) -> Option<String> {
        let has_script =
            self.plan.inputs.iter().any(|input| Path::new(&input.name).starts_with(SCRIPT_FOLDER));
        let workdir = PathBuf::from(self.plan.workdir.as_ref().filter(|_| has_script)?);
        let this = self.clone();
        let remove = move |_: Proceed| {
            let script = fs::read_to_string(this.dir().join(CHANGED))?;
            fs::remove_file(this.dir().join(CHANGED))?;
            let account = this.plan.account().map_err(io::Error::other)?;
            let copy = workdir.join(this.hidden_copy_of(&script));
            let _ = act_in(account.as_ref(), &this.dir(), |_| fs::remove_file(copy));
            Ok(script)
        };
        unless_stalled(|| Some(STALL), remove).await.ok()
    }
}
