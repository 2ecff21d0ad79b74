//! One setting: its names, its default, and how the file and the command line override that default.

use std::marker::PhantomData;
use std::path::Path;

use allot_model::file::{ParseError, Table, Value};
use clap::{Arg, ArgMatches, Command};

/// A struct that the `settings!` macro has defined.
pub trait Settings: Sized {
    fn declarations() -> Vec<Declaration>;
    fn resolve(sources: &Sources) -> Result<Self, ParseError>;
}

/// A setting's key in the file, and its flag if it has one.
pub struct Declaration {
    pub key: &'static str,
    flag: Option<Arg>,
}

/// Everything that may override a default.
pub struct Sources<'a> {
    /// The flags and the environment variables. clap has already preferred a flag to its variable.
    pub flags: &'a ArgMatches,
    pub file: &'a Table<'a>,
    /// The directory from which the file's relative paths start.
    pub folder: &'a Path,
}

/// Updates a field with the values that the sources have for a key.
type Override<F> = Box<dyn Fn(&mut F, &str, &Sources) -> Result<(), ParseError>>;

/// How a field of type `F` gets its value. Most are made by a method of `Kind`.
pub struct Setting<F> {
    pub default: F,
    default_text: Option<&'static str>,
    key: Option<&'static str>,
    flag: Option<Arg>,
    apply: Option<Override<F>>,
}

/// A field that users cannot set. It has `default` until the program changes it.
pub fn internal<F>(default: F) -> Setting<F> {
    Setting { default, default_text: None, key: None, flag: None, apply: None }
}

/// A setting with no flag and no variable. `read` is given the value and the file's directory.
pub fn file_only<F: Default + 'static>(read: fn(Value, &Path) -> Result<F, ParseError>) -> Setting<F> {
    Setting::new(F::default(), None, move |field, key, sources| {
        *field = sources.file.read(key, |value| read(value, sources.folder))?.unwrap_or_default();
        Ok(())
    })
}

impl<F> Setting<F> {
    pub(crate) fn new(
        default: F,
        flag: Option<Arg>,
        apply: impl Fn(&mut F, &str, &Sources) -> Result<(), ParseError> + 'static,
    ) -> Self {
        Self { flag, apply: Some(Box::new(apply)), ..internal(default) }
    }

    /// Names the key, and with it the flag and the variable, differently from the field.
    pub fn key(self, key: &'static str) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Names the flag differently from the key, as `--label` is for `labels`.
    pub fn flag(self, long: &'static str) -> Self {
        Self { flag: self.flag.map(|flag| flag.long(long)), ..self }
    }

    /// Sets what the help shows as the default.
    pub fn default_text(self, text: &'static str) -> Self {
        Self { default_text: Some(text), ..self }
    }

    pub fn is_internal(&self) -> bool {
        self.apply.is_none()
    }

    /// Returns `None` for an internal field.
    pub fn declare(self, field: &'static str, doc_comment: &str) -> Option<Declaration> {
        let key = self.key.unwrap_or(field);
        let default = self.default_text.map(|text| format!(" [default: {text}]")).unwrap_or_default();
        let help = format!("{}{default}", doc_comment.trim().trim_end_matches('.'));
        // clap takes static names. These few are needed until the process exits.
        let flag = self.flag.map(|flag| {
            let flag =
                if flag.get_long().is_some() { flag } else { flag.long(&*key.replace('_', "-").leak()) };
            flag.id(key).env(&*format!("ALLOT_{}", key.to_uppercase()).leak()).help(help)
        });
        self.apply.map(|_| Declaration { key, flag })
    }

    pub fn resolve(mut self, field: &'static str, sources: &Sources) -> Result<F, ParseError> {
        if let Some(apply) = self.apply {
            apply(&mut self.default, self.key.unwrap_or(field), sources)?;
        }
        Ok(self.default)
    }
}

/// The flags and variables of the settings `S`, to be flattened into a clap command.
pub struct Flags<S>(ArgMatches, PhantomData<S>);

impl<S: Settings> Flags<S> {
    /// Returns the settings that the defaults, the file and these flags give.
    pub fn resolve(&self, file: &Table, folder: &Path) -> Result<S, ParseError> {
        S::resolve(&Sources { flags: &self.0, file, folder })
    }
}

impl<S: Settings> clap::Args for Flags<S> {
    fn augment_args(command: Command) -> Command {
        command.args(S::declarations().into_iter().filter_map(|declaration| declaration.flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<S> clap::FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
