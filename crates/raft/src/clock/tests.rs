use super::estimate::{Estimate, LONGEST_DOUBT_MS, MAJORITY_WAIT_MS, UNCONFIRMED_WAIT_MS};
use super::readings::{Readings, Span};

const SECOND: i64 = 1000;
const HOUR: i64 = 3600 * SECOND;
const DAY: i64 = 24 * HOUR;
/// The true time when the monotonic clock shows zero.
const TRUE: i64 = 1_800_000_000_000;

/// One server. Every time here is given as its error, so zero is the true time.
struct Server {
    estimate: Estimate,
    now: i64,
}

fn exactly(error: i64) -> Span {
    Span { low: TRUE + error, high: TRUE + error }
}

/// The first clock is the server's own.
fn clocks(voters: usize, errors: &[i64]) -> Readings {
    let wall_clocks = errors.iter().map(|error| Some(exactly(*error))).collect();
    Readings { wall_clocks, ..Readings::new(voters, exactly(errors[0])) }
}

fn alone(error: i64) -> Readings {
    clocks(1, &[error])
}

impl Server {
    fn new() -> Self {
        Self { estimate: Estimate::new(None, Some("first".into()), 0), now: 0 }
    }

    /// A server that has run with true clocks.
    fn running(voters: usize) -> Self {
        let mut server = Self::new();
        assert_eq!(server.sees(&clocks(voters, &vec![0; voters]), 0), (0, 0));
        server
    }

    fn started_after(self, downtime: i64, boot_id: String) -> Self {
        let now = self.now + downtime;
        Self { estimate: Estimate::new(self.estimate.to_saved(self.now), Some(boot_id), now), now }
    }

    fn restarted_after(self, downtime: i64) -> Self {
        self.started_after(downtime, "first".into())
    }

    fn rebooted_after(self, downtime: i64) -> Self {
        let boot_id = self.now.to_string();
        self.started_after(downtime, boot_id)
    }

    /// Returns the cluster time and the deletion time, after the readings have lasted for `length`.
    fn sees(&mut self, readings: &Readings, length: i64) -> (i64, i64) {
        self.estimate.update(readings, self.now);
        self.now += length;
        let offsets = self.estimate.update(readings, self.now).unwrap();
        (offsets.time - TRUE, offsets.deletion - TRUE)
    }
}

#[test]
fn one_wrong_clock_never_moves_the_time_of_several_servers() {
    for (voters, answering) in [(2, 2), (3, 2), (3, 3), (4, 3), (5, 3), (5, 5)] {
        for (wrong, error) in (0..answering).flat_map(|wrong| [(wrong, 8 * DAY), (wrong, -8 * DAY)]) {
            let mut errors = vec![0; answering];
            errors[wrong] = error;
            let readings = clocks(voters, &errors);
            for mut server in [Server::running(voters), Server::running(voters).rebooted_after(2 * DAY)] {
                let (time, deletion) = server.sees(&readings, 30 * DAY);
                assert!(time == 0 && deletion <= 0, "{voters} voters with {errors:?}: {time}, {deletion}");
            }
        }
    }
    assert_eq!(Server::running(5).sees(&clocks(5, &[DAY, DAY, 0, 0, 0]), DAY), (0, 0));
}

#[test]
fn a_new_cluster_starts_from_the_clocks_that_agree_or_else_the_earlier() {
    assert_eq!(Server::new().sees(&clocks(5, &[-DAY, 0, 0]), 0).0, 0);
    assert_eq!(Server::new().sees(&clocks(2, &[8 * DAY, 0]), 0), (0, 0));
    assert_eq!(Server::new().sees(&clocks(2, &[-TRUE, 0]), 0).0, 0, "a clock that shows 1970");
}

#[test]
fn a_follower_goes_by_the_leader_and_keeps_that_time_when_it_leads() {
    let mut server = Server::new();
    let readings = clocks(3, &[-HOUR, 0]);
    assert_eq!(server.sees(&Readings { leader: Some(exactly(0)), ..readings.clone() }, 0).0, 0);
    assert_eq!(server.sees(&readings, DAY).0, 0);
    assert_eq!(Server::new().sees(&Readings { peer: Some(exactly(0)), ..readings }, 0).0, 0);
}

#[test]
fn a_server_that_is_cut_off_does_not_take_its_own_clock() {
    assert_eq!(Server::new().estimate.update(&clocks(3, &[0]), 0), None);
    assert_eq!(Server::running(3).sees(&clocks(3, &[8 * DAY]), 30 * DAY), (0, 0));
}

#[test]
fn a_majority_is_followed_through_drift_a_correction_and_a_downtime() {
    let mut server = Server::running(3);
    assert_eq!(server.sees(&clocks(3, &[900, 300, 100]), 0), (300, 300));
    assert_eq!(server.sees(&clocks(3, &[DAY; 3]), 6 * SECOND).0, 300);
    assert_eq!(server.sees(&clocks(3, &[DAY; 3]), MAJORITY_WAIT_MS), (DAY, DAY));
    assert_eq!(server.sees(&clocks(3, &[0, 0]), MAJORITY_WAIT_MS), (0, 0));
    assert_eq!(server.rebooted_after(100 * DAY).sees(&clocks(3, &[0, 0]), 0), (0, 0));
}

#[test]
fn a_slow_answer_moves_nothing() {
    let slow = Span::read_between((TRUE + 100) as u64, 0, 400);
    let readings = Readings { wall_clocks: vec![Some(slow); 3], leader: Some(slow), ..clocks(3, &[0]) };
    assert_eq!(Server::running(3).sees(&readings, DAY), (0, 0));
}

#[test]
fn a_lone_server_follows_a_jump_only_if_it_lasts_and_deletes_by_it_days_later() {
    let among_old_releases = |error| {
        let mut readings = clocks(3, &[error]);
        readings.wall_clocks.extend([None, None]);
        readings
    };
    for readings in [alone as fn(i64) -> Readings, among_old_releases] {
        let mut server = Server::running(1);
        assert_eq!(server.sees(&readings(8 * DAY), UNCONFIRMED_WAIT_MS - 1), (0, 0));
        assert_eq!(server.sees(&readings(-8 * DAY), UNCONFIRMED_WAIT_MS - 1), (0, -8 * DAY));
        assert_eq!(server.sees(&readings(SECOND), 0), (SECOND, SECOND));
        assert_eq!(server.sees(&readings(8 * DAY), UNCONFIRMED_WAIT_MS), (8 * DAY, SECOND));
        assert_eq!(server.sees(&readings(8 * DAY), LONGEST_DOUBT_MS - 1), (8 * DAY, SECOND));
        assert_eq!(server.sees(&readings(8 * DAY), 1), (8 * DAY, 8 * DAY));
        assert_eq!(server.sees(&readings(0), UNCONFIRMED_WAIT_MS), (0, 0));
    }
}

#[test]
fn a_lone_server_that_boots_ahead_deletes_nothing_even_after_restarts_and_returns_at_once() {
    let ahead = || {
        let mut server = Server::running(1).rebooted_after(0);
        assert_eq!(server.sees(&alone(8 * DAY), HOUR), (8 * DAY, 0));
        server
    };
    assert_eq!(ahead().rebooted_after(SECOND).sees(&alone(8 * DAY), HOUR), (8 * DAY, 0));
    assert_eq!(ahead().sees(&alone(0), 0), (0, 0));
    assert_eq!(ahead().rebooted_after(SECOND).sees(&alone(0), 0), (0, 0));
    assert_eq!(ahead().sees(&clocks(2, &[8 * DAY; 2]), 0), (8 * DAY, 8 * DAY), "a second server confirms it");
}

#[test]
fn without_a_reboot_the_monotonic_clock_measures_the_downtime() {
    for error in [0, -HOUR, 8 * DAY] {
        for readings in [alone(error), clocks(3, &[error, 0])] {
            let (time, deletion) = Server::running(1).restarted_after(5 * DAY).sees(&readings, 6 * SECOND);
            assert_eq!((time, deletion), (0, error.min(0)));
        }
    }
    let majority = clocks(2, &[8 * DAY; 2]);
    assert_eq!(Server::running(2).restarted_after(SECOND).sees(&majority, 0), (8 * DAY, 8 * DAY));
}

#[test]
fn restarts_do_not_keep_a_lone_server_from_following_a_correction() {
    let mut server = Server::running(1);
    assert_eq!(server.sees(&alone(HOUR), SECOND).0, 0);
    assert_eq!(server.restarted_after(UNCONFIRMED_WAIT_MS).sees(&alone(HOUR), 0), (HOUR, 0));
}

#[test]
fn a_lone_servers_downtime_delays_deletion_only_if_it_is_long() {
    assert_eq!(Server::running(1).rebooted_after(300 * SECOND).sees(&alone(0), 0), (0, 0));
    let mut server = Server::running(1);
    // The server runs for an hour a day, so each night is trusted after 23 days.
    for day in 1..100 {
        server = server.rebooted_after(23 * HOUR);
        let (time, deletion) = server.sees(&alone(0), HOUR);
        assert!(time == 0 && (-day * DAY..0).contains(&deletion), "{deletion} on day {day}");
    }
    assert_eq!(server.sees(&alone(0), DAY), (0, 0));
}

#[test]
fn a_lone_server_that_boots_behind_continues_from_where_it_stopped() {
    let mut server = Server::running(1).rebooted_after(SECOND);
    assert_eq!(server.sees(&alone(-8 * DAY), 6 * SECOND).0, -SECOND);
    assert_eq!(server.sees(&alone(-TRUE), DAY).0, -SECOND, "1970 is never followed");
    assert_eq!(server.sees(&alone(0), 0), (0, 0));
}
