//! End-to-end tests: the real binary, as separate processes on loopback.

#![allow(clippy::unwrap_used)]

mod faults;
mod harness;

mod access;
mod autoscaling;
mod backups;
mod bad_input;
mod balancer;
mod bench;
mod cache;
mod changes;
mod checkpoints;
mod clocks;
mod dev;
mod disconnects;
mod disks;
mod drains;
mod examples;
mod failover;
mod frozen;
mod history;
mod http_api;
mod import;
mod isolation;
mod jobs;
mod json;
mod keepers;
mod kubernetes;
mod limits;
mod logs;
mod membership;
mod monitoring;
mod nodes;
mod output;
mod peers;
mod placement;
mod preemption;
mod queues;
mod quotas;
mod ranges;
mod readiness;
mod results;
mod s3;
mod schedules;
mod secrets;
mod simulate;
mod sweeps;
mod tls;
mod tokens;
mod traces;
mod tutorial;
mod typos;
mod upgrade;
mod users;
