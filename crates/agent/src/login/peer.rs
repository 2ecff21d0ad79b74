//! Who is at the other end of a connection, and whether a login node may vouch for them.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;

use allot_model::{Name, usable_groups};
use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Group, Uid, User, geteuid};
use tokio::net::UnixStream;

use crate::account::FIRST_USER_UID;
use crate::config::Config;
use crate::task_accounts::LAST_TASK_UID;

/// These are systemd's dynamic users, `nobody`, and the 16-bit value that means no uid.
const SERVICE_UIDS: RangeInclusive<u32> = 61184..=65535;
/// This is the kernel's NGROUPS_MAX.
const MOST_GROUPS: usize = 65536;

/// The credentials that the calling process had when it connected.
pub struct Peer {
    pub uid: u32,
    gids: Vec<u32>,
}

#[derive(Clone, PartialEq)]
pub struct Person {
    pub name: String,
    pub groups: Vec<Name>,
}

/// The uids under which tasks run for people other than the account's owner.
pub struct TaskUids {
    reserved: RangeInclusive<u32>,
    shared: Option<u32>,
}

impl TaskUids {
    pub fn of(config: &Config) -> Result<Self> {
        let shared = match &config.task_user {
            Some(name) => {
                let account = User::from_name(name).ok().flatten();
                Some(account.with_context(|| format!("task_user: this machine has no account {name}"))?.uid)
            }
            // An agent that is not root runs tasks under its own uid.
            None => config.runs_tasks().then(geteuid),
        };
        Ok(Self { reserved: config.first_task_uid..=LAST_TASK_UID, shared: shared.map(Uid::as_raw) })
    }
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let mut gids = supplementary_gids(stream)?;
        // Placement rules take the first group as the primary one.
        gids.insert(0, credentials.gid());
        Ok(Self { uid: credentials.uid(), gids })
    }

    pub fn check_is_person(&self, tasks: &TaskUids) -> Result<()> {
        let uid = self.uid;
        ensure!(
            uid >= FIRST_USER_UID && !SERVICE_UIDS.contains(&uid),
            "it does not vouch for root or a system account, and uid {uid} is one"
        );
        ensure!(
            !tasks.reserved.contains(&uid) && tasks.shared != Some(uid),
            "it does not vouch for uid {uid}, because tasks run under it"
        );
        Ok(())
    }

    /// Finds the names of the account and of its groups. Blocks.
    pub fn look_up(self) -> Result<Person> {
        let uid = Uid::from_raw(self.uid);
        let account = User::from_uid(uid).context("cannot look up your account")?;
        let name = account.with_context(|| format!("uid {uid} has no account"))?.name;
        // A local account could have the name of someone else in the directory.
        let namesake = User::from_name(&name).context("cannot look up your account")?;
        ensure!(
            namesake.is_some_and(|other| other.uid == uid),
            "the name {name} also belongs to another uid"
        );
        let mut groups = Vec::new();
        for gid in self.gids {
            let group = Group::from_gid(Gid::from_raw(gid)).context("cannot look up your groups")?;
            groups.extend(group.map(|group| group.name));
        }
        Ok(Person { name, groups: usable_groups(groups.iter().map(String::as_str)).0 })
    }
}

#[expect(unsafe_code)]
fn supplementary_gids(stream: &UnixStream) -> io::Result<Vec<u32>> {
    let mut gids: Vec<libc::gid_t> = vec![0; MOST_GROUPS];
    let mut bytes = size_of_val(gids.as_slice()) as libc::socklen_t;
    // SAFETY: `gids` has room for `bytes` bytes, the kernel writes no more, and both outlive the call.
    let result = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            gids.as_mut_ptr().cast(),
            &raw mut bytes,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    gids.truncate(bytes as usize / size_of::<libc::gid_t>());
    gids.shrink_to_fit();
    Ok(gids)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_accounts_and_the_uids_of_tasks_are_not_people() {
        let tasks = TaskUids { reserved: 900_000..=900_009, shared: Some(2000) };
        let is_person = |uid| Peer { uid, gids: Vec::new() }.check_is_person(&tasks).is_ok();
        assert!([1000, 2001, 70_000].into_iter().all(is_person));
        assert!(![0, 999, 2000, 61_184, 65_534, 900_000, 900_009].into_iter().any(is_person));
    }
}
