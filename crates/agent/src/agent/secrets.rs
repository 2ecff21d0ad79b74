//! The secrets in a desired state.
//!
//! They stay apart from an attempt's group, parts of which are written to disk. They go only to the keeper, over its
//! socket, and from there into the task's environment.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use allot_api::proto;
use bytes::Bytes;

/// The values in one message, by owner and name. It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Secrets(Arc<HashMap<(String, String), Bytes>>);

impl Secrets {
    pub fn new(secrets: Vec<proto::TaskSecret>) -> Self {
        let values = secrets.into_iter().filter_map(|it| Some(((it.user, it.name), it.value?.data)));
        Self(Arc::new(values.collect()))
    }

    /// The first of the group's secrets that has no value here.
    pub fn missing_for<'a>(&self, group: &'a proto::Group) -> Option<&'a String> {
        names(group).find(|name| self.get(group, name).is_none())
    }

    pub fn variables_for(&self, group: &proto::Group) -> Vec<(OsString, OsString)> {
        let variable =
            |name: &String| Some((name.into(), OsString::from_vec(self.get(group, name)?.to_vec())));
        names(group).filter_map(variable).collect()
    }

    fn get(&self, group: &proto::Group, name: &str) -> Option<&Bytes> {
        self.0.get(&(group.user.clone(), name.to_owned()))
    }
}

fn names(group: &proto::Group) -> impl Iterator<Item = &String> {
    group.launch.iter().flat_map(|launch| &launch.secrets)
}
