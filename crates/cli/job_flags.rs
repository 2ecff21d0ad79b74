//! A job as `run` and `submit` are given it: a file or a command, and flags that override the file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use allot_model::JobSpec;
pub use allot_model::file::parse_count;
use allot_model::file::{FieldFlags, JobDraft};
use anyhow::{Context, Result, anyhow, bail};

use crate::files;
use crate::show::shell_words;
use crate::upload::Uploader;

#[derive(clap::Args)]
pub struct JobFlags {
    /// A job file. Flags override what it says
    #[arg(value_name = "JOB.toml")]
    files: Vec<PathBuf>,
    /// The program and its arguments, passed through no shell. A program such as ./run.sh is shipped
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    fields: FieldFlags,
}

impl JobFlags {
    pub fn resolve(mut self, uploader: &mut Uploader) -> Result<JobSpec> {
        let files = std::mem::take(&mut self.files);
        let is_toml = |path: &Path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
        let hint = || {
            let words: Vec<_> = files.iter().map(|word| word.to_string_lossy()).collect();
            format!("to run a command, put -- before it: -- {}", shell_words(&words))
        };
        match (files.as_slice(), self.command.is_empty()) {
            ([], true) => bail!("nothing to run; give a job file, or a command after --"),
            ([], false) => uploader.resolve(JobDraft::default(), Path::new(""), self.into_draft()?),
            ([file, ..], false) => {
                bail!("give a job file ({}) or a command after --, not both", file.display())
            }
            ([file], true) if is_toml(file) => load_job(file, self.into_draft()?, uploader),
            ([file], true) => {
                load_job(file, self.into_draft()?, uploader).map_err(|error| anyhow!("{error:#}; {}", hint()))
            }
            ([file, ..], true) if is_toml(file) => bail!("give one job file at a time"),
            (_, true) => bail!("{}", hint()),
        }
    }

    fn into_draft(self) -> Result<JobDraft> {
        let text =
            |word: OsString| word.into_string().map_err(|word| anyhow!("argument {word:?} is not UTF-8"));
        let command: Vec<_> = self.command.into_iter().map(text).collect::<Result<_>>()?;
        let mut draft = JobDraft::from_flags(&self.fields)?;
        draft.common.command = (!command.is_empty()).then_some(command);
        draft.common.workdir = draft.common.workdir.as_deref().map(files::absolute).transpose()?;
        Ok(draft)
    }
}

pub fn load_job(path: &Path, flags: JobDraft, uploader: &mut Uploader) -> Result<JobSpec> {
    uploader
        .resolve(files::load(path, JobDraft::parse)?, path.parent().unwrap_or(path), flags)
        .with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use allot_model::Resource;
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        job: JobFlags,
    }

    fn resolve<const N: usize>(words: [impl Into<OsString>; N]) -> Result<JobSpec> {
        Line::try_parse_from(std::iter::once("run".into()).chain(words.map(Into::<OsString>::into)))?
            .job
            .resolve(&mut Uploader::default())
    }

    #[test]
    fn arguments_are_passed_on_exactly() {
        let spec =
            resolve(["--priority", "-3", "-e", "A=b=c,d", "--", "echo", "", "--", "--cpu", "$A *"]).unwrap();
        let launch = spec.groups[0].launch.clone().unwrap();
        assert_eq!(launch.command, ["echo", "", "--", "--cpu", "$A *"]);
        assert_eq!((spec.priority, launch.env["A"].as_str()), (-3, "b=c,d"));
    }

    #[test]
    fn flags_override_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("job.toml");
        std::fs::write(&path, "command = ['true']\ncount = 2\ncpu = 4\nworkdir = 'data'").unwrap();
        let group = resolve([path.to_str().unwrap(), "--cpu", "500m"]).unwrap().groups.remove(0);
        assert_eq!((group.count, group.request.get(&Resource::Cpu)), (2, 500));
        assert_eq!(group.launch.unwrap().workdir.as_deref(), dir.path().join("data").to_str());
    }

    #[test]
    fn a_command_without_dashes_gets_a_hint() {
        assert!(resolve(["echo", "a b"]).unwrap_err().to_string().ends_with("-- echo 'a b'"));
        assert!(resolve(["hostname"]).unwrap_err().to_string().ends_with("-- hostname"));
    }

    #[test]
    fn an_argument_that_is_not_text_is_refused_by_name() {
        let error = resolve(["--".into(), "cat".into(), OsString::from_vec(b"caf\xe9".into())]).unwrap_err();
        assert_eq!(error.to_string(), r#"argument "caf\xE9" is not UTF-8"#);
    }
}
