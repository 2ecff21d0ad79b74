//! Signing in at the OpenID provider, and through a login node.

use std::time::Duration;

use allot_model::{Digest, Identity, LINK_ALLOWED_FOR, Role, TokenHash, TokenId, TokenTerms};
use allot_state::{
    Change, Command, Decision, ProviderLogin, Rejection, Reply, Restore, UserChange, Vouch, codec,
};

use crate::log::{ADMIN, Log, add_user, snapshot};

const HOUR: Duration = Duration::from_secs(3600);

/// The subject and the token both come from the name.
fn sign_in(log: &mut Log, name: &str) -> Result<TokenHash, Rejection> {
    let (subject, hash) = (Digest::of(name.as_bytes()), TokenHash::of(&format!("login of {name}")));
    let login = ProviderLogin { subject, name: name.into(), groups: Vec::new(), hash, lifetime: HOUR };
    log.apply(Command::Login(login.into())).map(|_| hash)
}

fn allow_link(log: &mut Log, author: TokenId, user: &str) -> Result<(), Rejection> {
    log.request(author, Change::User(UserChange::AllowLink(user.into()))).map(drop)
}

fn create_token(log: &mut Log, user: &str, role: Role, terms: TokenTerms) -> TokenId {
    let identity = Identity { user: user.into(), groups: Vec::new(), role };
    let hash = TokenHash::of(&format!("{user} {}", log.state.index()));
    match log.request(ADMIN, Change::CreateToken { identity, hash, terms }) {
        Ok(Reply::TokenCreated(token)) => token,
        other => panic!("{other:?}"),
    }
}

fn restore_into(new: &mut Log, old: &Log) {
    let bytes = snapshot(&old.state);
    new.request(ADMIN, Change::Restore(Restore::Piece { offset: 0, data: bytes[..].into() })).unwrap();
    let finish = Restore::Finish { checksum: Digest::of(&bytes), cluster: 7, skip_ids: 1000 };
    new.request(ADMIN, Change::Restore(finish)).unwrap();
}

#[test]
fn a_first_sign_in_becomes_an_existing_user_only_if_that_was_arranged() {
    let mut log = Log::at_version(2);
    for user in ["ana", "bo"] {
        log.request(ADMIN, Change::User(UserChange::Add { user: user.into(), groups: Vec::new() })).unwrap();
    }
    let [bo, cy] = ["bo", "cy"].map(|user| add_user(&mut log, user));
    sign_in(&mut log, "ana").unwrap();
    assert_eq!(allow_link(&mut log, ADMIN, "ana"), Err(Rejection::AlreadyLinked("ana".into())));
    for user in ["bo", "cy"] {
        assert_eq!(sign_in(&mut log, user), Err(Rejection::NotLinked(user.into())));
    }

    assert_eq!(allow_link(&mut log, cy, "bo"), Err(Rejection::NotAdmin));
    allow_link(&mut log, bo, "bo").unwrap();
    allow_link(&mut log, ADMIN, "cy").unwrap();
    sign_in(&mut log, "bo").unwrap();
    log.now = log.now + LINK_ALLOWED_FOR;
    assert_eq!(sign_in(&mut log, "cy"), Err(Rejection::NotLinked("cy".into())));
}

#[test]
fn a_restore_ends_the_sign_ins_under_the_name_of_the_new_clusters_admin() {
    let mut old = Log::at_version(2);
    let logins = ["ana", "bo"].map(|user| sign_in(&mut old, user).unwrap());
    let mut new = Log::at_version(2);
    create_token(&mut new, "ana", Role::Admin, TokenTerms::default());
    restore_into(&mut new, &old);
    assert_eq!(logins.map(|hash| new.state.tokens().find(&hash).is_some()), [false, true]);
}

#[test]
fn a_login_nodes_groups_end_when_its_last_token_expires() {
    let groups = |log: &Log| log.state.users().get("ana").unwrap().groups.join(" ");
    let mut log = Log::at_version(2);
    let [first, _] = [HOUR, 2 * HOUR].map(|lifetime| {
        let terms = TokenTerms { lifetime: Some(lifetime), pools: vec!["default".into()], vouches: true };
        create_token(&mut log, "login1", Role::Node, terms)
    });
    let vouch = Vouch { user: "ana".into(), groups: vec!["ml".into()], hash: TokenHash::of("vouched") };
    log.request(first, Change::Vouch(vouch.into())).unwrap();
    assert!(codec::read_snapshot(&mut &snapshot(&log.state)[..]).unwrap() == log.state);

    let mut restored = Log::at_version(2);
    restored.now = log.now + 3 * HOUR;
    restore_into(&mut restored, &log);
    assert_eq!(groups(&restored), "");

    for left in ["ml", ""] {
        assert_eq!(log.state.next_idle_entry(), Some(log.now + HOUR));
        log.now = log.now + HOUR;
        log.decide(Decision::Tick).unwrap();
        assert_eq!(groups(&log), left);
    }
    assert_eq!(log.state.next_idle_entry(), None);
}
