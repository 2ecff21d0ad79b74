//! The stored list of an attempt's inputs, outputs and checkpoints.

use std::path::Path;
use std::{fs, io};

use allot_api::proto;
use allot_model::format::Since;
use allot_model::{Input, Invalid, format, inner_path};
use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Script;
use crate::account::Account;
use crate::{previous_release, records};

const PLAN: &str = "plan";
/// The extension of a file with a version and a checksum. Release 0.1 wrote plain bincode, with no extension.
const CHECKED: &str = "checked";
const MAGIC: &[u8] = b"allot-transfer\n";

/// A stored format, like every type in it. Change it only by the rules of [`allot_model::format`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
    pub workdir: Option<String>,
    runs_as: RunsAs,
    #[serde(with = "Since::<2>")]
    pub checkpoints: Vec<String>,
    /// Why the stored plan could not be read. The attempt's outputs are then unknown, so it must not succeed.
    #[serde(skip)]
    pub read_error: Option<String>,
    /// Only the agent that prepares the attempt needs this.
    #[serde(skip)]
    pub script: Option<(Script, Input)>,
}

/// The plan records the account, since the next agent may be configured differently.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RunsAs {
    #[default]
    Agent,
    TaskUser(Account),
    Owner(String),
}

impl Plan {
    pub fn new(launch: proto::Launch, runs_as: RunsAs) -> Result<Self, Invalid> {
        let input = |input| {
            let input = Input::try_from(input)?;
            Ok(Input { name: inner_path("the name", &input.name)?, ..input })
        };
        let inputs = launch.inputs.into_iter().map(input).collect::<Result<Vec<_>, Invalid>>()?;
        let script = Script::find(&launch.command, &inputs);
        let proto::Launch { outputs, workdir, checkpoints, .. } = launch;
        Ok(Self { inputs, outputs, workdir, runs_as, checkpoints, read_error: None, script })
    }

    pub fn unreadable(why: String) -> Self {
        Self { read_error: Some(why), ..Self::default() }
    }

    /// Whether the attempt may have files to save when it ends.
    pub fn saves_files(&self) -> bool {
        !self.outputs.is_empty() || !self.checkpoints.is_empty() || self.read_error.is_some()
    }

    /// Returns an empty plan with a `read_error` if the file is missing or damaged.
    pub fn load(dir: &Path) -> Self {
        read_file(&dir.join(PLAN)).unwrap_or_else(|error| Self::unreadable(format!("{error:#}")))
    }

    pub fn save(&self, dir: &Path) -> io::Result<()> {
        write_file(&dir.join(PLAN), self)
    }

    /// Looks up the task's account, which blocks. None means the agent's own account.
    pub fn account(&self) -> anyhow::Result<Option<Account>> {
        match &self.runs_as {
            RunsAs::Agent => Ok(None),
            RunsAs::TaskUser(account) => Ok(Some(account.clone())),
            RunsAs::Owner(name) => Account::of_job_owner(name).map(Some),
        }
    }
}

pub fn write_file(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let (_, bytes) = records::encode_file(MAGIC, &[value])?;
    fs::write(path.with_extension(CHECKED), bytes)?;
    previous_release::write_unchecked_copy(path, value)
}

pub fn read_file<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    match fs::read(path.with_extension(CHECKED)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(records::decode(format::FIRST, &fs::read(path)?)?)
        }
        bytes => records::decode_file(MAGIC, &bytes?)?.and_then(|mut all| all.pop()).context("it is damaged"),
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{Digest, InputKind};

    use super::*;

    fn plan() -> Plan {
        Plan {
            inputs: vec![Input { digest: Digest([7; 32]), name: "in".into(), kind: InputKind::Archive }],
            outputs: vec!["out".into()],
            workdir: Some("/w".into()),
            runs_as: RunsAs::Owner("ana".into()),
            checkpoints: Vec::new(),
            read_error: None,
            script: None,
        }
    }

    /// The bytes of [`plan`] in the format of release 0.1.
    fn version_1() -> Vec<u8> {
        [&[1][..], &[7; 32], b"\x02in\x02", b"\x01\x03out", b"\x01\x02/w", b"\x02\x03ana"].concat()
    }

    #[test]
    fn a_plan_of_release_0_1_opens() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("plan"), version_1()).unwrap();
        assert_eq!(Plan::load(dir.path()), plan());
    }

    #[test]
    fn a_saved_plan_is_readable_by_this_release_and_by_the_previous_one() {
        let dir = tempfile::tempdir().unwrap();
        plan().save(dir.path()).unwrap();
        assert_eq!(Plan::load(dir.path()), plan());
        assert_eq!(fs::read(dir.path().join("plan")).unwrap(), version_1());
    }

    #[test]
    fn a_missing_truncated_or_changed_plan_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        assert!(Plan::load(dir.path()).read_error.is_some());
        plan().save(dir.path()).unwrap();
        let path = dir.path().join("plan.checked");
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 0x40;
            for damaged in [&changed[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert!(Plan::load(dir.path()).read_error.is_some(), "byte {at}");
            }
        }
    }
}
