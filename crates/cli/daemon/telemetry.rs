//! The settings of logs and traces, which every long-running part has.

use allot_api::server_url;
use allot_model::Invalid;
use allot_model::file::{ParseError, Table};
use allot_telemetry::{Logging, Options};
use anyhow::Result;

use super::like_flag;

#[derive(clap::Args, Clone, Default)]
pub struct Telemetry {
    /// How lines are logged [default: text]
    #[arg(long, env = "ALLOT_LOG_FORMAT", value_name = "text|json", value_parser = is_json)]
    log_format: Option<bool>,
    /// Send spans to this collector, by OTLP over gRPC, as in http://localhost:4317
    #[arg(long, env = "ALLOT_OTLP", value_name = "URL", value_parser = server_url)]
    otlp: Option<String>,
}

impl Telemetry {
    pub fn read(table: &Table) -> Result<Self, ParseError> {
        Ok(Self {
            log_format: table.read("log_format", like_flag(is_json))?,
            otlp: table.read("otlp", like_flag(server_url))?,
        })
    }

    pub fn start(&self, file: &Self, service: &'static str) -> Result<Logging> {
        let json = self.log_format.or(file.log_format).unwrap_or(false);
        let otlp = self.otlp.clone().or(file.otlp.clone());
        Logging::start(&Options { service, json, otlp })
    }
}

fn is_json(format: &str) -> Result<bool, Invalid> {
    match &*format.trim().to_ascii_lowercase() {
        "text" => Ok(false),
        "json" => Ok(true),
        _ => Err(Invalid(format!("{format:?} is not one of text, json"))),
    }
}
