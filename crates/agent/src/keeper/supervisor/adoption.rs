//! Finds the attempts to which the keeper's orphaned children belong.

use super::Supervisor;
use crate::procfs::Status;
use crate::tag::Tag;

impl Supervisor {
    pub(super) fn adopt(&mut self, children: Vec<i32>) {
        // An unidentified orphan belongs to some attempt, so it can be killed once every attempt is ending.
        let fallback_owner =
            self.ending.first().copied().filter(|_| self.ending.len() == self.attempts.len());
        for pid in children {
            let owner = match self.children.get(&pid) {
                Some(Some(_)) => continue,
                None if self.withdrawn.contains_key(&pid) => continue,
                Some(None) => fallback_owner,
                None => self.owner_of(pid).or(fallback_owner),
            };
            self.children.insert(pid, owner);
            if let Some(attempt) = owner.and_then(|tag| self.attempts.get_mut(&tag)) {
                attempt.tree.adopt(pid);
            }
        }
    }

    fn owner_of(&self, orphan: i32) -> Option<Tag> {
        Tag::all_of(orphan).into_iter().find(|tag| self.attempts.contains_key(tag)).or_else(|| {
            let orphan = Status::of(orphan)?;
            self.attempts.iter().find(|(_, attempt)| attempt.tree.owns(&orphan)).map(|(tag, _)| *tag)
        })
    }
}
