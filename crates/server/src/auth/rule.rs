//! The terms on which one call is served.

use allot_model::Role;

use crate::call_limits::Size;
use crate::error::{Error, Result};

pub(crate) struct Rule {
    pub(crate) path: &'static str,
    pub(crate) audience: Audience,
    pub(crate) reads: Reads,
    pub(crate) size: Size,
}

/// Who may make a call at all. Whose job, blob or node it is, the call itself sees to. An admin is in every audience.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    /// Needs no token.
    Anyone,
    AnyToken,
    Users,
    UsersAndAdapters,
    UsersAndNodes,
    Nodes,
    Adapters,
    Admins,
}

/// The state that the call is given.
#[derive(Clone, Copy)]
pub(crate) enum Reads {
    /// Holds every change acknowledged so far.
    Latest,
    /// For a change, whose token `apply` checks again, and for what must answer without a quorum.
    Local,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Grpc,
    Http,
}

impl Protocol {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Grpc => "grpc",
            Self::Http => "http",
        }
    }
}

impl Rule {
    pub(crate) fn method(&self) -> &'static str {
        self.path.rsplit_once('/').map_or(self.path, |(_, method)| method)
    }
}

impl Audience {
    pub(super) fn check(self, role: Role) -> Result<()> {
        match (role, self) {
            (Role::Admin, _)
            | (_, Self::Anyone | Self::AnyToken)
            | (Role::User, Self::Users | Self::UsersAndAdapters | Self::UsersAndNodes)
            | (Role::Adapter, Self::Adapters | Self::UsersAndAdapters)
            | (Role::Node, Self::Nodes | Self::UsersAndNodes) => Ok(()),
            (_, Self::Admins) => Err(allot_state::Rejection::NotAdmin.into()),
            (_, Self::Nodes) => Err(Error::permission_denied(
                "an agent needs a node's token or an admin's; an admin makes one with `allot token create NAME --node`",
            )),
            (_, Self::Adapters) => Err(Error::permission_denied(
                "this takes an adapter's token or an admin's; an admin makes one with `allot token create kube --adapter`",
            )),
            _ => Err(Error::permission_denied(format!("this {}'s token may not do that", role.as_str()))),
        }
    }
}
