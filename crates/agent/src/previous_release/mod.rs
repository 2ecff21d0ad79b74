//! What is needed only to run beside release 0.1 during an upgrade. The next release replaces this module.
//!
//! Reading the files that 0.1 stored is permanent, and is in `records` and `journal`.

mod log_archive;
mod log_saver;
pub mod old_logs;

use std::ffi::OsStr;
use std::path::Path;
use std::{fs, io};

use allot_api::proto;
pub use log_saver::LogSaver;
use serde::Serialize;

use crate::procfs::{Process, Status};
use crate::protocol::{Extras, KeeperRequest, ProcessSpec};
use crate::records;

/// The format version of the previous release. An older keeper is refused.
pub const VERSION: u32 = allot_model::format::FIRST;

/// The socket of a 0.1 keeper. Such a keeper does not announce its version, so this name identifies it.
pub const SOCKET: &str = "v5.sock";

/// Returns what a 0.1 keeper gets in place of a request that it cannot read. It cannot pause an attempt, so it stops
/// the attempt when the lease ends, which prevents an overlap just as well. It runs a task under a reserved uid, but
/// makes no home, so the task's own directory stands in. It fences no GPU, and stops no task for
/// filling the disk. It pins no task and serves no PMI. The servers send it no task that needs the other extras.
pub fn substitute(request: &KeeperRequest) -> Option<KeeperRequest> {
    match request {
        KeeperRequest::Start(id, spec)
            if spec.pauses
                || spec.has_reserved_account
                || !spec.gpu_devices.is_empty()
                || !spec.user.is_empty()
                || spec.extras != Extras::default() =>
        {
            let mut spec = ProcessSpec { pauses: false, has_reserved_account: false, ..(**spec).clone() };
            spec.gpu_devices.clear();
            spec.user.clear();
            if std::mem::take(&mut spec.extras).pmi.is_some() {
                // With a bad descriptor an MPI program fails. With none, it would run alone as rank 0 of 1.
                spec.env.insert("PMI_FD".into(), i32::MAX.to_string().into());
            }
            if let Some(own_dir) = spec.env.get(OsStr::new("ALLOT_TASK_DIR")).cloned()
                && spec.account.is_some()
            {
                spec.env.entry("HOME".into()).or_insert(own_dir);
            }
            Some(KeeperRequest::Start(*id, Box::new(spec)))
        }
        _ => None,
    }
}

/// A 0.1 server tells only the addresses of a gang's members, and does so in their groups.
pub fn gang_of(group: &proto::Group) -> proto::Gang {
    let member = |address: &String| proto::gang::Member { address: address.clone(), ..Default::default() };
    proto::Gang { members: group.peers.iter().map(member).collect(), key: None }
}

/// A 0.1 keeper sends nothing while nothing happens, so only its process shows whether it is stuck.
pub fn keeper_is_stuck(keeper: Option<Process>) -> bool {
    keeper
        .and_then(|keeper| Status::of(keeper.pid))
        .is_some_and(|status| status.is_stopped || status.awaits_io)
}

/// Writes a copy of a transfer's file in 0.1's format, which has no header and no checksum.
///
/// If the agent is rolled back, 0.1 takes a plan that it cannot read for an empty plan, and would report success
/// without saving the task's outputs.
pub fn write_unchecked_copy(path: &Path, value: &impl Serialize) -> io::Result<()> {
    // A value that uses a newer feature has no representation in 0.1.
    records::encode(VERSION, value).map_or(Ok(()), |bytes| fs::write(path, bytes))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use allot_model::{AttemptId, End, JobId, Spent, StartFailure, TaskId};
    use bytes::BytesMut;

    use super::*;
    use crate::protocol::{
        Codec, Inputs, KeeperEvent, KeeperRequest, KeeperState, Limits, ProcessSpec, Revision, Stop,
        Unenforced,
    };
    use crate::uptime::Uptime;

    const ID: AttemptId = AttemptId { task: TaskId { job: JobId(1), group: 2, index: 3 }, number: 4 };

    fn frame(message: &impl Serialize) -> String {
        let mut bytes = BytesMut::new();
        Codec::new(VERSION).put(&mut bytes, message).unwrap();
        hex::encode(bytes)
    }

    #[test]
    fn requests_have_the_bytes_that_the_previous_keeper_reads() {
        let grace = Duration::from_secs(5);
        let spec = |inputs| {
            Box::new(ProcessSpec {
                command: vec!["a".into()],
                env: [("K".into(), "V".into())].into(),
                workdir: Some("/".into()),
                time_limit: Some(Duration::from_secs(6)),
                grace,
                lease: None,
                output_limit: 7,
                attached: true,
                inputs,
                account: None,
                limits: Limits { memory: 8, millicores: 9, processes: 10 },
                pauses: false,
                has_reserved_account: false,
                gpu_devices: Vec::new(),
                user: String::new(),
                extras: Extras::default(),
            })
        };
        let start = |inputs| {
            format!("01 01020304 010161 01 00014b 000156 01012f 010600 0500 00 07 01 {inputs} 00 08090a")
        };
        let requests = [
            (KeeperRequest::Observed(Revision { epoch: 1, index: 2 }), "00 01 02".into()),
            (KeeperRequest::Start(ID, spec(Inputs::None)), start("00")),
            (
                KeeperRequest::Start(ID, spec(Inputs::Staged { mounts: vec![("p".into(), "n".into())] })),
                start("01 01 0170 016e"),
            ),
            (
                KeeperRequest::Start(ID, spec(Inputs::Failed(StartFailure::BadInput, "x".into()))),
                start("02 05 0178"),
            ),
            (KeeperRequest::Stop(ID, Stop { end: End::Cancelled, grace }), "02 01020304 06 0500".into()),
            (KeeperRequest::StopSuperseded(ID), "03 01020304".into()),
            (KeeperRequest::Forget(ID), "04 01020304".into()),
            (
                KeeperRequest::ReaderProgress { job: JobId(1), offsets: vec![(ID, [5, 6])] },
                "05 01 01 01020304 0506".into(),
            ),
            (KeeperRequest::Shutdown { grace }, "06 0500".into()),
            (KeeperRequest::RenewLeases(Uptime(9)), "07 09".into()),
            (KeeperRequest::SetTimeLimit(ID, grace), "08 01020304 0500".into()),
        ];
        for (request, body) in requests {
            assert_eq!(frame(&request), framed(&body), "{request:?}");
        }
    }

    #[test]
    fn events_have_the_bytes_that_the_previous_keeper_writes() {
        let spent = Spent { cpu_time_us: 5, run_time_us: 6, peak_memory: 7 };
        let state = KeeperState {
            observed: Revision { epoch: 1, index: 2 },
            attempts: vec![(ID, Some(End::Exited(9)))],
            spent: [(ID, spent)].into(),
            unenforced: Some(Unenforced { limits: vec!["l".into()], why: "w".into() }),
            max_attempts: 8,
            fault: None,
            cache_is_read_only: true,
            why_unfenced: None,
            held: Default::default(),
        };
        let events = [
            (
                KeeperEvent::State(state),
                "00 0102 01 01020304 010009 01 01020304 050607 01 01016c 0177 08 00 01",
            ),
            (KeeperEvent::Spent(ID, spent), "01 01020304 050607"),
            (KeeperEvent::Ended(ID, End::TimedOut), "02 01020304 02"),
            (KeeperEvent::Warning("w".into()), "03 0177"),
            (KeeperEvent::Health(Some("f".into())), "04 01 0166"),
        ];
        for (event, body) in events {
            assert_eq!(frame(&event), framed(body), "{event:?}");
        }
    }

    /// Puts the length before a body that is written in hexadecimal, with spaces between its fields.
    fn framed(body: &str) -> String {
        let body = body.replace(' ', "");
        hex::encode((body.len() as u32 / 2).to_le_bytes()) + &body
    }
}
