//! Versioned bincode, for everything that is stored or that passes between releases.
//!
//! bincode writes fields by position and stores no names, so a reader must know exactly which fields a writer
//! had. Every stored value is therefore written at a format version, which its container records.
//!
//! - A new field takes `#[serde(with = "Since::<N>")]`. Below version N it takes no bytes and reads as its default.
//! - A new variant goes last in its enum, and takes `#[serde(serialize_with = "Since::<N>::variant")]`.
//! - Nothing is ever removed or reordered.
//!
//! Writing a new field or variant at an older version is an error, so a feature cannot be dropped silently.

use std::cell::Cell;
use std::io::{self, Read, Write};

use bincode::config::standard;
use bincode::error::{DecodeError, EncodeError};
use serde::de::DeserializeOwned;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The version of release 0.1.
pub const FIRST: u32 = 1;

/// The highest version that this release can read, write and apply. Cluster versions, agent versions and format
/// versions share this one sequence of numbers.
pub const LATEST: u32 = 2;

/// The highest format version whose task fields a node's agent and keeper act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AgentVersion(pub u32);

impl Default for AgentVersion {
    fn default() -> Self {
        Self(FIRST)
    }
}

thread_local! {
    /// The version that this thread is reading or writing. serde has no other way to pass it to a field.
    static VERSION: Cell<u32> = const { Cell::new(LATEST) };
}

/// A value uses a field or variant that an older version cannot represent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{feature} needs cluster version {needed}, and this cluster is at version {found}; the version rises once \
     every server is upgraded (see `allot cluster status`)"
)]
pub struct TooNew {
    /// The field at which writing failed, in backquotes, or "the request" if its name is not known.
    pub feature: String,
    pub needed: u32,
    pub found: u32,
}

/// Marks a field or variant as added in version `N`.
pub struct Since<const N: u32>;

impl<const N: u32> Since<N> {
    pub fn serialize<T: Serialize + Default + PartialEq, S: Serializer>(
        field: &T,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        if VERSION.get() < N && *field == T::default() {
            return serializer.serialize_unit();
        }
        Self::variant(field, serializer)
    }

    pub fn deserialize<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        if VERSION.get() < N { Ok(T::default()) } else { T::deserialize(deserializer) }
    }

    /// Writes the content of a variant that has exactly one field.
    pub fn variant<T: Serialize, S: Serializer>(content: &T, serializer: S) -> Result<S::Ok, S::Error> {
        if VERSION.get() < N {
            return Err(S::Error::custom(format_args!("the value needs format version {N}")));
        }
        content.serialize(serializer)
    }
}

/// The version that this thread is reading or writing, for a type whose whole layout differs between versions.
pub fn current() -> u32 {
    VERSION.get()
}

/// Writes `value` at `version`, and returns its length in bytes.
pub fn write(version: u32, value: &impl Serialize, to: &mut impl Write) -> io::Result<usize> {
    let written = at_version(version, || bincode::serde::encode_into_std_write(value, to, standard()));
    written.map_err(|error| match error {
        EncodeError::Io { inner, .. } => inner,
        other => io::Error::new(io::ErrorKind::InvalidInput, other),
    })
}

/// Reads a value that was written at `version`. A value that would take over `LIMIT` bytes of memory is refused.
pub fn read<T: DeserializeOwned, const LIMIT: usize>(
    version: u32,
    from: &mut impl Read,
) -> Result<T, DecodeError> {
    at_version(version, || bincode::serde::decode_from_std_read(from, standard().with_limit::<LIMIT>()))
}

/// The lowest version at which `value` can be written.
pub fn required_version(value: &impl Serialize) -> u32 {
    (FIRST..LATEST).find(|&version| write(version, value, &mut io::sink()).is_ok()).unwrap_or(LATEST)
}

/// Checks that `value` can be written at `version`, and names the first part that cannot.
pub fn check(version: u32, value: &impl Serialize) -> Result<(), TooNew> {
    let tracked = Tracked { value, failed_at: Cell::default() };
    match write(version, &tracked, &mut io::sink()) {
        Ok(_) => Ok(()),
        Err(_) => {
            Err(TooNew { feature: tracked.failed_at.take(), needed: required_version(value), found: version })
        }
    }
}

/// Serializes as `value` does, and records the name of the field at which that fails.
struct Tracked<'a, T> {
    value: &'a T,
    failed_at: Cell<String>,
}

impl<T: Serialize> Serialize for Tracked<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_path_to_error::serialize(self.value, serializer).map_err(|error| {
            // The path stops at an enum variant that wraps one value, and so may be empty.
            let field = error.path().iter().next_back();
            self.failed_at.set(field.map_or_else(|| "the request".into(), |field| format!("`{field}`")));
            error.into_inner()
        })
    }
}

fn at_version<T>(version: u32, work: impl FnOnce() -> T) -> T {
    /// Puts the previous version back, also when `work` panics.
    struct Restore(u32);
    impl Drop for Restore {
        fn drop(&mut self) {
            VERSION.set(self.0);
        }
    }
    let _restore = Restore(VERSION.replace(version));
    work()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    struct Released {
        before: u8,
        after: u8,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Extended {
        before: u8,
        #[serde(with = "Since::<2>")]
        added: Option<u8>,
        after: u8,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Kind {
        Old(u8),
        #[serde(serialize_with = "Since::<2>::variant")]
        New(u8),
    }

    fn bytes(version: u32, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(version, value, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn an_unused_new_field_leaves_the_old_bytes_unchanged() {
        let released = bytes(1, &Released { before: 7, after: 9 });
        let extended = Extended { before: 7, added: None, after: 9 };
        assert_eq!(bytes(1, &extended), released);
        assert_eq!(read::<Extended, 64>(1, &mut &released[..]).unwrap(), extended);
        assert_eq!(required_version(&extended), 1);
    }

    #[test]
    fn a_used_new_field_is_kept_at_its_version_and_refused_by_name_below_it() {
        let value = vec![Extended { before: 7, added: Some(8), after: 9 }];
        assert_eq!(read::<Vec<Extended>, 1024>(2, &mut &bytes(2, &value)[..]).unwrap(), value);
        assert!(write(1, &value, &mut io::sink()).is_err());
        assert_eq!(check(1, &value), Err(TooNew { feature: "`added`".into(), needed: 2, found: 1 }));
        assert_eq!(check(2, &value), Ok(()));
    }

    #[test]
    fn a_new_variant_is_refused_below_its_version() {
        assert_eq!(required_version(&Kind::Old(1)), 1);
        assert_eq!(
            check(1, &Kind::New(1)),
            Err(TooNew { feature: "the request".into(), needed: 2, found: 1 })
        );
        assert_eq!(read::<Kind, 64>(2, &mut &bytes(2, &Kind::New(1))[..]).unwrap(), Kind::New(1));
    }
}
