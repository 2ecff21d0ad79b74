//! The stored formats are pinned by golden files. `ALLOT_BLESS=1` writes them afresh, which is
//! right only for a version that has not been released.

use std::path::Path;
use std::time::Duration;

use allot_model::{
    Act, AttemptId, Clock, End, Identity, JobChange, JobId, JobRef, JobUpdate, Move, NodeId, NominationId,
    Overlap, QueueId, Recurrence, RequestId, Role, Spent, StartFailure, TaskId, Timestamp, TokenHash,
    TokenTerms,
};
use allot_state::{
    AdapterChange, Change, ClockId, Command, Decision, Exit, Firing, LeaderEpoch, NodeChange, NodeSpec,
    ReadyPeriod, Request, Reservation, Restore, Scale, TaskPlacement, TokenChoice, codec,
};

use crate::adapters::{application, demand, mirrored};
use crate::log::{
    ADMIN, Log, blob, node, preemption, queues, submission, submission_with, upload, upload_logs,
};

const QUEUES: &str = r#"
    [queue.default]
    [queue.prod]
    weight = 2.5
    max_priority = 10
    guaranteed = { cpu = 2, memory = "10%" }
    max = { fpga = 4 }
    order = "fifo"
    precedence = "priority_first"
    pool.gpu = { guaranteed = { gpu = 1 } }
    user_max = { cpu = 99 }
    submit = ["*", "ana", "@ml"]
    admin = ["bo"]
    preemption = { fair_share_timeout = "2m", within_queue = true }
    [queue.adhoc]
    max_running_jobs = 1
    template = { user_max_running_jobs = 4, keep_for = "1h" }
    [queue.tagged]
    order = "shortest_first"
    required_selector = { role = "worker" }
    default_selector = "zone"
    [pool.gpu]
    allow = ["@ml"]
    cost = 12.5
    packing = "spread"
    provider = "cloud"
    max_nodes = 4
    node = { gpu = 4, labels = { role = "gpu" }, taints = ["gpu"] }
    [user.ana]
    max_running_jobs = 7
    [[placement]]
    rule = "requested"
    create = true
    [[placement]]
    rule = "group"
    [[placement]]
    rule = "user"
    under = "group"
    only = ["@ml"]
    except = ["bo"]
    [[placement]]
    rule = "namespace"
    lenient = true
    [[placement]]
    rule = "fixed"
    queue = "default"
    [[placement]]
    rule = "reject"
"#;

const JOB: &str = r#"
    name = "etl"
    key = "nightly"
    queue = "prod"
    priority = -3
    pool = "default"
    count = 20
    retries = 1
    time_limit = "1h"
    on_disconnect = "stop"
    workdir = "/data"
    env = { MODE = "full" }
    resources = { cpu = "250m", disk = 1 }
    selector = ["!spot", "zone notin (a,b)"]
    tolerations = "team=ml"
"#;

/// One of every command, leaving tasks in every phase.
fn commands() -> Vec<Command> {
    let job = JobId(1);
    let gang = JobId(106);
    let n1 = NodeId(1);
    let request = |id, change| Command::Request(Request { id: RequestId(id), author: ADMIN, change });
    let decide = |decision| Command::Decide { leader_epoch: LeaderEpoch(2), decision };
    let recovered = |decision| Command::Decide { leader_epoch: LeaderEpoch::default(), decision };
    let plan = |job, count| {
        decide(Decision::Plan(vec![TaskPlacement {
            job,
            group: 0,
            node: n1,
            count,
            devices: 0,
            nomination: None,
        }]))
    };
    let ends = [
        End::Exited(0),
        End::Exited(3),
        End::Signalled(9),
        End::TimedOut,
        End::OutOfMemory { peak_mib: 640 },
        End::CouldNotStart(StartFailure::NoWorkdir),
        End::NodeLost,
        End::Cancelled,
        End::Preempted,
        End::Released,
    ];
    let exit = |(end, index)| Exit {
        attempt: AttemptId { task: TaskId { job, group: 0, index }, number: 1 },
        end,
        spent: Spent { cpu_time_us: 1, run_time_us: 2, peak_memory: 3 },
    };
    let change_node = |name: &str, change| Change::Node { reason: None, name: name.into(), change };
    let identity = Identity { user: "ana".into(), groups: vec!["ml".into()], role: Role::User };
    let terms = TokenTerms { lifetime: Some(Duration::from_secs(60)), pools: vec!["gpu".into()] };
    let Change::Submit(spec) = submission("priority = 1") else { unreachable!() };
    let adapt = |id, change| request(id, Change::Adapter { holder: 7, change });
    let driven = JobId(110);
    let granted = |index| AttemptId { task: TaskId { job: JobId(110), group: 0, index }, number: 1 };
    let change_sweep =
        |id, change: JobChange| request(id, Change::Job { job: JobId(111).into(), change: change.into() });
    let recurrence = Recurrence {
        name: "nightly".into(),
        cron: "@daily".into(),
        time_zone: "UTC".into(),
        overlap: Overlap::Skip,
    };
    vec![
        Command::BeginLeaderEpoch { leader: "s1".into() },
        Command::Bootstrap { admin: "eve".into(), token: TokenHash([7; 32]) },
        request(u128::MAX, queues(QUEUES)),
        Command::Join(node("n1", "cpu=8,gpu=2,disk=16,fpga=2")),
        Command::Join(node("n2", "cpu=1")),
        request(1, submission(JOB)),
        request(2, submission("count = 2")),
        request(3, submission("queue = 'no.where'")),
        plan(job, 12),
        plan(JobId(2), 1),
        Command::Exits {
            exits: ends.into_iter().zip(0..).map(|end| (n1, exit(end))).collect(),
            refill: Some((
                LeaderEpoch(1),
                vec![TaskPlacement {
                    job: JobId(99),
                    group: 0,
                    node: n1,
                    count: 1,
                    devices: 0,
                    nomination: None,
                }],
            )),
        },
        plan(job, 1),
        request(4, Change::Cancel { job: JobRef::Id(JobId(2)), grace: Some(Duration::from_secs(5)) }),
        request(5, Change::CreateToken { identity: identity.clone(), hash: TokenHash([9; 32]), terms }),
        request(6, Change::RevokeTokens(TokenChoice::User("bo".into()))),
        decide(Decision::MarkLost(vec![ReadyPeriod { node: NodeId(2), since: 6 }])),
        Command::NodeRejoined { node: NodeId(2), settled: 1 },
        decide(Decision::PurgeJobs(vec![JobId(9)])),
        decide(Decision::Tick),
        Command::Health { node: NodeId(2), fault: Some("full disk".into()) },
        request(7, submission("queue = 'adhoc.x'\ncount = 2\nresources.disk = 14")),
        request(8, submission("queue = 'adhoc.y'")),
        request(9, Change::Cancel { job: JobRef::Id(JobId(4)), grace: None }),
        decide(Decision::Admit(vec![JobId(3), JobId(4)])),
        decide(Decision::Clocks(vec![(
            ClockId { queue: QueueId(3), pool: "default".into(), clock: Clock::FairShare },
            true,
        )])),
        decide(Decision::Preempt(vec![preemption(JobId(3), n1, &[(job, 10)])])),
        decide(Decision::ReleaseNominations(vec![(job, NominationId(9))])),
        decide(Decision::Retire(vec![QueueId(1)])),
        request(10, upload(5, None)),
        request(11, Change::PinBlob { digest: blob(5), public: true }),
        request(12, submission_with(5)),
        plan(JobId(5), 1),
        request(13, upload(6, Some(AttemptId { task: TaskId { job, group: 0, index: 11 }, number: 1 }))),
        request(14, upload(99, None)),
        request(15, Change::RemoveBlob(blob(5))),
        decide(Decision::Evict(vec![(Timestamp(1), blob(6))])),
        request(26, Change::Restore(Restore::Piece { offset: 0, data: [1, 2].into() })),
        request(27, Change::Restore(Restore::Finish { checksum: blob(1), cluster: 5, skip_ids: 9 })),
        Command::RaiseVersion(1),
        Command::ConsistencyCheck,
        Command::Recover { skip_ids: 100 },
        decide(Decision::Expire(vec![AttemptId { task: TaskId { job, group: 0, index: 0 }, number: 1 }])),
        Command::Join(node("n3", "cpu=1")),
        request(16, change_node("n2", NodeChange::Drain { deadline: Some(Duration::from_secs(60)) })),
        request(17, change_node("n1", NodeChange::Remove)),
        request(18, change_node("n1", NodeChange::Resume)),
        request(19, upload_logs(7, job, NodeId(3))),
        Command::Drained { node: NodeId(3), drain: 1, unsaved: Some("full cache".into()) },
        request(20, change_node("n3", NodeChange::Remove)),
        request(21, submission("gang = true\ncount = 2\ngpu = 0.5")),
        recovered(Decision::Plan(vec![
            TaskPlacement {
                job: gang,
                group: 0,
                node: n1,
                count: 1,
                devices: 2,
                nomination: None
            };
            2
        ])),
        Command::exits(
            n1,
            [Exit {
                attempt: AttemptId { task: TaskId { job: gang, group: 0, index: 0 }, number: 1 },
                end: End::Exited(1),
                spent: Spent::default(),
            }],
        ),
        request(22, submission("after_any = 'nightly'\n[[group]]\n[[group]]\nafter_failure = 'group1'")),
        request(23, submission("after = 4")),
        recovered(Decision::Reserve(vec![(
            "default".into(),
            vec![Reservation { job, group: 0, nodes: vec![n1] }],
        )])),
        recovered(Decision::Scale(vec![
            Scale::Provision { pool: "gpu".into(), count: 2 },
            Scale::GiveUp { pool: "gpu".into(), nodes: vec!["gpu-101".into()], cause: "sold out".into() },
            Scale::Retire("n1".into()),
            Scale::Deprovision("n1".into()),
            Scale::Deleted("n1".into()),
            Scale::IssueNodeToken { node: "gpu-102".into(), token: TokenHash([8; 32]) },
        ])),
        request(24, Change::SubmitFor { owner: identity, spec: spec.clone() }),
        Command::Record { act: Act::AddedServer("s4".into()), by: "eve".into() },
        Command::Join(NodeSpec { unenforced: vec!["cpu".into()], ..node("n4", "cpu=1") }),
        adapt(28, AdapterChange::Attach),
        adapt(
            29,
            AdapterChange::Operations(vec![
                Move::Mirror(mirrored("k1", 2)),
                Move::Open(application("ns/app"), demand(1)),
                Move::Resize(driven, demand(2)),
                Move::Adopt { job: driven, group: 0, node: "k1".into() },
                Move::Protect(granted(0), true),
                Move::End(granted(1), End::Released),
                Move::Close(job),
                Move::Unmirror("k2".into()),
            ]),
        ),
        adapt(30, AdapterChange::Detach),
        request(31, Change::SignIn { hash: TokenHash([6; 32]), is_link: true }),
        request(
            32,
            submission(
                "param.x = [1, 2]\neach_line = ['a', 'b']\nindexes = '1,3'\nmax_running = 1\nmax_failures = 2\noutputs = 'o'\n[[group]]\n[[group]]\nafter_each = 'group1'\noutputs_of = 'group1'",
            ),
        ),
        change_sweep(33, JobChange::CancelTasks { tasks: vec!["group1.3".parse().unwrap()], grace: None }),
        change_sweep(
            34,
            JobChange::Retry { tasks: vec!["group1.3".parse().unwrap()], memory: Some(9), time_limit: None },
        ),
        change_sweep(35, JobChange::Update(JobUpdate { priority: Some(2), ..JobUpdate::default() })),
        change_sweep(36, JobChange::Hold(true)),
        request(37, Change::SetSchedule { recurrence, spec: spec.clone(), first: Timestamp(5) }),
        recovered(Decision::Fire(vec![Firing { schedule: 1, at: Timestamp(5), next: Some(Timestamp(9)) }])),
        request(38, Change::RemoveSchedule { user: "ana".into(), name: "none".into() }),
    ]
}

/// Checks `records` against a golden file, and returns what that holds.
fn golden(name: &str, records: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name);
    if std::env::var_os("ALLOT_BLESS").is_some() {
        std::fs::write(&path, records.iter().map(|record| hex::encode(record) + "\n").collect::<String>())
            .unwrap();
    }
    let stored: Vec<_> =
        std::fs::read_to_string(path).unwrap().lines().map(|line| hex::decode(line).unwrap()).collect();
    assert!(stored == records, "the encoding differs from golden/{name}");
    stored
}

#[test]
fn version_1_is_written_and_read_as_its_golden_files_have_it() {
    let commands = commands();
    let mut log = Log::new();
    let encoded: Vec<_> = commands.iter().map(|command| codec::encode_command(1, command).unwrap()).collect();
    let decoded: Vec<_> = golden("commands.v1.hex", &encoded)
        .iter()
        .map(|bytes| codec::decode_command(bytes).unwrap())
        .collect();
    assert_eq!(decoded, commands);

    let answers: Vec<_> = decoded.into_iter().map(|command| log.apply(command)).collect();
    let encoded: Vec<_> = answers.iter().map(|answer| codec::encode_result(1, answer).unwrap()).collect();
    assert!(
        golden("answers.v1.hex", &encoded)
            .iter()
            .map(|bytes| codec::decode_result(bytes).unwrap())
            .eq(answers)
    );
    assert_eq!(log.counts(JobId(1)), [14, 3, 2, 0, 1]);
    assert_eq!(log.state.nodes().nominations_of(JobId(3)).count(), 1);
    assert_eq!(log.state.jobs().get(JobId(106)).unwrap().live_attempts().count(), 1);
    assert_eq!((log.state.provisioning().nodes.len(), log.state.provisioning().failures.len()), (2, 1));

    assert!(
        log.state.jobs().get(JobId(111)).unwrap().is_held()
            && log.state.schedules().get(1).unwrap().runs == 1
    );

    let mut snapshot = Vec::new();
    codec::write_snapshot(&log.state, &mut snapshot).unwrap();
    assert!(codec::read_snapshot(&mut &golden("snapshot.v1.hex", &[snapshot])[0][..]).unwrap() == log.state);
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    let error = codec::decode_command(b"C\x09anything").unwrap_err().to_string();
    assert_eq!(error, "a command is in format version 2, and this release reads only version 1");
    assert!(
        codec::read_snapshot(&mut &b"S\x09"[..])
            .unwrap_err()
            .to_string()
            .contains("snapshot is in format version 9")
    );
}

#[test]
fn damaged_commands_are_refused_or_applied_but_never_panic() {
    let mut log = Log::new();
    for command in commands() {
        let bytes = codec::encode_command(1, &command).unwrap();
        assert!(codec::decode_command(&bytes[..bytes.len() - 1]).is_err());
        assert!(codec::decode_command(&[&bytes[..], &[0]].concat()).is_err());
        for (at, value) in (2..bytes.len()).flat_map(|at| [0, 1, 0x7f, 0xfd].map(|value| (at, value))) {
            let mut damaged = bytes.clone();
            damaged[at] = value;
            if let Ok(command) = codec::decode_command(&damaged) {
                let _ = log.clone().apply(command);
            }
        }
        let _ = log.apply(command);
    }
}

#[test]
fn a_command_too_large_to_read_is_never_written() {
    let command = Command::BeginLeaderEpoch { leader: "s".repeat(codec::MAX_COMMAND_BYTES).into() };
    assert!(matches!(codec::encode_command(1, &command), Err(codec::Error::TooLarge(_))));
}
