//! Measures how soon a job starts on an idle cluster, and how many jobs can be submitted in a second.

use std::cell::Cell;
use std::time::{Instant, SystemTime};

use allot_api::Client;
use allot_model::JobId;
use anyhow::Result;
use futures_util::future::try_join_all;
use serde::Serialize;

use crate::percentiles::Percentiles;
use crate::target::{Target, job};

#[derive(Serialize)]
pub struct SubmitResult {
    /// Counts acknowledged submissions, each of which is on the disks of a majority of the servers.
    submissions_per_s: f64,
    submissions: u32,
    start_by_api: Option<Percentiles>,
    start_by_cli: Option<Percentiles>,
}

/// `cores` must be the number of cores that the cluster's one agent offers.
pub async fn measure_submit(
    target: &Target<'_>,
    starts: u32,
    submissions: u32,
    clients: u32,
    cores: u64,
) -> Result<SubmitResult> {
    let mut by_api = Vec::new();
    let mut by_cli = Vec::new();
    for _ in 0..starts {
        let call = async |command: &[&str]| Ok(target.client.submit(&job(command, 1, 1)?).await?.id);
        by_api.push(target.time_to_start(SystemTime::now(), call).await?);
        let run = async |command: &[&str]| submit_by_cli(target, command).await;
        by_cli.push(target.time_to_start(SystemTime::now(), run).await?);
    }

    // The first job takes the whole node, so all the others wait.
    let spec = job(&["sleep", "86400"], 1, cores)?;
    let left = Cell::new(submissions);
    let connect = |url| Client::new([url])?.with_token(target.token);
    let connections = target.client.servers().map(connect).collect::<Result<Vec<_>, _>>()?;
    let submit = async |client: &Client| {
        while let Some(rest) = left.get().checked_sub(1) {
            left.set(rest);
            client.submit(&spec).await?;
        }
        anyhow::Ok(())
    };
    let began = Instant::now();
    try_join_all(connections.iter().cycle().take(clients as usize).map(submit)).await?;
    Ok(SubmitResult {
        submissions_per_s: f64::from(submissions) / began.elapsed().as_secs_f64(),
        submissions,
        start_by_api: Percentiles::of(by_api),
        start_by_cli: Percentiles::of(by_cli),
    })
}

async fn submit_by_cli(target: &Target<'_>, command: &[&str]) -> Result<JobId> {
    Ok(JobId(target.run_cli(&[&["submit", "--"], command].concat()).await?.trim().parse()?))
}
