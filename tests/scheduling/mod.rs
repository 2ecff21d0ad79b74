//! Reservations, queues' defaults and budgets, and the choice of nodes, on real servers and agents.

mod limits;
mod nodes;
mod reservations;

use jiff::Timestamp;
use serde_json::Value;

use crate::harness::{Client, eventually_some};

/// Waits until `why` gives a reason of this kind, and returns it.
#[track_caller]
fn await_reason(client: &Client, job: u64, kind: &str) -> Value {
    eventually_some(&format!("job {job} waits for the reason {kind}"), || {
        let why = client.json(&format!("why {job}"));
        why["reasons"].as_array().unwrap().iter().find(|reason| reason["kind"] == kind).cloned()
    })
}

#[track_caller]
fn seconds_between(earlier: &Value, later: &Value) -> i64 {
    let time = |value: &Value| value.as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let (Some(from), Some(to)) = (time(earlier), time(later)) else {
        panic!("not times: {earlier}, {later}")
    };
    to.as_second() - from.as_second()
}
