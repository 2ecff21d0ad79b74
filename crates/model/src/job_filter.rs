//! Filters for lists of jobs.

use crate::{Invalid, JobId, JobSpec, Labels, Progress, QueuePath, check_text};

/// A job must match every field that is set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobFilter {
    /// Matches the job's id, or part of its name, key or user in any letter case.
    pub search: Option<String>,
    /// Matches the whole name. A `*` stands for any text.
    pub name: Option<String>,
    /// Matches this queue and the queues below it.
    pub queue: Option<QueuePath>,
    pub user: Option<String>,
    /// Matches any of these states.
    pub states: Vec<Progress>,
    pub labels: Labels,
}

impl JobFilter {
    pub fn check(&self) -> Result<(), Invalid> {
        [&self.search, &self.name, &self.user]
            .into_iter()
            .flatten()
            .try_for_each(|text| check_text("a filter", text))
    }

    pub fn is_for_live_jobs(&self) -> bool {
        !self.states.is_empty() && !self.states.iter().any(|state| state.is_finished())
    }

    pub fn admits(
        &self,
        id: JobId,
        spec: &JobSpec,
        queue: &QueuePath,
        user: &str,
        state: impl Fn() -> Progress,
    ) -> bool {
        let is_found = |word: &String| {
            [&spec.name, spec.key.as_deref().unwrap_or_default(), user]
                .into_iter()
                .any(|text| contains(text, word))
                || word.parse() == Ok(id.0)
        };
        self.user.as_ref().is_none_or(|wanted| wanted == user)
            && self.queue.as_ref().is_none_or(|wanted| queue == wanted || queue.is_below(wanted))
            && self.name.as_ref().is_none_or(|pattern| matches_pattern(pattern, &spec.name))
            && self.labels.iter().all(|(key, value)| spec.labels.get(key) == Some(value))
            && self.search.as_ref().is_none_or(is_found)
            && (self.states.is_empty() || self.states.contains(&state()))
    }
}

/// Whether `text` contains `word`, in any letter case.
pub fn contains(text: &str, word: &str) -> bool {
    if !word.is_ascii() {
        return text.to_lowercase().contains(&word.to_lowercase());
    }
    word.is_empty()
        || text.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let first = parts.next().unwrap_or_default();
    let last = parts.next_back();
    let rest = name
        .strip_prefix(first)
        .and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_star_is_special_in_a_name() {
        let matching = |pattern| {
            ["etl", "etl-1", "my-etl", "e[t]l"].map(|name| u8::from(matches_pattern(pattern, name)))
        };
        assert_eq!(
            ["etl", "etl*", "*tl", "e*l*1", "e[t]l", "etl*l"].map(matching),
            [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0; 4]]
        );
        assert!(contains("Nightly-ETL", "y-etl") && contains("Été", "ét") && !contains("et", "etl"));
    }
}
