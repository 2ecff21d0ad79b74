//! Each user's share of a server. Their calls wait for their own turns, so a flood queues up behind itself, and the
//! log, the agents and everyone else see only a few hundred of its calls at a time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allot_model::{Identity, Name, limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Rule, Size};

use crate::error::{Error, Result};

/// A small call takes one.
const TURNS: usize = 256;
const TURNS_OF_A_LARGE_CALL: u32 = 16;
const FIRST_SWEEP: usize = 1024;

/// By role and name. Calls that need no token have a share for each path.
#[derive(Default)]
pub(crate) struct Shares(Mutex<HashMap<(&'static str, Option<Name>), Share>>);

#[derive(Clone)]
struct Share {
    open: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

/// An open call.
pub(crate) struct Ticket {
    _open: OwnedSemaphorePermit,
    turns: Arc<Semaphore>,
    cost: u32,
    turn: Mutex<Option<OwnedSemaphorePermit>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shares {
    pub(super) fn ticket(&self, rule: &Rule, identity: Option<&Identity>) -> Result<Ticket> {
        let key = identity
            .map_or((rule.path, None), |identity| (identity.role.as_str(), Some(identity.user.clone())));
        let mut shares = lock(&self.0);
        if shares.len() >= FIRST_SWEEP && shares.len() == shares.capacity() {
            shares.retain(|_, share| share.open.available_permits() < limits::CALLS_PER_USER);
            // So that the next sweep is as far off as this one was long.
            let in_use = shares.len();
            shares.reserve(in_use);
        }
        let new = || Share {
            open: Semaphore::new(limits::CALLS_PER_USER).into(),
            turns: Semaphore::new(TURNS).into(),
        };
        let Share { open, turns } = shares.entry(key).or_insert_with(new).clone();
        let _open = open.try_acquire_owned().map_err(|_| {
            let most = limits::CALLS_PER_USER;
            Error::unavailable(format!("one user may have at most {most} calls open on a server"))
        })?;
        let cost = match rule.size {
            Size::Small => 1,
            Size::Large => TURNS_OF_A_LARGE_CALL,
            Size::Watch | Size::Session | Size::Dialogue => 0,
        };
        Ok(Ticket { _open, turns, cost, turn: Mutex::default() })
    }
}

impl Ticket {
    /// Returns at once if it has one.
    pub(super) async fn take_turn(&self) {
        if lock(&self.turn).is_none() {
            let turn = self.turns.clone().acquire_many_owned(self.cost).await;
            *lock(&self.turn) = turn.ok();
        }
    }

    /// For a large request, which must not wait: unread, it would stall the calls that share its connection.
    pub(super) fn seize_turn(&self) -> Result<()> {
        let turn = self.turns.clone().try_acquire_many_owned(TURNS_OF_A_LARGE_CALL).map_err(|_| {
            let most = TURNS as u32 / TURNS_OF_A_LARGE_CALL;
            Error::unavailable(format!("one user may have at most {most} large calls under way on a server"))
        })?;
        *lock(&self.turn) = Some(turn);
        Ok(())
    }

    pub(super) fn yield_turn(&self) {
        lock(&self.turn).take();
    }
}

#[cfg(test)]
mod tests {
    use allot_model::Role;
    use futures_util::FutureExt;

    use super::*;
    use crate::auth::{Audience, Reads};

    const SMALL: Rule = Rule { path: "/", audience: Audience::Users, reads: Reads::Local, size: Size::Small };

    fn user(name: &str) -> Identity {
        Identity { user: name.into(), groups: Default::default(), role: Role::User }
    }

    #[test]
    fn a_flood_waits_behind_itself_and_then_is_refused() {
        let shares = Shares::default();
        let open = |name| shares.ticket(&SMALL, Some(&user(name)));
        let flood = Vec::from_iter((0..limits::CALLS_PER_USER).map(|_| open("ana").unwrap()));
        let served = flood.iter().take_while(|ticket| ticket.take_turn().now_or_never().is_some()).count();
        assert_eq!(served, TURNS);
        assert!(open("ana").err().unwrap().message.contains("at most 4096 calls"));
        assert!(flood[TURNS].seize_turn().unwrap_err().message.contains("at most 16 large calls"));
        assert!(open("bo").unwrap().take_turn().now_or_never().is_some());

        flood[0].yield_turn();
        assert!(flood[TURNS].take_turn().now_or_never().is_some());
    }

    #[test]
    fn only_idle_shares_are_forgotten() {
        let shares = Shares::default();
        let _open = shares.ticket(&SMALL, Some(&user("ana"))).unwrap();
        (0..100_000).for_each(|n| drop(shares.ticket(&SMALL, Some(&user(&format!("u{n}"))))));
        let kept = lock(&shares.0);
        assert!(kept.len() < 4 * FIRST_SWEEP && kept.contains_key(&("user", Some("ana".into()))));
    }
}
