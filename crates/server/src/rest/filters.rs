//! The query parameters that select jobs, which several routes share.

use allot_model::{Labels, parse_label};
use axum::http::Uri;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{Error, Result};

/// No label contains this, so it can stand between the values of a repeated `label`.
const SEPARATOR: char = '\0';
const ENCODED_SEPARATOR: &str = "%00";

/// `KEY=VALUE`. If it is repeated, a job must have all the labels.
#[derive(Deserialize, JsonSchema)]
pub struct LabelFilter(#[schemars(with = "Vec<String>")] String);

impl LabelFilter {
    pub fn parse(filter: Option<&Self>) -> Result<Labels> {
        let mut labels = Labels::new();
        for text in filter.into_iter().flat_map(|Self(joined)| joined.split(SEPARATOR)) {
            let (key, value) = parse_label(text)?;
            if let Some(other) = labels.insert(key.clone(), value.clone()).filter(|other| *other != value) {
                return Err(Error::invalid_argument(format!(
                    "a job must match every label, and none has both {key}={other} and {key}={value}"
                )));
            }
        }
        Ok(labels)
    }
}

/// Returns a URI with the same query, but with every `label` joined into one for [`LabelFilter`]. The decoder of
/// queries refuses a repeated parameter.
pub fn join_labels(uri: &Uri) -> Result<Uri> {
    let pairs = uri.query().unwrap_or_default().split('&');
    let labels = Vec::from_iter(pairs.clone().filter_map(|pair| pair.strip_prefix("label=")));
    if labels.iter().any(|label| label.contains(ENCODED_SEPARATOR)) {
        return Err(Error::invalid_argument("a label cannot contain a NUL character"));
    }
    if labels.len() < 2 {
        return Ok(uri.clone());
    }
    let others = Vec::from_iter(pairs.filter(|pair| !pair.starts_with("label=")));
    let joined = format!("/?label={}&{}", labels.join(ENCODED_SEPARATOR), others.join("&"));
    joined.parse::<Uri>().map_err(Error::invalid_argument)
}

/// Declares the query of a list of jobs, with any fields of its own first. `serde(flatten)` would serve, but it can
/// neither refuse an unknown parameter nor read a number from a query. The caller imports the types that it names.
macro_rules! job_list_query {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// An id, or a part of a name, key or user.
            search: Option<String>,
            /// A whole name, in which `*` stands for any text.
            name: Option<String>,
            /// That queue, or one below it.
            queue: Option<String>,
            user: Option<String>,
            state: Option<Progress>,
            /// `KEY=VALUE`. If it is repeated, a job must have all the labels.
            label: Option<LabelFilter>,
            /// The `next` of the page before. A page may be short or empty even if more follow.
            from: Option<String>,
            /// 100 by default.
            limit: Option<Limit>,
        }

        impl $name {
            fn filter(&self) -> Result<JobFilter> {
                Ok(JobFilter {
                    search: self.search.clone(),
                    name: self.name.clone(),
                    queue: self.queue.as_deref().map(str::parse).transpose()?,
                    user: self.user.clone(),
                    states: Vec::from_iter(self.state),
                    labels: LabelFilter::parse(self.label.as_ref())?,
                })
            }
        }
    };
}
pub(super) use job_list_query;
