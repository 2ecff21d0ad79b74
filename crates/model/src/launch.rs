//! What a task runs: its command, environment, inputs and outputs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format::Since;
use crate::name::require;
use crate::sweep::{INDEX, fill};
use crate::{Digest, Input, Invalid, Sweep, Values, check_text, inner_path};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The program and its arguments, passed through no shell.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// An absolute path. None gives each attempt a new directory.
    pub workdir: Option<String>,
    /// Whether the submitter reads the output live. If so, a task that gets ahead of the reader waits for it.
    pub attached: bool,
    /// The inputs, sorted by name. They go in the attempt's own directory, even if there is a `workdir`.
    pub inputs: Vec<Input>,
    /// Paths or globs, relative to the directory in which the task runs. The files that they match are kept.
    pub outputs: Vec<String>,
    /// In a sweep, `command` and `outputs` are templates.
    pub sweep: Option<Sweep>,
    /// Paths or globs like `outputs`. They are saved whenever an attempt ends, and put back before the next.
    #[serde(with = "Since::<2>")]
    pub checkpoints: Vec<String>,
}

impl Launch {
    /// What one task of a sweep runs. A value is inserted escape_glob: it is not a template, a shell word or a
    /// glob.
    pub fn for_task(&self, index: u32, values: &Values) -> Self {
        let value_of = |name: &str| {
            if name.eq_ignore_ascii_case(INDEX) {
                return Some(index.to_string());
            }
            values.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value.clone())
        };
        let escape_glob = |value: String| {
            value.chars().map(|c| if "*?[]".contains(c) { format!("[{c}]") } else { c.into() }).collect()
        };
        // A path that would leave the task's directory is not filled in, and so matches nothing.
        let output = |path: &String| {
            inner_path("", &fill(path, |name| value_of(name).map(escape_glob)))
                .unwrap_or_else(|_| path.clone())
        };
        let variables = values
            .iter()
            .map(|(name, value)| (format!("ALLOT_PARAM_{}", name.to_ascii_uppercase()), value.clone()));
        Self {
            command: self.command.iter().map(|word| fill(word, value_of)).collect(),
            outputs: self.outputs.iter().map(output).collect(),
            env: self.env.clone().into_iter().chain(variables).collect(),
            workdir: self.workdir.clone(),
            attached: self.attached,
            inputs: self.inputs.clone(),
            sweep: None,
            checkpoints: self.checkpoints.iter().map(output).collect(),
        }
    }

    fn texts(&self) -> impl Iterator<Item = &String> {
        self.command
            .iter()
            .chain(self.env.keys())
            .chain(self.env.values())
            .chain(&self.workdir)
            .chain(self.sweep.iter().flat_map(Sweep::texts))
    }

    /// The size as `execve` counts it, with a pointer for each string, so that empty strings are not free.
    pub(crate) fn bytes(&self) -> usize {
        let inputs = self.inputs.iter().map(|input| input.name.len() + size_of::<Digest>());
        self.texts()
            .chain(&self.outputs)
            .chain(&self.checkpoints)
            .map(String::len)
            .chain(inputs)
            .map(|bytes| bytes + 8)
            .sum()
    }

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        require!(self.command.first().is_some_and(|program| !program.is_empty()), "the command is empty");
        require!(
            !self.texts().any(|text| text.contains('\0')),
            "the command or environment has a NUL character"
        );
        self.env.keys().try_for_each(|name| check_variable(name))?;
        self.sweep.iter().try_for_each(|sweep| sweep.check(self.command.iter().chain(&self.outputs)))?;
        if let Some(workdir) = &self.workdir {
            require!(workdir.starts_with('/'), "workdir {workdir:?} is not an absolute path");
        }
        Ok(())
    }
}

pub(crate) fn check_variable(name: &str) -> Result<(), Invalid> {
    check_text("a variable's name", name)?;
    require!(!name.contains('='), "variable {name:?} has = in its name");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_in_braces_is_filled() {
        let cases = [
            ("--lr={lr},{LR}{index}", "--lr={index} *,{index} *7"),
            ("{{lr}} {{print}} {{{lr}}}", "{lr} {print} {{lr}}"),
            ("${lr} {print $1} {} {a,b} {1} {", "${lr} {print $1} {} {a,b} {1} {"),
            (r#"{"a":{"b":{index}}}"#, r#"{"a":{"b":7}}"#),
        ];
        let outputs = ["m-{lr}", "{up}/x"].map(String::from).into();
        let launch = Launch {
            command: cases.iter().map(|(template, _)| (*template).into()).collect(),
            outputs,
            ..Launch::default()
        };
        let own = launch.for_task(7, &[("lr".into(), "{index} *".into()), ("up".into(), "..".into())].into());
        assert_eq!(own.command, cases.map(|(_, filled)| filled));
        assert_eq!(
            (own.outputs, own.env["ALLOT_PARAM_UP"].as_str()),
            (vec!["m-{index} [*]".into(), "{up}/x".into()], "..")
        );
    }
}
