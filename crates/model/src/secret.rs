//! Secrets: values that a user stores once, and that their tasks get as variables.

use schemars::JsonSchema;
use serde::Serialize;

use crate::name::{at_most, require};
use crate::{Invalid, JobSpec, Launch, Name, Timestamp, check_text, limits};

/// Besides those that begin with `ALLOT_`, the variables that a node gives its tasks.
const SET_BY_ALLOT: [&str; 11] = [
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HOME",
    "LANG",
    "LC_ALL",
    "LOGNAME",
    "PATH",
    "PWD",
    "TMPDIR",
    "TZ",
    "USER",
];

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct SecretView {
    pub name: Name,
    pub user: Name,
    pub set_at: Timestamp,
    /// False if the servers lack the key that it was encrypted with.
    pub available: bool,
}

pub fn check_secret_name(name: &str) -> Result<(), Invalid> {
    // What follows the sign is probably the value, so no message may quote it.
    require!(
        !name.contains('='),
        "a secret's name has no =; its value goes to the standard input of `allot secret set NAME`"
    );
    check_text("the secret's name", name)?;
    require!(
        name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !name.starts_with(|c: char| c.is_ascii_digit()),
        "secret {name:?} must be named like a variable: letters, digits and _, and no digit first"
    );
    require!(
        !name.starts_with("ALLOT_") && !SET_BY_ALLOT.contains(&name),
        "the variable {name} is reserved for Allot to set; give the secret another name"
    );
    Ok(())
}

pub fn check_secret_value(value: &[u8]) -> Result<(), Invalid> {
    require!(!value.is_empty(), "the secret's value is empty");
    require!(
        value.len() <= limits::SECRET_BYTES,
        "the secret's value is larger than the limit of {} KiB",
        limits::SECRET_BYTES >> 10
    );
    require!(
        !value.contains(&0),
        "the secret's value has a NUL byte, which no variable can hold; encode it, as with `base64`"
    );
    Ok(())
}

impl Launch {
    pub(crate) fn check_secrets(&self) -> Result<(), Invalid> {
        at_most(self.secrets.len(), limits::SECRETS_PER_USER, "secrets")?;
        for name in &self.secrets {
            check_secret_name(name)?;
            require!(!self.env.contains_key(name), "{name} is both a secret and in `env`; give it only once");
        }
        Ok(())
    }
}

impl JobSpec {
    /// The names of the owner's secrets that the tasks get. A name comes once for each group that has it.
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.groups.iter().flat_map(|group| &group.launch).flat_map(|launch| &launch.secrets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_variable_that_allot_does_not_set() {
        for name in ["HF_TOKEN", "_x", "path", "A1"] {
            assert_eq!(check_secret_name(name), Ok(()));
        }
        for name in ["", "1A", "A-B", "A B", "É", "{index}", "PATH", "ALLOT_NODE", &"A".repeat(256)] {
            assert!(check_secret_name(name).is_err(), "{name}");
        }
        assert!(!check_secret_name("A=hunter2").unwrap_err().0.contains("hunter2"));
    }
}
