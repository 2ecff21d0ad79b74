//! From a group in a view to what the keeper runs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use allot_api::proto::{Group, Launch};
use allot_model::{AttemptId, Resource, Resources};

use super::gpus::VISIBLE_DEVICES;
use crate::Config;
use crate::account::Account;
use crate::directory::Directory;
use crate::protocol::{Limits, Spec};
use crate::transfer::Prepared;

/// All that tasks see of the agent's environment.
const INHERITED: [&str; 7] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// With less, an attached task would wait for its reader after every few bytes.
const LEAST_ATTACHED_OUTPUT: u64 = 256 << 10;
/// The limit of a task that asks for less, with which hardly a shell would start.
const LEAST_MEMORY: u64 = 32 << 20;

pub fn clean_environment() -> BTreeMap<OsString, OsString> {
    let mut env = BTreeMap::from([("PATH".into(), DEFAULT_PATH.into())]);
    env.extend(INHERITED.iter().filter_map(|key| Some((key.into(), std::env::var_os(key)?))));
    env
}

/// What all attempts on this node have in common.
pub struct Launcher {
    node: String,
    gpus: Vec<String>,
    directory: Directory,
    env: BTreeMap<OsString, OsString>,
    output_limit: u64,
    max_processes: u32,
    task_user: Option<Account>,
    pub runs_as_owner: bool,
}

impl Launcher {
    pub fn new(config: &Config, gpus: Vec<String>, directory: Directory, task_user: Option<Account>) -> Self {
        Self {
            node: config.name.clone(),
            gpus,
            directory,
            env: clean_environment(),
            output_limit: config.output_limit,
            max_processes: config.max_processes,
            task_user,
            runs_as_owner: config.run_as_owner,
        }
    }

    pub fn spec(
        &self,
        id: AttemptId,
        devices: u64,
        group: &Group,
        launch: &Launch,
        prepared: Prepared,
    ) -> Spec {
        let granted = self.gpus.iter().zip(0..u64::BITS).filter(|(_, bit)| devices >> bit & 1 == 1);
        let own = [
            (VISIBLE_DEVICES, Vec::from_iter(granted.map(|(id, _)| id.as_str())).join(",")),
            ("ALLOT_JOB_ID", id.task.job.to_string()),
            ("ALLOT_GROUP", group.name.clone()),
            ("ALLOT_TASK_INDEX", id.task.index.to_string()),
            ("ALLOT_TASK_COUNT", group.count.to_string()),
            ("ALLOT_ATTEMPT", id.number.to_string()),
            ("ALLOT_NODE", self.node.clone()),
        ];
        // The order in which nvidia-smi numbers them; CUDA's own puts the fastest first.
        let order = (devices != 0).then(|| ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()));
        let gang = (!group.peers.is_empty()).then(|| {
            [
                ("ALLOT_RANK", group.first_rank.saturating_add(id.task.index).to_string()),
                ("ALLOT_GANG_SIZE", group.peers.len().to_string()),
                ("ALLOT_PEERS", group.peers.join(",")),
            ]
        });
        let own = own.into_iter().chain(order).chain(gang.into_iter().flatten());
        let mut env = self.env.clone();
        let account = prepared.owner.or_else(|| self.task_user.clone());
        if let Some(Account { name, home, .. }) = &account {
            let home = home.clone().unwrap_or_else(|| self.directory.work(id));
            env.extend(
                [("USER", name.into()), ("LOGNAME", name.into()), ("HOME", home.into())]
                    .map(|(key, value)| (key.into(), value)),
            );
        }
        let request =
            Resources::from_iter(group.request.clone().unwrap_or_default().parse_one().unwrap_or_default());
        env.extend(launch.env.iter().map(|(key, value)| (key.into(), value.into())));
        env.extend(own.map(|(key, value)| (key.into(), value.into())));
        env.insert("ALLOT_TASK_DIR".into(), self.directory.work(id).into());
        Spec {
            command: launch.command.clone(),
            env,
            workdir: launch.workdir.clone(),
            time_limit: group.time_limit_ms.map(Duration::from_millis),
            grace: Duration::from_millis(group.grace_ms),
            lease: group.lease_ms.map(Duration::from_millis),
            output_limit: self.output_limit.max(if launch.attached { LEAST_ATTACHED_OUTPUT } else { 0 }),
            attached: launch.attached,
            inputs: prepared.inputs,
            account,
            limits: Limits {
                memory: request.get(&Resource::Memory).max(LEAST_MEMORY),
                millicores: request.get(&Resource::Cpu),
                processes: self.max_processes.into(),
            },
        }
    }
}
