//! A request id belongs to the token that used it.

use allot_model::{Digest, JobId, RequestId, TokenHash, TokenId};
use allot_state::{Change, Command, CommandResult, Reply, Request, Restore};

use crate::log::{ADMIN, Log, add_user, snapshot, submission};

fn send(log: &mut Log, id: u128, author: TokenId, change: Change) -> CommandResult {
    log.apply(Command::Request(Request { id: RequestId(id), author, change }))
}

fn submit(log: &mut Log, id: u128, author: TokenId) -> u64 {
    match send(log, id, author, submission("")) {
        Ok(Reply::Submitted { job, .. }) => job.0,
        other => panic!("{other:?}"),
    }
}

#[test]
fn two_callers_with_one_id_each_get_a_job_and_only_one() {
    let mut log = Log::at_version(2);
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    assert_eq!([ana, bo, ana, bo].map(|author| submit(&mut log, 77, author)), [1, 2, 1, 2]);
    assert_eq!([1, 2].map(|id| log.job(JobId(id)).user.to_string()), ["ana", "bo"]);
    log.reload();
    assert_eq!([bo, ana].map(|author| submit(&mut log, 77, author)), [2, 1]);
}

#[test]
fn a_request_from_before_the_version_rose_still_happens_once() {
    let mut log = Log::new();
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    assert_eq!([ana, bo].map(|author| submit(&mut log, 77, author)), [1, 1], "as in release 0.1");
    log.apply(Command::RaiseVersion(2)).unwrap();
    assert_eq!([ana, bo, bo].map(|author| submit(&mut log, 77, author)), [1, 2, 2]);
}

#[test]
fn an_id_from_version_1_that_equals_anothers_key_leaves_the_servers_in_agreement() {
    let mut log = Log::new();
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    let Digest(hash) = Digest::of(&[&77u128.to_le_bytes()[..], &bo.0.to_le_bytes()].concat());
    submit(&mut log, u128::from_le_bytes(*hash.first_chunk().unwrap()), ana);
    log.apply(Command::RaiseVersion(2)).unwrap();
    assert_eq!([bo, bo].map(|author| submit(&mut log, 77, author)), [2, 2]);
    log.reload();
}

#[test]
fn the_last_step_of_a_restore_can_be_repeated_although_it_renumbers_its_token() {
    let mut old = Log::at_version(2);
    old.submit("");
    let backup = snapshot(&old.state);
    let mut new = Log::at_version(2);
    let identity = new.state.tokens().get(ADMIN).unwrap().identity.clone();
    let hash = TokenHash::of("restorer");
    new.request(ADMIN, Change::CreateToken { identity, hash, terms: Default::default() }).unwrap();
    let token = |log: &Log| log.state.tokens().find(&hash).unwrap().id;

    let before = token(&new);
    send(&mut new, 70, before, Change::Restore(Restore::Piece { offset: 0, data: backup[..].into() }))
        .unwrap();
    let finish =
        Change::Restore(Restore::Finish { checksum: Digest::of(&backup), cluster: 7, skip_ids: 1000 });
    send(&mut new, 77, before, finish.clone()).unwrap();
    let after = token(&new);
    assert_ne!(before, after);
    assert_eq!([before, after].map(|author| send(&mut new, 77, author, finish.clone()).is_ok()), [true; 2]);
}

#[test]
fn an_idle_cluster_expires_the_results_of_a_burst_and_then_writes_no_more_entries() {
    let mut log = Log::at_version(2);
    let (began, burst) = (log.now, 3000);
    for id in 0..burst {
        send(&mut log, id, ADMIN, Change::Cancel { job: JobId(9).into(), grace: None }).unwrap_err();
    }
    let mut entries = 0;
    while let Some(due) = log.state.next_idle_entry() {
        log.now = due;
        log.decide(allot_state::Decision::Tick).unwrap();
        entries += 1;
        assert!(entries < 200);
    }
    assert_eq!(log.now.since(began).as_secs(), 600);
    let kept = (0..burst).filter(|id| log.state.request_result(RequestId(*id), ADMIN).is_some());
    assert!(kept.count() <= 1024);
}
