//! Checks that no command panics, or leaves a state that differs from its own snapshot.
//!
//! The input's first byte says how many of the golden commands to apply first. Commands follow, with
//! [`SEPARATOR`] between them.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use allot_model::file::{JobDraft, QueueFile};
use allot_model::{RequestId, Timestamp, TokenHash, TokenId, format};
use allot_state::{Change, Command, EntryHeader, Request, State, codec};

const SEPARATOR: u8 = 0xaa;
const BUDGETS: &str = "
    [queue.root]
    max_time_limit = '2h'
    budget = { cpu_hours = 50, cost = 90, period = 'day' }
    user_budget = { gpu_hours = 5, period = 'month' }
    [pool.default]
    cost = 3
";
const JOBS: [&str; 2] = [
    "command = ['true']\ngang_size = 2\nindexes = '1,3'\nend_with_leader = true\nmax_failures = 1",
    "command = ['true']\nexclusive = true\nnot_on_nodes = 'n2'",
];

static STARTS: LazyLock<Vec<State>> = LazyLock::new(|| {
    let golden = include_str!("../../crates/state/golden/commands.v1.hex").lines();
    let golden = golden.map(|line| codec::decode_command(&hex::decode(line).unwrap()).unwrap());
    let bootstrap = Command::Bootstrap { admin: "admin".into(), token: TokenHash::of("admin") };
    let after = |state: &mut State, command| {
        apply(state, command);
        Some(state.clone())
    };
    // The last states are at the latest version. They add the jobs in `JOBS`, and then budgets over the running tasks.
    let tree = QueueFile::parse(BUDGETS).unwrap().tree;
    let change = Change::ApplyQueues { tree, source: BUDGETS.into() };
    let budgets = Command::Request(Request { id: RequestId(1000), author: TokenId(1), change });
    let submit = |(file, id): (&str, u128)| {
        let spec = JobDraft::parse(file, Path::new("/")).unwrap().resolve().unwrap();
        Command::Request(Request {
            id: RequestId(id),
            author: TokenId(1),
            change: Change::Submit(spec.into()),
        })
    };
    let jobs = JOBS.into_iter().zip(2000..).map(submit);
    let latest = [Command::RaiseVersion(format::LATEST)].into_iter().chain(jobs).chain([budgets]);
    [bootstrap].into_iter().chain(golden).chain(latest).scan(State::default(), after).collect()
});

fn apply(state: &mut State, command: Command) {
    let index = state.index() + 1;
    let _ = state.apply(EntryHeader { index, stamp: Timestamp(index * 1000) }, command, &mut Vec::new());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((start, commands)) = bytes.split_first() else { return };
    let mut state = STARTS[usize::from(*start) % STARTS.len()].clone();
    for command in commands.split(|byte| *byte == SEPARATOR).flat_map(codec::decode_command) {
        // A leader proposes only what the cluster's version can encode, and only versions that it supports.
        let is_unsupported = matches!(command, Command::RaiseVersion(version) if version > format::LATEST);
        if !is_unsupported && codec::encode_command(state.version(), &command).is_ok() {
            apply(&mut state, command);
        }
    }
    let mut snapshot = Vec::new();
    codec::write_snapshot(&state, &mut snapshot).unwrap();
    assert!(codec::read_snapshot(&mut &snapshot[..]).unwrap() == state, "the snapshot differs");
});
