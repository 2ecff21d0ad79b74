//! A job as a request's body: a job file, in JSON or as it is.

use std::path::Path;

use allot_model::file::{JobDraft, Shipment};
use allot_model::{Digest, Input, InputKind, Invalid, JobSpec, limits};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use schemars::SchemaGenerator;
use serde_json::{Map, Value, json};

use super::exchange::Body;

use crate::error::{Error, Result};

pub(super) struct JobFile(pub(super) JobSpec);

impl Body for JobFile {
    fn describe(_: &mut SchemaGenerator) -> Option<Value> {
        let keys = Map::from_iter(JobDraft::keys().into_iter().map(|key| (key.to_owned(), schema_of(key))));
        let example =
            json!({ "command": ["echo", "hello"], "count": 2, "resources": { "cpu": 0.5, "memory": "1Gi" } });
        let description = "The keys of a job file. `files` and `archives` must be in the cache already, and be named as `sha256:HEX#NAME`.";
        let schema = json!({ "type": "object", "description": description, "properties": keys, "additionalProperties": false, "examples": [example] });
        Some(
            json!({ "application/json": { "schema": schema }, "application/toml": { "schema": { "type": "string" } } }),
        )
    }

    fn read(headers: &HeaderMap, bytes: &[u8]) -> Result<Self> {
        let is_toml = headers
            .get(CONTENT_TYPE)
            .and_then(|kind| kind.as_bytes().get(..16))
            .is_some_and(|kind| kind.eq_ignore_ascii_case(b"application/toml"));
        parse(bytes, is_toml).map(Self).map_err(Error::from)
    }
}

/// A job file takes most things in several ways, and its reader is the judge of them.
fn schema_of(key: &str) -> Value {
    match key {
        "command" => json!({ "type": "array", "items": { "type": ["string", "number", "boolean"] } }),
        "gang" => json!({ "type": ["boolean", "string"] }),
        "count" | "priority" | "max_running" | "max_failures" | "retries" => {
            json!({ "type": ["integer", "string"] })
        }
        "env" => json!({ "type": "object" }),
        _ => json!({}),
    }
}

fn parse(bytes: &[u8], is_toml: bool) -> Result<JobSpec, Invalid> {
    if bytes.len() > limits::FILE_BYTES {
        return Err(Invalid(format!("the job is larger than the limit of {} KiB", limits::FILE_BYTES >> 10)));
    }
    let text = str::from_utf8(bytes).map_err(|_| Invalid("the job is not UTF-8".into()))?;
    let mut draft = match is_toml {
        true => JobDraft::parse(text, Path::new("")).map_err(|flaw| Invalid(flaw.to_string()))?,
        // Its lines are not the caller's.
        false => JobDraft::parse(&as_toml(text)?, Path::new("")).map_err(|flaw| Invalid(flaw.message))?,
    };
    for group in draft.groups.iter_mut().chain([&mut draft.common]) {
        group.inputs =
            std::mem::take(&mut group.shipments).into_iter().map(cached).collect::<Result<_, _>>()?;
    }
    draft.resolve()
}

fn as_toml(json: &str) -> Result<String, Invalid> {
    let keys: Map<_, _> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|error| Invalid(format!("the job is no JSON object: {error}")))?;
    toml::to_string(&keys).map_err(|_| Invalid("the job has a null, or a number that is too large".into()))
}

fn cached(Shipment { text, is_archive, .. }: Shipment) -> Result<Input, Invalid> {
    let (digest, name) =
        text.split_once('#').filter(|(digest, _)| digest.starts_with(Digest::PREFIX)).ok_or_else(|| {
            Invalid(format!("{text:?}: upload it with `allot cache put`, and name it as sha256:HEX#NAME"))
        })?;
    Ok(Input {
        digest: digest.parse()?,
        name: name.into(),
        kind: if is_archive { InputKind::Archive } else { InputKind::File },
    })
}
