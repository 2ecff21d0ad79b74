//! Declares each setting of `allot server`, `allot agent` and `allot kube` once.
//!
//! A new setting is one entry in that daemon's [`settings!`] table:
//!
//! ```text
//! /// How long a node may be silent before it is marked as lost.
//! pub node_timeout: Duration = duration().default("15s"),
//! ```
//!
//! That entry makes the field, the flag `--node-timeout` with the comment as its help, the environment
//! variable `ALLOT_NODE_TIMEOUT`, and the key `node_timeout` in the configuration file. A flag overrides the
//! variable, which overrides the file, which overrides the default. A test fails until the new key is also
//! shown in the daemon's example file under `config/`.

mod kind;
mod setting;

pub use kind::{Kind, address, boolean, duration, host_name, identifier, path, size, switch, text};
pub use setting::{Declaration, Flags, Setting, Settings, Sources, file_only, internal};

/// Defines a struct whose fields are settings, and implements [`Settings`], `Default` and `Debug` for it.
///
/// After each `=` comes a [`Setting`] of the field's type. `Debug` leaves out the [`internal`] fields, so
/// they may contain secrets.
#[macro_export]
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $($(#[doc = $help:literal])* $visibility:vis $field:ident: $type:ty = $setting:expr,)*
        }
    ) => {
        $(#[$attribute])*
        pub struct $name {
            $($(#[doc = $help])* $visibility $field: $type,)*
        }

        impl $crate::Settings for $name {
            fn declarations() -> Vec<$crate::Declaration> {
                let all = [$($crate::Setting::<$type>::declare($setting, stringify!($field), concat!($($help),*))),*];
                all.into_iter().flatten().collect()
            }

            fn resolve(sources: &$crate::Sources) -> Result<Self, allot_model::file::ParseError> {
                Ok(Self { $($field: $setting.resolve(stringify!($field), sources)?),* })
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $setting.default),* }
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($name));
                $(if !$crate::Setting::<$type>::is_internal(&$setting) {
                    fields.field(stringify!($field), &self.$field);
                })*
                fields.finish_non_exhaustive()
            }
        }
    };
}
