use std::time::Duration;

use allot_api::Client;
use allot_model::{DrainView, NodeState, NodeView, Resource, Taint, format_amount, parse_duration};
use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::connection::connect;
use crate::show::{
    self, Cell, Format, Listing, Row, from_now, join, left, optional, pairs, plural, right, size,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// List the nodes and their usage, or drain, resume or remove a node
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot nodes
  allot nodes --json | jq '[.[].capacity.cpu] | add'
  allot nodes drain n7 --deadline 1h")]
pub struct Nodes {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Stop placing tasks on a node. When its last task ends, it saves its tasks' output in the cache and is
    /// drained
    #[command(after_help = "Examples:
  allot nodes drain n7 --reason 'new disk'
  allot nodes drain n7 --deadline 1h --wait && ssh n7 reboot")]
    Drain {
        node: String,
        /// Stop the tasks that are still running after this long. They run again elsewhere, which does not
        /// count as a retry
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        deadline: Option<Duration>,
        /// A reason, which others see in `allot nodes` and `allot events`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Wait until the node is drained
        #[arg(long)]
        wait: bool,
    },
    /// Let a draining or drained node accept tasks again
    #[command(after_help = "Example:\n  allot nodes resume n7")]
    Resume { node: String },
    /// Remove a node that has no running task. If its agent is still running, the agent exits
    #[command(after_help = "Example:\n  allot nodes drain n7 --wait && allot nodes remove n7")]
    Remove { node: String },
}

impl Nodes {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let node = match self.action {
            None => {
                let if_empty = "no nodes; run `allot agent` on a machine to add it";
                return Listing::print_pages(client.nodes(), format, if_empty).await;
            }
            Some(Action::Drain { node, deadline, reason, wait }) => {
                client.drain_node(&node, deadline, reason).await?;
                if wait { until_drained(&client, &node).await? } else { find(&client, &node).await? }
            }
            Some(Action::Resume { node }) => {
                client.resume_node(&node).await?;
                find(&client, &node).await?
            }
            Some(Action::Remove { node }) => return remove(&client, &node, format).await,
        };
        let tasks = (node.running > 0).then(|| format!("; it has {}", plural(node.running, "task")));
        format.report(&node, format!("node {} is {}{}", node.name, state(&node), optional(tasks)))
    }
}

async fn find(client: &Client, name: &str) -> Result<NodeView> {
    client.node(name).await?.with_context(|| format!("node {name} has been removed"))
}

async fn until_drained(client: &Client, name: &str) -> Result<NodeView> {
    loop {
        let node = find(client, name).await?;
        match &node.drain {
            None => bail!("node {name} has been resumed"),
            Some(drain) if drain.done => return Ok(node),
            Some(_) if node.state == NodeState::Lost => {
                bail!("node {name} is lost, so its tasks' output is not saved")
            }
            Some(_) => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

async fn remove(client: &Client, name: &str, format: Format) -> Result<()> {
    let mut node = client.node(name).await?;
    // The node is saving its tasks' output, and removing it now would interrupt that.
    while node.as_ref().is_some_and(|node| node.state == NodeState::Draining && node.running == 0) {
        tokio::time::sleep(POLL_INTERVAL).await;
        node = client.node(name).await?;
    }
    client.remove_node(name).await?;
    if !node.and_then(|node| node.drain).is_some_and(|drain| drain.done) {
        show::warn([format!("node {name} was not drained, so `allot logs` cannot show what ran there")]);
    }
    let effect = "if its agent still runs it exits, and if it is started again it joins as a new node";
    format.report(json!({ "removed": name }), format!("removed node {name}; {effect}"))
}

fn state(node: &NodeView) -> String {
    let detail = match (node.state, &node.drain) {
        (NodeState::Lost, Some(drain)) => (if drain.done { " (drained)" } else { " (draining)" }).into(),
        (_, Some(DrainView { unsaved: Some(unsaved), .. })) => format!(", but {unsaved}"),
        (NodeState::Draining, _) if node.running == 0 => ": saving its tasks' output".into(),
        (NodeState::Draining, Some(DrainView { deadline: Some(deadline), .. })) => {
            format!(": stops its tasks {}", from_now(*deadline))
        }
        (NodeState::Faulty, _) => node.fault.iter().map(|cause| format!(": {cause}")).collect(),
        _ => String::new(),
    };
    let reason = node.drain.as_ref().and_then(|drain| Some(format!(" ({})", drain.reason.as_ref()?)));
    let only = node.only_user.as_ref().map(|user| format!(" (not shared: only admins and {user})"));
    let gpus = match &node.gpu_faults[..] {
        [] => String::new(),
        [fault] => format!(", with a faulty GPU ({fault})"),
        all @ [first, ..] => format!(", with {} faulty GPUs ({first}, ...)", all.len()),
    };
    format!("{}{detail}{}{}{gpus}", node.state, reason.unwrap_or_default(), only.unwrap_or_default())
}

impl Row for NodeView {
    fn cells(&self) -> Vec<Cell> {
        let used = |resource: &Resource| {
            let amounts = [&self.usage, &self.capacity].map(|amounts| match resource {
                Resource::Memory => size(amounts.get(resource)),
                _ => format_amount(resource, amounts.get(resource)),
            });
            amounts.join("/")
        };
        let others = self.capacity.iter().filter(|(resource, _)| *resource > Resource::Memory);
        let taints = (!self.taints.is_empty()).then(|| format!(" (tainted: {})", Taint::list(&self.taints)));
        let task_limit = (self.running >= self.max_tasks).then(|| format!("/{}", self.max_tasks));
        vec![
            left("NAME", &self.name),
            left("POOL", &self.pool),
            left("STATE", state(self)).red_if(self.state != NodeState::Ready || !self.gpu_faults.is_empty()),
            right("TASKS", format_args!("{}{}", self.running, optional(task_limit))),
            right("CPU", used(&Resource::Cpu)),
            right("MEMORY", used(&Resource::Memory)),
            left("OTHER", join(others.map(|(resource, _)| format!("{resource}={}", used(&resource))), ",")),
            left("UNENFORCED", self.unenforced.join(",")),
            left("LABELS", (pairs(&self.labels, ",") + &optional(taints)).trim_start()),
        ]
    }
}
