//! From a command to the next state.

mod adapters;
mod blobs;
mod books;
mod dependencies;
mod drains;
mod epochs;
mod nodes;
mod preemption;
mod requests;
mod retries;
mod scaling;
mod schedules;
mod starts;
mod tasks;
mod updates;

use allot_model::{Act, Event, Identity, Name, NodeId, Role, Timestamp, TokenHash, TokenTerms};

use crate::{
    Change, Command, CommandResult, Decision, Exit, LeaderEpoch, Preemption, Rejection, Reply, Stale, State,
    TaskPlacement,
};

/// Where a command stands in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryHeader {
    pub index: u64,
    /// The leader's wall clock when it wrote the entry.
    pub stamp: Timestamp,
}

impl State {
    /// Applies one command, and adds what happened to `events`. A rejected command only lets time pass, but that exits
    /// stand even if their refill is of an earlier reign.
    pub fn apply(&mut self, moment: EntryHeader, command: Command, events: &mut Vec<Event>) -> CommandResult {
        self.requests.let_time_pass(moment.stamp.since(self.stamp));
        self.clock = self.clock_at(moment.stamp);
        self.stamp = moment.stamp;
        self.advance_to(moment.index);
        self.blobs.let_time_pass(self.clock);
        self.close_usage(self.clock);
        let mut step = Step { state: self, events };
        step.end_backoffs();
        step.enforce_deadlines();
        step.dispatch(command)
    }

    /// The state that these exits will leave, in an entry stamped `now`.
    pub fn apply_speculatively(&self, exits: &[(NodeId, Exit)], now: Timestamp) -> Self {
        let mut state = Self { clock: self.clock_at(now), stamp: now, ..self.clone() };
        let mut step = Step { state: &mut state, events: &mut Vec::new() };
        exits.iter().for_each(|(node, exit)| step.take_exit(*node, *exit));
        state
    }

    /// What a change would answer, and the state that it would leave.
    pub fn dry_run(&self, author: &Identity, change: Change) -> Result<(Reply, Self), Rejection> {
        let mut state = self.clone();
        let reply = Step { state: &mut state, events: &mut Vec::new() }.change(author, change)?;
        Ok((reply, state))
    }
}

/// A state in the middle of one command.
struct Step<'a> {
    state: &'a mut State,
    events: &'a mut Vec<Event>,
}

impl Step<'_> {
    fn dispatch(&mut self, command: Command) -> CommandResult {
        match command {
            Command::Bootstrap { admin, token } => self.found(admin, token),
            Command::Request(request) => self.request(request),
            Command::Join(spec) => self.join(spec).map(Reply::Joined),
            Command::Exits { exits, refill } => {
                exits.into_iter().for_each(|(node, exit)| self.take_exit(node, exit));
                refill.map_or(Ok(Reply::Done), |(leader_epoch, runs)| {
                    self.dispatch(Command::Decide { leader_epoch, decision: Decision::Plan(runs) })
                })
            }
            Command::NodeRejoined { node, settled } => {
                self.welcome_back(node, settled);
                Ok(Reply::Done)
            }
            Command::Health { node, fault } => {
                self.note_fault(node, fault);
                Ok(Reply::Done)
            }
            Command::Drained { node, drain, unsaved } => {
                self.finish_drain(node, drain, unsaved);
                Ok(Reply::Done)
            }
            Command::BeginLeaderEpoch { leader } => {
                self.state.leader_epoch = LeaderEpoch(self.state.index);
                self.events.push(Event::LeaderElected { leader });
                Ok(Reply::LeaderEpochBegan(self.state.leader_epoch))
            }
            Command::RaiseVersion(version) => {
                if version > self.state.version() {
                    self.state.upgrades = version - 1;
                    self.events.push(Event::VersionRaised { version });
                }
                Ok(Reply::Done)
            }
            Command::Record { act, by } => {
                self.events.push(Event::Administered { act, by });
                Ok(Reply::Done)
            }
            Command::ConsistencyCheck => Ok(Reply::ConsistencyCheck(self.state.index)),
            Command::Recover { skip_ids } => {
                self.begin_epoch(skip_ids, std::time::Duration::ZERO);
                self.events.push(Event::Recovered);
                Ok(Reply::Done)
            }
            Command::Decide { leader_epoch, .. } if leader_epoch != self.state.leader_epoch => {
                Err(Rejection::StaleLeaderEpoch)
            }
            Command::Decide { decision, .. } => Ok(self.decide(decision)),
        }
    }

    fn found(&mut self, admin: Name, token: TokenHash) -> CommandResult {
        if self.state.is_bootstrapped() {
            let is_repeat = self.state.tokens.find(&token).is_some_and(|token| token.identity.is_admin());
            return if is_repeat { Ok(Reply::Done) } else { Err(Rejection::AlreadyBootstrapped) };
        }
        self.events.push(Event::Administered { act: Act::Founded, by: admin.clone() });
        let identity = Identity { user: admin, groups: Vec::new(), role: Role::Admin };
        self.state
            .tokens
            .create(identity, token, TokenTerms::default(), self.state.stamp)
            .map(|_| Reply::Done)
    }

    fn decide(&mut self, decision: Decision) -> Reply {
        let mut stale = Vec::new();
        match decision {
            Decision::Plan(runs) => stale = self.by_gang(&runs, |run| *run, Self::start),
            Decision::Preempt(claims) => {
                stale = self.by_gang(&claims, Preemption::as_placement, Self::preempt)
            }
            Decision::Scale(steps) => stale = each(steps, |step| self.scale(step)),
            Decision::Reserve(changes) => {
                for (pool, reservations) in changes {
                    match reservations.is_empty() {
                        true => self.state.reservations.remove(&pool),
                        false => self.state.reservations.insert(pool, reservations),
                    };
                }
            }
            Decision::Admit(jobs) => stale = each(jobs, |job| self.admit(job)),
            Decision::ReleaseNominations(holds) => {
                holds.into_iter().for_each(|(job, hold)| self.state.release_nomination(job, hold))
            }
            Decision::Clocks(clocks) => {
                clocks
                    .into_iter()
                    .for_each(|(id, running)| self.state.queues.set_clock(id, running, self.state.clock));
            }
            Decision::Retire(queues) => {
                let retired = queues.into_iter().filter_map(|queue| self.state.queues.retire(queue));
                self.events.extend(retired.map(|queue| Event::QueueRemoved { queue }));
            }
            Decision::MarkLost(spells) => stale = each(spells, |spell| self.lose(spell)),
            Decision::Expire(attempts) => attempts.into_iter().for_each(|attempt| self.expire(attempt)),
            Decision::PurgeJobs(jobs) => jobs.into_iter().for_each(|job| self.forget(job)),
            Decision::Evict(blobs) => self.evict(blobs),
            Decision::Fire(firings) => stale = each(firings, |firing| self.fire(firing)),
            Decision::Tick => {}
        }
        Reply::Decided { stale }
    }

    /// As [`each`], but the parts for one gang are taken together.
    fn by_gang<T>(
        &mut self,
        parts: &[T],
        run: fn(&T) -> TaskPlacement,
        take: fn(&mut Self, &[T]) -> Result<(), Stale>,
    ) -> Vec<(u32, Stale)> {
        let units: Vec<_> = parts.chunk_by(|a, b| self.state.in_one_gang(run(a), run(b))).collect();
        let outcomes = units.into_iter().flat_map(|unit| std::iter::repeat_n(take(self, unit), unit.len()));
        each(outcomes.collect(), |outcome| outcome)
    }

    /// Notes that something has arrived or ended, so that what claims have won is open to dispute again.
    fn next_generation(&mut self) {
        self.state.generation.0 += 1;
    }
}

/// Takes each part of a decision, and returns those that no longer stood.
fn each<T>(parts: Vec<T>, mut take: impl FnMut(T) -> Result<(), Stale>) -> Vec<(u32, Stale)> {
    parts.into_iter().zip(0..).filter_map(|(part, at)| Some((at, take(part).err()?))).collect()
}
