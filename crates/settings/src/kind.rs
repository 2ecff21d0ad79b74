//! The kinds of value that settings have, and how each is read from a flag and from a file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_model::file::{ParseError, Value};
use allot_model::{Invalid, Resource, check_identifier, parse_amount, parse_duration};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction};

use crate::setting::Setting;

/// Reads a value in a file, given the file's directory.
type Reader<V> = Box<dyn Fn(Value, &Path) -> Result<V, ParseError>>;

/// How one value of type `V` is written. Choosing a default, or making it a list, turns it into a [`Setting`].
pub struct Kind<V> {
    flag: Arg,
    parse: fn(&str) -> Result<V, Invalid>,
    read: Reader<V>,
}

impl<V: Clone + Send + Sync + 'static> Kind<V> {
    /// A kind that `parse` reads from both a flag and a file. The help shows `value_name` after the flag.
    pub fn new(value_name: &'static str, parse: fn(&str) -> Result<V, Invalid>) -> Self {
        let read = move |value: Value, _: &Path| {
            parse(value.text()?).map_err(|error| value.error(format!("`{}`: {error}", value.key())))
        };
        Self { flag: Arg::default().value_name(value_name).value_parser(parse), parse, read: Box::new(read) }
    }

    /// Reads the file's value with `read`, which is also given the file's directory.
    pub fn in_file(self, read: fn(Value, &Path) -> Result<V, ParseError>) -> Self {
        Self { read: Box::new(read), ..self }
    }

    /// A setting whose default is written as a user would write it.
    pub fn default(self, text: &'static str) -> Setting<V> {
        let default = self.parse_default(text);
        self.computed_default(default, text)
    }

    /// A setting whose default depends on the machine. The help shows `description` in its place.
    pub fn computed_default(self, default: V, description: &'static str) -> Setting<V> {
        self.single(default).default_text(description)
    }

    pub fn optional(self) -> Setting<Option<V>> {
        self.single(None)
    }

    /// A list, for a repeatable flag. The flags replace the file's whole list, and an empty list means the
    /// default. An error in the file shows `example`.
    pub fn list(self, default: &[&str], example: &'static str) -> Setting<Vec<V>> {
        let default = default.iter().map(|text| self.parse_default(text)).collect();
        let read_item = self.read;
        let read = move |list: Value, folder: &Path| {
            list.one_or_more(example)?.into_iter().map(|item| read_item(item, folder)).collect()
        };
        layered(repeatable(self.flag), default, read, |list, items| *list = items)
    }

    /// A map or a set, for a repeatable flag. The flags add to the file's entries, and override them one by one.
    pub fn merged<C, I>(self, read: fn(Value) -> Result<I, ParseError>) -> Setting<C>
    where
        C: Default + Extend<V> + 'static,
        I: IntoIterator<Item = V> + 'static,
    {
        let read = move |value: Value, _: &Path| read(value).map(Vec::from_iter);
        layered(repeatable(self.flag), C::default(), read, C::extend)
    }

    fn single<F: From<V> + 'static>(self, default: F) -> Setting<F> {
        let read_one = self.read;
        let read = move |value: Value, folder: &Path| Ok(vec![read_one(value, folder)?]);
        layered(self.flag, default, read, |field, mut values| *field = values.remove(0).into())
    }

    fn parse_default(&self, text: &str) -> V {
        (self.parse)(text).expect("a default in a settings table is valid")
    }
}

fn repeatable(flag: Arg) -> Arg {
    flag.action(ArgAction::Append).value_delimiter(',')
}

/// Defines the precedence: `store` is given the file's values, if there are any, and then the flag's.
fn layered<V: Clone + Send + Sync + 'static, F: 'static>(
    flag: Arg,
    default: F,
    read: impl Fn(Value, &Path) -> Result<Vec<V>, ParseError> + 'static,
    store: fn(&mut F, Vec<V>),
) -> Setting<F> {
    Setting::new(default, Some(flag), move |field, key, sources| {
        let from_file = sources.file.read(key, |value| read(value, sources.folder))?;
        let from_flag = sources.flags.get_many(key).map(|values| values.cloned().collect());
        for values in from_file.into_iter().chain(from_flag).filter(|values| !values.is_empty()) {
            store(field, values);
        }
        Ok(())
    })
}

pub fn text(value_name: &'static str) -> Kind<String> {
    Kind::new(value_name, |text| Ok(text.to_owned()))
}

/// A name such as a node's or a pool's.
pub fn identifier(value_name: &'static str) -> Kind<String> {
    Kind::new(value_name, |text| check_identifier("the name", text).map(|()| text.to_owned()))
}

/// A path. In a file, a relative path starts from the file's directory.
pub fn path(value_name: &'static str) -> Kind<PathBuf> {
    let kind =
        Kind::new(value_name, |text| Ok(text.into())).in_file(|value, folder| Ok(folder.join(value.text()?)));
    Kind { flag: kind.flag.value_parser(clap::value_parser!(PathBuf)), ..kind }
}

pub fn duration() -> Kind<Duration> {
    Kind::new("TIME", parse_duration)
}

/// A number of bytes above zero, such as `16Mi`.
pub fn size() -> Kind<u64> {
    Kind::new("SIZE", |text| match parse_amount(&Resource::Memory, text) {
        Ok(0) => Err(Invalid("the size is zero".into())),
        result => result.map_err(|Invalid(cause)| Invalid(cause.trim_start_matches("memory: ").into())),
    })
}

/// An address to listen on. If a host's name has both kinds of address, the IPv4 one is used.
pub fn address() -> Kind<SocketAddr> {
    Kind::new("HOST:PORT", |text| {
        let address = text.trim().to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        address.ok_or_else(|| {
            Invalid(format!("{text:?} is not an address such as 127.0.0.1:7340 or 0.0.0.0:7340"))
        })
    })
}

/// `true` or `false`. A flag or a variable may also be `yes`, `off`, `1` and so on.
pub fn boolean() -> Kind<bool> {
    let kind = Kind::new("BOOL", |text| Ok(text == "true")).in_file(|value, _| value.boolean());
    Kind { flag: kind.flag.value_parser(BoolishValueParser::new()), ..kind }
}

/// A boolean that is false by default, and that its flag sets even without a value.
pub fn switch() -> Setting<bool> {
    let kind = boolean();
    Kind { flag: kind.flag.num_args(0..=1).default_missing_value("true"), ..kind }.single(false)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
