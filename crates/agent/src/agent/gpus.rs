//! The GPUs that the node offers, and the names by which its tasks are given them.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// `nvidia-smi` hangs when the driver does.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Default, PartialEq)]
pub struct Gpus {
    /// The ids that CUDA knows the GPUs by. The servers number the GPUs by their position in this list.
    pub ids: Vec<String>,
    /// None if the model is unknown, or if the GPUs are of different models.
    pub model: Option<String>,
}

/// A row of `nvidia-smi`.
struct ListedGpu<'a> {
    index: &'a str,
    uuid: &'a str,
    model: String,
}

impl Gpus {
    /// Returns the `declared` number of GPUs, or else all that `nvidia-smi` lists. In both cases, only the GPUs that
    /// are visible to the agent count.
    pub async fn find(declared: Option<usize>) -> anyhow::Result<Self> {
        if declared == Some(0) {
            return Ok(Self::default());
        }
        let listing = query().await.inspect_err(|error| tracing::warn!("no GPUs were found: {error:#}"));
        let visible = std::env::var(VISIBLE_DEVICES).ok();
        Self::choose(&listing.unwrap_or_default(), visible.as_deref(), declared)
    }

    fn choose(listing: &str, visible: Option<&str>, declared: Option<usize>) -> anyhow::Result<Self> {
        let found: Vec<_> = listing.lines().filter_map(ListedGpu::parse).collect();
        let row =
            |id: &str| found.iter().find(|gpu| gpu.index == id || id.len() > 4 && gpu.uuid.starts_with(id));
        let listed = visible.map(|ids| ids.split(',').map(str::trim).filter(|id| !id.is_empty()));
        let ids: Vec<String> = match (listed, declared) {
            (Some(listed), Some(count)) => listed.take(count).map(Into::into).collect(),
            (Some(listed), None) => listed.filter(|id| row(id).is_some()).map(Into::into).collect(),
            (None, Some(count)) => (0..count).map(|index| index.to_string()).collect(),
            (None, None) => found.iter().map(|gpu| gpu.index.into()).collect(),
        };
        let has_enough = declared <= Some(ids.len());
        ensure!(has_enough, "more GPUs are declared than the agent's {VISIBLE_DEVICES} names");
        let mut models: Vec<_> = ids.iter().filter_map(|id| Some(row(id)?.model.clone())).collect();
        models.dedup();
        if models.len() > 1 {
            tracing::warn!(
                ?models,
                "the GPUs differ, so the node has no gpu_model; run an agent for each model"
            );
        }
        Ok(Self { ids, model: models.pop().filter(|_| models.is_empty()) })
    }
}

impl<'a> ListedGpu<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(3, ',').map(str::trim);
        let index = fields.next()?;
        let uuid = fields.next()?;
        let name = fields.next()?;
        let words = name.split_whitespace().skip_while(|word| ["NVIDIA", "Tesla"].contains(word));
        index.parse::<u32>().is_ok().then(|| Self { index, uuid, model: Vec::from_iter(words).join("-") })
    }
}

async fn query() -> anyhow::Result<String> {
    let mut command = Command::new("nvidia-smi");
    let output =
        command.args(["--query-gpu=index,uuid,name", "--format=csv,noheader"]).kill_on_drop(true).output();
    match tokio::time::timeout(QUERY_TIMEOUT, output).await.context("nvidia-smi did not answer")? {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        output => {
            let output = output.context("cannot run nvidia-smi")?;
            let printed = String::from_utf8_lossy(&output.stdout).into_owned();
            ensure!(output.status.success(), "nvidia-smi failed: {}", printed.trim());
            Ok(printed)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str =
        "0, GPU-aa11, NVIDIA A100-SXM4-40GB\n1, GPU-bb22, Tesla T4\n2, GPU-cc33, Tesla T4\n";

    #[test]
    fn the_agent_offers_what_it_may_see_or_what_is_declared() {
        let offer = |visible, declared| {
            let gpus = Gpus::choose(LISTING, visible, declared).unwrap();
            (gpus.ids.join(","), gpus.model.unwrap_or_default())
        };
        assert_eq!(offer(None, None), ("0,1,2".into(), "".into()));
        assert_eq!(offer(None, Some(1)), ("0".into(), "A100-SXM4-40GB".into()));
        assert_eq!(offer(Some("2, GPU-bb"), None), ("2,GPU-bb".into(), "T4".into()));
        assert_eq!(offer(Some("-1"), None), ("".into(), "".into()));
        assert!(Gpus::choose(LISTING, Some("1"), Some(2)).is_err());
    }
}
