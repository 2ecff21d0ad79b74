//! Runs tasks on a Linux node, as two processes that share a directory.
//!
//! The **agent** ([`run`]) talks to the servers. It compares their desired state with what is running, and sends
//! requests to the **keeper** ([`keep`]), which is the parent of every task and starts, times, stops and reaps them.
//! The agent can crash or be upgraded without disturbing a task. If the keeper dies, the next keeper kills the
//! remaining processes and reports their attempts as lost. In every case, an attempt starts at most once.
//!
//! # The life of an attempt
//!
//! 1. The desired state lists the attempt. The agent downloads and stages its inputs, if it has any.
//! 2. The keeper records the attempt in its journal, starts the process in a cgroup, and captures its output.
//! 3. The process exits or is stopped. Once all its descendants are gone, the keeper journals and reports the exit.
//! 4. The agent uploads the outputs, and repeats the exit in heartbeats until the desired state drops the attempt.
//! 5. The keeper forgets the attempt, and the cleaner later removes its directory.
//!
//! # Network partitions and leases
//!
//! When a network partition cuts the node off from the servers, its tasks keep running and the agent keeps trying
//! to reconnect. The servers eventually declare the node lost and may run its tasks elsewhere. When the partition
//! heals, the agent stops every attempt that is no longer in the desired state, and only then does the node get
//! new work. A job with `on_disconnect = "stop"` runs under a lease instead, which a leader renews by answering
//! heartbeats. The keeper stops such a task when the lease expires, even if the agent is dead, and the servers
//! wait for that before they run the task again. A job with a `workdir` has a longer lease, at whose end the keeper
//! pauses the task. A renewal resumes it.
//!
//! # What is stored, and upgrades
//!
//! The node's identity, the keeper's journal and the transfer plans are versioned, and every release reads those
//! of all earlier releases. A keeper outlives an upgrade of its agent. The new agent speaks that keeper's version
//! of the protocol, and replaces the keeper as soon as no task is running.
//!
//! # Which module does what
//!
//! | Module | Job |
//! | --- | --- |
//! | `agent` | The agent's main loop, its connections, and the reconciler that decides what to start and stop |
//! | `keeper` | The keeper's main loop, processes, cgroups and leases |
//! | `protocol`, `previous_release` | The messages between the two, and what the previous release does differently |
//! | `directory`, `journal`, `records` | The directory's layout, the keeper's journal, and checksummed records |
//! | `transfer`, `cache` | Tasks' inputs and outputs, and the node's copies of blobs |
//! | `output` | Tasks' standard output and error |
//! | `cleanup`, `disk`, `remove` | The removal of old directories, and of others when the disk is low on space |
//! | `account`, `task_accounts` | Unix accounts, and which one a user's tasks get |
//! | `login` | A login node's socket, which gives the machine's users their tokens |
//! | `procfs`, `tag`, `uptime` | `/proc`, the mark on a task's processes, the lease clock |

mod account;
mod agent;
mod blocking;
mod cache;
mod cleanup;
mod config;
mod directory;
mod disk;
mod journal;
mod keeper;
mod login;
mod output;
mod previous_release;
mod procfs;
mod protocol;
mod records;
mod remove;
mod tag;
mod task_accounts;
mod transfer;
mod uptime;

pub use agent::{add_thread_counts, run};
pub use config::Config;
pub use keeper::{keep, stop_tasks};
pub use remove::any as remove_tree;
