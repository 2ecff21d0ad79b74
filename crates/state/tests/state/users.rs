//! Users, their groups and their own tokens, and the nodes and pools that are closed to some of them.

use std::time::Duration;

use allot_model::{
    AttemptId, Digest, End, Identity, JobChange, JobId, Name, Overlap, Recurrence, Role, TaskId, Timestamp,
    TokenHash, TokenId, TokenTerms, UserRemoved,
};
use allot_state::{
    Change, Command, CommandResult, Decision, Firing, NodeSpec, ProviderLogin, Rejection, Reply, Restore,
    Stale, TokenChoice, UserChange, codec,
};

use crate::log::{ADMIN, Log, add_user, blob, node, queues, snapshot, submission, submission_with, upload};

const HOUR: Duration = Duration::from_secs(3600);

fn names(list: &str) -> Vec<Name> {
    list.split_whitespace().map(Into::into).collect()
}

/// `holder` is a user's name, followed by groups.
fn create(
    log: &mut Log,
    author: TokenId,
    holder: &str,
    role: Role,
    lifetime: Option<Duration>,
) -> CommandResult {
    let mut groups = names(holder);
    let identity = Identity { user: groups.remove(0), groups, role };
    let hash = TokenHash::of(&log.state.index().to_string());
    log.request(
        author,
        Change::CreateToken { identity, hash, terms: TokenTerms { lifetime, ..TokenTerms::default() } },
    )
}

fn id(result: CommandResult) -> TokenId {
    let Ok(Reply::TokenCreated(token)) = result else { panic!("{result:?}") };
    token
}

fn token(log: &mut Log, holder: &str) -> TokenId {
    id(create(log, ADMIN, holder, Role::User, None))
}

fn sign_in(log: &mut Log, author: TokenId, is_link: bool) -> TokenId {
    let hash = TokenHash::of(&log.state.index().to_string());
    log.request(author, Change::SignIn { hash, is_link }).unwrap();
    log.state.tokens().find(&hash).unwrap().id
}

fn groups_of(log: &Log, token: TokenId) -> String {
    log.state.tokens().get(token).unwrap().identity.groups.join(" ")
}

fn set_groups(log: &mut Log, user: &str, groups: &str) -> CommandResult {
    log.request(ADMIN, Change::User(UserChange::SetGroups { user: user.into(), groups: names(groups) }))
}

fn remove(log: &mut Log, user: &str) -> CommandResult {
    log.request(ADMIN, Change::User(UserChange::Remove(user.into())))
}

fn submit(log: &mut Log, author: TokenId, file: &str) -> JobId {
    let result = log.request(author, submission(file));
    let Ok(Reply::Submitted { job, .. }) = result else { panic!("{result:?}") };
    job
}

fn number_of(log: &Log, job: JobId) -> u64 {
    log.state.jobs().get(job).unwrap().user_number
}

fn add_schedule(log: &mut Log, author: TokenId) {
    let Change::Submit(spec) = submission("") else { unreachable!() };
    let recurrence = Recurrence {
        name: "s".into(),
        cron: "@daily".into(),
        time_zone: "UTC".into(),
        overlap: Overlap::Allow,
    };
    log.request(author, Change::SetSchedule { recurrence, spec, first: Timestamp(1) }).unwrap();
}

/// Fires the user's schedule, and returns the groups of its job if it made one.
fn fire(log: &mut Log, user: &str) -> Option<String> {
    let schedule = |log: &Log| log.state.schedules().named(&user.into(), &"s".into()).unwrap().clone();
    let before = schedule(log);
    let at = before.next.unwrap();
    log.decide_one(Decision::Fire(vec![Firing { schedule: before.id, at, next: Some(at + HOUR) }])).unwrap();
    let job = schedule(log).last_job.filter(|job| Some(*job) != before.last_job)?;
    Some(log.state.jobs().get(job).unwrap().owner.groups.join(" "))
}

fn restored(old: &Log, after: Duration) -> Log {
    let bytes = snapshot(&old.state);
    let mut new = Log::at_version(2);
    new.now = old.now + after;
    new.request(ADMIN, Change::Restore(Restore::Piece { offset: 0, data: bytes[..].into() })).unwrap();
    let finish = Restore::Finish { checksum: Digest::of(&bytes), cluster: 7, skip_ids: 1000 };
    new.request(ADMIN, Change::Restore(finish)).unwrap();
    new
}

fn assert_survives_a_snapshot(log: &Log) {
    assert!(codec::read_snapshot(&mut &snapshot(&log.state)[..]).unwrap() == log.state);
}

#[test]
fn a_change_of_groups_reaches_tokens_sessions_schedules_and_waiting_tasks_and_stops_nothing() {
    let mut log = Log::at_version(2);
    log.request(ADMIN, queues("[pool.default]\nallow = ['@ml']")).unwrap();
    let n1 = log.join("n1", "cpu=4");
    let ana = token(&mut log, "ana eng");
    let session = sign_in(&mut log, ana, false);
    add_schedule(&mut log, ana);
    let job = submit(&mut log, ana, "count = 2");
    assert_eq!(log.start(job, n1, 1), Err(Stale::WrongPool));

    set_groups(&mut log, "ana", "ml").unwrap();
    assert_eq!([groups_of(&log, ana), groups_of(&log, session)], ["ml", "ml"]);
    assert_eq!(fire(&mut log, "ana").as_deref(), Some("ml"));
    log.start(job, n1, 1).unwrap();

    set_groups(&mut log, "ana", "").unwrap();
    assert_eq!(log.start(job, n1, 1), Err(Stale::WrongPool));
    assert_eq!(log.counts(job), [1, 1, 0, 0, 0]);
    assert_eq!(fire(&mut log, "ana").as_deref(), Some(""));
    assert_survives_a_snapshot(&log);
}

#[test]
fn a_retry_uses_the_groups_that_the_owner_has_now() {
    let mut log = Log::at_version(2);
    log.request(ADMIN, queues("[queue.default]\nsubmit = ['@ml']")).unwrap();
    let ana = token(&mut log, "ana ml");
    let job = submit(&mut log, ana, "");
    log.cancel(job);
    let change = JobChange::Retry { tasks: Vec::new(), memory: None, time_limit: None };
    let retry = Change::Job { job: job.into(), change: change.into() };
    set_groups(&mut log, "ana", "").unwrap();
    assert!(matches!(log.request(ana, retry.clone()), Err(Rejection::MayNotSubmit { .. })));
    set_groups(&mut log, "ana", "ml").unwrap();
    log.request(ana, retry).unwrap();
}

#[test]
fn a_schedule_outlasts_a_sign_in_but_not_an_ordinary_token() {
    let mut log = Log::at_version(2);
    let hash = TokenHash::of("login");
    let subject = Digest::of(b"subject");
    let login = ProviderLogin { subject, name: "ana".into(), groups: names("ml"), hash, lifetime: HOUR };
    log.apply(Command::Login(login.into())).unwrap();
    let ana = log.state.tokens().find(&hash).unwrap().id;
    let bob = id(create(&mut log, ADMIN, "bob", Role::User, Some(HOUR)));
    [ana, bob].into_iter().for_each(|author| add_schedule(&mut log, author));
    log.now = log.now + 2 * HOUR;
    assert_eq!([fire(&mut log, "ana"), fire(&mut log, "bob")], [Some("ml".into()), None]);
}

#[test]
fn a_sign_in_revives_no_schedule_whose_group_was_revoked_at_version_1() {
    let mut log = Log::new();
    let old = token(&mut log, "ana ml");
    add_schedule(&mut log, old);
    log.request(ADMIN, Change::RevokeTokens(TokenChoice::Id(old))).unwrap();
    log.apply(Command::RaiseVersion(2)).unwrap();
    let (subject, hash) = (Digest::of(b"subject"), TokenHash::of("login"));
    let login = ProviderLogin { subject, name: "ana".into(), groups: Vec::new(), hash, lifetime: HOUR };
    log.request(ADMIN, Change::User(UserChange::AllowLink("ana".into()))).unwrap();
    log.apply(Command::Login(login.into())).unwrap();
    assert_eq!(fire(&mut log, "ana"), None);

    set_groups(&mut log, "ana", "eng").unwrap();
    assert_eq!(fire(&mut log, "ana").as_deref(), Some("eng"));
}

#[test]
fn a_former_admin_retries_a_job_as_an_ordinary_user() {
    let mut log = Log::at_version(2);
    let admin = id(create(&mut log, ADMIN, "ana", Role::Admin, None));
    let ordinary = token(&mut log, "ana");
    let job = submit(&mut log, admin, "");
    let role_after_retry = |log: &mut Log| {
        log.cancel(job);
        let change = JobChange::Retry { tasks: Vec::new(), memory: None, time_limit: None }.into();
        log.request(ordinary, Change::Job { job: job.into(), change }).unwrap();
        log.state.jobs().get(job).unwrap().owner.role
    };
    assert_eq!(role_after_retry(&mut log), Role::Admin);
    log.request(ADMIN, Change::RevokeTokens(TokenChoice::Id(admin))).unwrap();
    assert_eq!(role_after_retry(&mut log), Role::User);
    assert_survives_a_snapshot(&log);
}

#[test]
fn a_new_token_adds_its_groups_to_the_user_and_stops_no_schedule() {
    let mut log = Log::at_version(2);
    let old = token(&mut log, "ana eng");
    add_schedule(&mut log, old);
    let [new, plain] = ["ana ml", "ana"].map(|holder| token(&mut log, holder));
    assert_eq!([old, new, plain].map(|token| groups_of(&log, token)), ["eng ml"; 3]);
    log.request(ADMIN, Change::RevokeTokens(TokenChoice::Id(old))).unwrap();
    assert_eq!(fire(&mut log, "ana").as_deref(), Some("eng ml"));

    let many = Vec::from_iter((0..127).map(|n| format!("g{n}"))).join(" ");
    let result = create(&mut log, ADMIN, &format!("ana {many}"), Role::User, None);
    assert_eq!((result, groups_of(&log, new)), (Err(Rejection::TooManyGroups(128)), "eng ml".into()));
}

#[test]
fn removing_a_user_ends_their_tokens_and_schedules_and_their_number_is_not_used_again() {
    let mut log = Log::at_version(2);
    let ana = add_user(&mut log, "ana");
    let session = sign_in(&mut log, ana, false);
    let node_of_that_name = id(create(&mut log, ADMIN, "ana", Role::Node, None));
    add_schedule(&mut log, ana);
    let job = submit(&mut log, ana, "");
    let number = number_of(&log, job);
    assert_eq!(log.request(ana, Change::User(UserChange::Remove("admin".into()))), Err(Rejection::NotAdmin));
    assert_eq!(remove(&mut log, "admin"), Err(Rejection::LastAdmin));

    let removed = UserRemoved { tokens: 2, schedules: names("s"), jobs: vec![job], live_jobs: 1 };
    assert_eq!(remove(&mut log, "ana"), Ok(Reply::UserRemoved(removed.into())));
    assert_eq!(remove(&mut log, "ana"), Err(Rejection::NoSuchUser("ana".into())));
    let exists = [ana, session, node_of_that_name].map(|token| log.state.tokens().get(token).is_some());
    assert_eq!((exists, log.state.schedules().all().count()), ([false, false, true], 0));

    let second = token(&mut log, "ana");
    let later = submit(&mut log, second, "");
    assert_eq!([number_of(&log, job), number_of(&log, later)], [number, number + 1]);
    assert_survives_a_snapshot(&log);
}

#[test]
fn a_later_user_with_the_same_name_gets_no_job_or_file_of_the_removed_one() {
    let mut log = Log::new();
    let ana = add_user(&mut log, "ana");
    let unnumbered = submit(&mut log, ana, "");
    log.cancel(unnumbered);
    log.apply(Command::RaiseVersion(2)).unwrap();
    let n1 = log.join("n1", "cpu=1");
    let [finished, running] = [(); 2].map(|()| submit(&mut log, ana, "outputs = ['a', 'b']"));
    log.cancel(finished);
    log.start(running, n1, 1).unwrap();
    for (byte, public) in [(1, false), (2, true)] {
        log.request(ana, upload(byte, None)).unwrap();
        log.request(ana, Change::PinBlob { digest: blob(byte), public }).unwrap();
    }
    let managed = |log: &Log, token| {
        let identity = &log.state.tokens().get(token).unwrap().identity;
        [unnumbered, finished, running]
            .map(|id| log.state.may_manage(identity, log.state.jobs().get(id).unwrap()))
    };
    assert_eq!(managed(&log, ana), [true; 3]);

    remove(&mut log, "ana").unwrap();
    let later = token(&mut log, "ana ml");
    assert_eq!([managed(&log, later), managed(&log, ADMIN)], [[false; 3], [true; 3]]);
    let refusal = Rejection::NotOwner { job: running, owner: "ana (removed)".into() };
    assert_eq!(log.request(later, Change::Cancel { job: running.into(), grace: None }), Err(refusal));
    set_groups(&mut log, "ana", "eng").unwrap();

    let attempt = AttemptId { task: TaskId { job: running, group: 0, index: 0 }, number: 1 };
    log.request(ADMIN, upload(3, Some(attempt))).unwrap();
    log.exit(n1, (running, 0, 1), End::Exited(0));
    for byte in [1, 3] {
        assert!(log.state.blobs().get(blob(byte)).is_some());
        assert_eq!(log.request(later, submission_with(byte)), Err(Rejection::NoSuchBlob(blob(byte))));
    }
    log.request(later, submission_with(2)).unwrap();
    assert_eq!(log.request(later, Change::RemoveBlob(blob(2))), Err(Rejection::NotYourBlob(blob(2))));

    for job in [unnumbered, finished] {
        let change = JobChange::Retry { tasks: Vec::new(), memory: None, time_limit: None }.into();
        log.request(ADMIN, Change::Job { job: job.into(), change }).unwrap();
    }
    assert_eq!(managed(&log, later), [false; 3]);
    for job in [unnumbered, finished, running] {
        assert!(log.state.jobs().get(job).unwrap().owner.groups.is_empty());
    }
    assert_survives_a_snapshot(&log);
}

#[test]
fn an_owner_that_an_adapter_names_has_a_number_and_no_groups_of_their_own() {
    let mut log = Log::at_version(2);
    let adapter = id(create(&mut log, ADMIN, "kube", Role::Adapter, None));
    let Change::Submit(spec) = submission("") else { unreachable!() };
    let owner = Identity { user: "bo".into(), groups: names("ml"), role: Role::User };
    log.request(adapter, Change::SubmitFor { owner, spec }).unwrap();
    let bo = log.state.users().get("bo").unwrap().clone();
    assert_eq!((number_of(&log, JobId(1)), bo.number, bo.groups.len()), (2, 2, 0));

    set_groups(&mut log, "bo", "eng").unwrap();
    assert_eq!(log.state.jobs().get(JobId(1)).unwrap().owner.groups, names("ml"));
    assert!(log.state.users().get("kube").is_none());
}

#[test]
fn users_create_their_own_tokens_with_no_more_rights_or_time() {
    let mut log = Log::at_version(2);
    let ana = id(create(&mut log, ADMIN, "ana ml", Role::User, Some(HOUR)));
    let end = log.now + HOUR;
    for (holder, role) in
        [("bo", Role::User), ("ana eng", Role::User), ("ana", Role::Admin), ("ana", Role::Node)]
    {
        assert_eq!(create(&mut log, ana, holder, role, None), Err(Rejection::NotAdmin));
    }
    assert_eq!(create(&mut log, ana, "ana", Role::User, Some(2 * HOUR)), Err(Rejection::OutlivesAuthor(end)));
    for (parent, is_link) in [(ana, false), (ana, true), (ADMIN, false)] {
        let browser = sign_in(&mut log, parent, is_link);
        assert_eq!(create(&mut log, browser, "ana", Role::User, None), Err(Rejection::WrongRole));
    }

    log.now = log.now + HOUR / 2;
    let new = id(create(&mut log, ana, "ana", Role::User, None));
    assert_eq!(
        (groups_of(&log, new), log.state.tokens().get(new).unwrap().expires_at),
        ("ml".into(), Some(end))
    );
    let results = Vec::from_iter((0..15).map(|_| create(&mut log, new, "ana", Role::User, None)));
    assert!(results[13].is_ok());
    assert_eq!(results[14], Err(Rejection::TooManyTokensOf("ana".into())));
}

#[test]
fn a_users_expired_tokens_do_not_fill_the_table() {
    let mut log = Log::at_version(2);
    let ana = add_user(&mut log, "ana");
    for _ in 0..100 {
        create(&mut log, ana, "ana", Role::User, Some(HOUR)).unwrap();
        log.now = log.now + HOUR;
    }
    assert!(log.state.tokens().named(&"ana".into()).count() < 20);
}

#[test]
fn version_1_has_no_users() {
    let mut log = Log::new();
    let [first, second] = ["ana eng", "ana ml"].map(|holder| token(&mut log, holder));
    assert_eq!([groups_of(&log, first), groups_of(&log, second)], ["eng", "ml"]);
    assert_eq!(create(&mut log, first, "ana", Role::User, None), Err(Rejection::NotAdmin));
    let job = submit(&mut log, first, "");
    assert_eq!((number_of(&log, job), log.state.users().get("ana")), (0, None));
    assert_survives_a_snapshot(&log);
}

#[test]
fn tokens_and_schedules_keep_their_rights_when_the_version_rises_or_an_old_backup_is_restored() {
    let mut old = Log::new();
    let [eng, ml] = ["ana all eng", "ana all ml"].map(|holder| token(&mut old, holder));
    let admin = id(create(&mut old, ADMIN, "ana all", Role::Admin, None));
    create(&mut old, ADMIN, "ana", Role::User, Some(HOUR)).unwrap();
    let gone = token(&mut old, "bo ml");
    [eng, gone].into_iter().for_each(|author| add_schedule(&mut old, author));
    let jobs = [eng, ml, gone].map(|author| submit(&mut old, author, ""));
    old.now = old.now + 2 * HOUR;
    old.request(ADMIN, Change::RevokeTokens(TokenChoice::Id(gone))).unwrap();
    let mut raised = old.clone();
    raised.apply(Command::RaiseVersion(2)).unwrap();

    for mut log in [raised, restored(&old, HOUR)] {
        for token in [eng, ml, admin] {
            assert_eq!(log.state.tokens().get(token), old.state.tokens().get(token));
        }
        let view = log.state.user_view(log.state.users().get("ana").unwrap(), log.now);
        assert_eq!((view.groups, view.token_groups, view.role), (names("all"), names("eng ml"), Role::Admin));
        let bo = log.state.users().get("bo").unwrap().number;
        assert_eq!(jobs.map(|job| number_of(&log, job)), [view.number, view.number, bo]);
        assert!(view.number > 0 && view.number != bo);
        assert_eq!([fire(&mut log, "ana"), fire(&mut log, "bo")], [Some("all eng".into()), None]);

        let rotated = id(create(&mut log, ml, "ana", Role::User, None));
        assert_eq!(groups_of(&log, rotated), "all ml");
        set_groups(&mut log, "ana", "ops").unwrap();
        assert_eq!([eng, ml, admin, rotated].map(|token| groups_of(&log, token)), ["ops"; 4]);
        assert_survives_a_snapshot(&log);
    }
}

#[test]
fn a_restore_reuses_no_users_number() {
    for version in [1, 2] {
        let mut old = Log::at_version(version);
        add_user(&mut old, "ana");
        let mut lost = old.clone();
        lost.apply(Command::RaiseVersion(2)).unwrap();
        let [first, second] = [HOUR, 2 * HOUR].map(|after| restored(&old, after));
        let numbers = [lost, first, second].map(|mut log| {
            add_user(&mut log, "bo");
            log.state.users().get("bo").unwrap().number
        });
        assert!(numbers[0] + 1000 < numbers[1] && numbers[1] < numbers[2], "{numbers:?}");
    }
}

#[test]
fn a_node_that_is_not_shared_starts_only_the_tasks_of_admins_and_of_its_user() {
    let mut log = Log::at_version(2);
    let n1 = log.join("n1", "cpu=8");
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    let [admins, anas, bos] = [ADMIN, ana, bo].map(|author| submit(&mut log, author, "count = 2"));
    log.start(bos, n1, 1).unwrap();

    log.apply(Command::Join(NodeSpec { only_user: Some("ana".into()), ..node("n1", "cpu=8") })).unwrap();
    assert_eq!(
        [admins, anas, bos].map(|job| log.start(job, n1, 1)),
        [Ok(()), Ok(()), Err(Stale::SelectorMismatch)]
    );
    assert_eq!(log.counts(bos), [1, 1, 0, 0, 0]);
    assert_survives_a_snapshot(&log);

    log.join("n1", "cpu=8");
    log.start(bos, n1, 1).unwrap();
    assert!(log.state.nodes().only_users().is_empty());
}

#[test]
fn a_file_that_closes_a_pool_closes_the_unnamed_ones_once_it_is_applied_at_version_2() {
    let closed = "[pool.gpus]\nallow = ['@ml']\n[pool.named]";
    let mut log = Log::new();
    let ana = add_user(&mut log, "ana");
    let may_use = |log: &mut Log, author, pool: &str| {
        log.request(author, submission(&format!("pool = '{pool}'"))).is_ok()
    };
    log.request(ADMIN, queues(closed)).unwrap();
    log.apply(Command::RaiseVersion(2)).unwrap();
    assert!(may_use(&mut log, ana, "gpu"));

    log.request(ADMIN, queues(closed)).unwrap();
    assert_eq!(
        ["gpu", "gpus", "named", "default"].map(|pool| may_use(&mut log, ana, pool)),
        [false, false, true, true]
    );
    assert!(may_use(&mut log, ADMIN, "gpu"));

    log.request(ADMIN, queues("[pool.gpus]\nallow = ['*']")).unwrap();
    assert!(may_use(&mut log, ana, "gpu"));
}
