//! Finished jobs of any age, past usage, the audit log and quotas.

use allot_model::{
    AuditEntry, Date, Grouping, JobFilter, JobView, Period, Progress, StorageView, UsageQuery, UsageReport,
};
use axum::Json;
use schemars::JsonSchema;
use serde::Deserialize;

use super::exchange::{Answer, Call, Limit, Page, label_filter, page_start};
use crate::auth::Caller;
use crate::error::Result;
use crate::service::history::HistoryQuery;

/// As in `2026-12-01`, `2026-12`, `2026-12-01T09:30:00Z`, `today`, or `30d` for that long ago. It is in UTC unless
/// it has an offset. A day or a month is included whole, whether it begins or ends the period.
#[derive(Deserialize, JsonSchema)]
pub struct DateText(String);

fn date(text: Option<DateText>) -> Result<Option<Date>> {
    Ok(text.map(|DateText(text)| text.parse()).transpose()?)
}

fn period(caller: &Caller, since: Option<DateText>, until: Option<DateText>) -> Result<Period> {
    Ok(Date::period(date(since)?, date(until)?, caller.server().now())?)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobsQuery {
    since: Option<DateText>,
    until: Option<DateText>,
    /// An id, or a part of a name, key or user.
    search: Option<String>,
    /// A whole name, in which `*` stands for any text.
    name: Option<String>,
    /// That queue, or one below it.
    queue: Option<String>,
    user: Option<String>,
    state: Option<Progress>,
    /// `KEY=VALUE`.
    label: Option<String>,
    /// The `next` of the page before. A page may be short or empty even if more follow.
    from: Option<String>,
    /// 100 by default.
    limit: Option<Limit>,
}

pub async fn jobs(Call { caller, query, .. }: Call<JobsQuery>) -> Answer<Page<JobView>> {
    let query = HistoryQuery {
        filter: JobFilter {
            search: query.search,
            name: query.name,
            queue: query.queue.as_deref().map(str::parse).transpose()?,
            user: query.user,
            states: Vec::from_iter(query.state),
            labels: label_filter(query.label.as_deref())?,
        },
        period: period(&caller, query.since, query.until)?,
        newest_first: true,
        from: page_start(query.from.as_deref())?,
        limit: Limit::of(query.limit)?,
    };
    Page::reply(caller.list_finished_jobs(query).await?, |id| id.to_string())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReportQuery {
    since: Option<DateText>,
    until: Option<DateText>,
    /// What to sum by: any of `queue`, `user`, `pool` and `label:KEY`; `queue,user,pool` by default.
    by: Option<String>,
    user: Option<String>,
    /// That queue, or one below it.
    queue: Option<String>,
    pool: Option<String>,
    /// `KEY=VALUE`.
    label: Option<String>,
}

pub async fn usage(Call { caller, query, .. }: Call<ReportQuery>) -> Answer<UsageReport> {
    let by = query.by.as_deref().unwrap_or("queue,user,pool").split_terminator(',').map(str::parse);
    let by = by.collect::<Result<Vec<Grouping>, _>>()?;
    let query = UsageQuery {
        user: query.user,
        queue: query.queue.as_deref().map(str::parse).transpose()?,
        pool: query.pool,
        labels: label_filter(query.label.as_deref())?,
        ..UsageQuery::grouped(&by, date(query.since)?, date(query.until)?, caller.server().now())?
    };
    caller.get_usage(query).await.map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    since: Option<DateText>,
    until: Option<DateText>,
    /// Only an admin sees the entries of other users.
    user: Option<String>,
    /// The `next` of the page before. A page may be short or empty even if more follow.
    from: Option<String>,
    /// 100 by default.
    limit: Option<Limit>,
}

pub async fn audit(Call { caller, query, .. }: Call<AuditQuery>) -> Answer<Page<AuditEntry>> {
    let period = period(&caller, query.since, query.until)?;
    let from = page_start(query.from.as_deref())?;
    Page::reply(caller.list_audit(query.user, period, from, Limit::of(query.limit)?).await?, |next| {
        next.to_string()
    })
}

pub async fn quota(call: Call) -> Answer<StorageView> {
    call.caller.get_storage().await.map(Json)
}
