//! Links and sessions for browsers.

use std::time::Duration;

use allot_model::{Identity, Role, Timestamp, TokenHash, TokenId, TokenTerms};
use allot_state::{Change, Rejection, Reply, TokenChoice};

use crate::log::{ADMIN, Log, submission};

fn sign_in(log: &mut Log, author: TokenId, secret: &str, is_link: bool) -> Result<TokenId, Rejection> {
    log.request(author, Change::SignIn { hash: TokenHash::of(secret), is_link })?;
    Ok(log.state.tokens().find(&TokenHash::of(secret)).unwrap().id)
}

#[test]
fn a_link_works_once_and_its_session_ends_with_the_token_that_it_came_from() {
    let mut log = Log::new();
    let lifetime = Duration::from_secs(7200);
    let identity = Identity { user: "ana".into(), groups: Vec::new(), role: Role::User };
    let terms = TokenTerms { lifetime: Some(lifetime), ..TokenTerms::default() };
    let Ok(Reply::TokenCreated(ana)) =
        log.request(ADMIN, Change::CreateToken { identity, hash: TokenHash::of("ana"), terms })
    else {
        panic!()
    };
    let link = sign_in(&mut log, ana, "link", true).unwrap();
    assert_eq!(log.request(link, submission("")), Err(Rejection::WrongRole));

    let session = sign_in(&mut log, link, "session", false).unwrap();
    assert_eq!(sign_in(&mut log, link, "again", false), Err(Rejection::UnknownAuthor));
    assert_eq!(sign_in(&mut log, session, "longer", false), Err(Rejection::WrongRole));
    assert_eq!(log.state.tokens().get(session).unwrap().expires_at, Some::<Timestamp>(log.now + lifetime));
    log.request(session, submission("")).unwrap();

    log.request(ADMIN, Change::RevokeTokens(TokenChoice::Id(ana))).unwrap();
    assert_eq!(log.request(session, submission("")), Err(Rejection::UnknownAuthor));
}

#[test]
fn repeated_sign_ins_keep_a_bounded_number_of_tokens() {
    let mut log = Log::new();
    for n in 0..200 {
        sign_in(&mut log, ADMIN, &n.to_string(), n % 2 == 0).unwrap();
    }
    assert_eq!(log.state.tokens().starting_at(TokenId(0)).count(), 1 + 2 * 32);
}
