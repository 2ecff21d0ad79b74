//! The protocol between the leader and a provider, which is a command that creates and deletes nodes.
//!
//! The command reads one [`Request`] as JSON from standard input, and exits with 0 once the work is under
//! way. If it fails, its last line of standard error is the cause. It may be given the same request again.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use allot_model::{Labels, Name, NodeTemplate, format_duration};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

pub const VERSION: u32 = 1;
const STDERR_KEPT: usize = 4096;
const CAUSE_CHARS: usize = 200;
/// How long to wait for the rest of standard error after the provider exits. A process that the provider
/// leaves running may keep the pipe open.
const STDERR_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub action: Action,
    pub pool: Name,
    /// Each agent must join under one of these names.
    pub nodes: Vec<Name>,
    /// A token for each node to create. The tokens of earlier requests for the same node stay valid.
    pub tokens: BTreeMap<Name, String>,
    pub node: Template,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template {
    /// The resources, in the format of an agent's `--resources`.
    pub resources: String,
    pub labels: Labels,
    pub taints: Vec<String>,
}

impl From<&NodeTemplate> for Template {
    fn from(NodeTemplate { resources, labels, taints }: &NodeTemplate) -> Self {
        let taints = taints.iter().map(|taint| taint.as_str().into()).collect();
        Self { resources: resources.to_string(), labels: labels.clone(), taints }
    }
}

/// Runs the provider. An error is the cause of the failure, in one line.
pub(crate) async fn call(command: &[String], request: &Request, timeout: Duration) -> Result<(), String> {
    let (program, arguments) = command.split_first().ok_or("is not in the leader's configuration")?;
    let mut command = Command::new(program);
    command.args(arguments).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| format!("cannot be run: {error}"))?;
    let (mut stdin, mut stderr) = child.stdin.take().zip(child.stderr.take()).ok_or("has no pipes")?;
    let json = serde_json::to_string(request).map_err(|error| error.to_string())? + "\n";
    let mut output = Vec::new();
    let status = {
        let mut read_stderr = std::pin::pin!(async {
            while stderr.read_buf(&mut output).await.is_ok_and(|read| read > 0) {
                output.drain(..output.len().saturating_sub(STDERR_KEPT));
            }
        });
        let mut run = std::pin::pin!(tokio::time::timeout(timeout, async {
            // A provider need not read its request. Only its exit status counts.
            let _ = stdin.write_all(json.as_bytes()).await;
            drop(stdin);
            child.wait().await
        }));
        tokio::select! {
            () = &mut read_stderr => run.await,
            status = &mut run => {
                let _ = tokio::time::timeout(STDERR_WAIT, read_stderr).await;
                status
            }
        }
    };
    let status = status.map_err(|_| format!("did not finish within {}", format_duration(timeout)))?;
    let status = status.map_err(|error| format!("cannot be waited for: {error}"))?;
    // The cause goes in the log and is shown to every user, and a provider may quote its request, so the
    // tokens are hidden.
    let hide = |output: String, token: &String| output.replace(token, "TOKEN");
    let output = request.tokens.values().fold(String::from_utf8_lossy(&output).into_owned(), hide);
    let line = output.trim_end().lines().last().unwrap_or_default();
    let last = line.chars().filter(|c| !c.is_control()).take(CAUSE_CHARS);
    if status.success() { Ok(()) } else { Err(format!("failed ({status}): {}", String::from_iter(last))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn outcome(script: &str, timeout: Duration) -> Result<(), String> {
        let node = (&NodeTemplate::default()).into();
        let request = Request {
            version: VERSION,
            action: Action::Create,
            pool: "p".into(),
            nodes: vec!["p-1".into()],
            tokens: [("p-1".into(), "allot_1".into())].into(),
            node,
        };
        call(&["sh", "-c", script].map(Into::into), &request, timeout).await
    }

    #[tokio::test]
    async fn a_provider_is_judged_by_its_exit_and_quoted_on_failure() {
        let long = Duration::from_secs(60);
        let json = r#"{"version":1,"action":"create","pool":"p","nodes":["p-1"],"tokens":{"p-1":"allot_1"},"node":{"resources":"cpu=0","labels":{},"taints":[]}}"#;
        assert_eq!(outcome(&format!("grep -qxF '{json}'"), long).await, Ok(()));
        assert!(outcome("cat >&2; exit 1", long).await.unwrap_err().contains(r#""p-1":"TOKEN""#));
        let chatty = outcome("seq 100000 >&2; echo 'out of stock' >&2; exit 3", long).await;
        assert_eq!(chatty.unwrap_err(), "failed (exit status: 3): out of stock");
        assert_eq!(
            outcome("exec sleep 60", Duration::from_millis(10)).await.unwrap_err(),
            "did not finish within 10ms"
        );
    }
}
