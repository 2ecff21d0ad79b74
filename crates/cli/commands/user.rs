use allot_model::{LINK_ALLOWED_FOR, Name, UserRemoved, UserView, plural};
use anyhow::Result;
use serde_json::json;

use crate::connection::connect;
use crate::show::{Cell, Format, Listing, Row, ago, left, right};

/// Add, change, list and remove users
///
/// Groups belong to the user. A change applies at once to all their tokens, sessions and schedules, and stops
/// no task.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot user add ana --group ml
  allot user update ana --group ml --group data-eng
  allot user ls
  allot user rm ana")]
pub struct User {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a user, who has no token yet
    #[command(after_help = "Example:\n  allot user add ana --group ml --group data-eng")]
    Add {
        /// The user's name
        user: String,
        /// A group that the user is in (repeatable)
        #[arg(long, value_delimiter = ',')]
        group: Vec<String>,
    },
    /// Replace a user's groups
    #[command(after_help = "Examples:
  allot user update ana --group ml --group data-eng
  allot user update ana --no-groups")]
    Update {
        /// The user's name
        user: String,
        /// A group that the user is to be in (repeatable). The user leaves every group that is not named
        #[arg(long, value_delimiter = ',', required_unless_present = "no_groups")]
        group: Vec<String>,
        /// Take the user out of every group
        #[arg(long, conflicts_with = "group")]
        no_groups: bool,
    },
    /// Let an existing user sign in at the OpenID provider
    ///
    /// For a week, the first account at the provider that signs in with the user's name becomes that user, with
    /// their jobs and secrets. A new name needs no link, nor does a user who has never had a token or a job.
    #[command(after_help = "Examples:\n  allot user link\n  allot user link ana")]
    Link {
        /// The user's name, for admins [default: you]
        user: Option<String>,
    },
    /// List users: all of them for an admin, otherwise yourself
    #[command(visible_alias = "list", after_help = "Example:\n  allot user ls")]
    Ls,
    /// Remove a user, with their tokens, sessions, schedules and secrets. Their jobs continue, and are listed
    #[command(visible_alias = "remove", after_help = "Example:\n  allot user rm ana")]
    Rm {
        /// The user's name
        user: String,
    },
}

impl User {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let names = |groups: Vec<String>| Vec::from_iter(groups.into_iter().map(Name::from));
        match self.action {
            Action::Add { user, group } => {
                let groups = names(group);
                client.add_user(&user, &groups).await?;
                let text = format!("added user {user}, in {}\n", describe_groups(&groups));
                format.print(json!({ "user": user, "groups": groups }), text)
            }
            Action::Update { user, group, no_groups } => {
                let groups = if no_groups { Vec::new() } else { names(group) };
                client.update_user(&user, &groups).await?;
                let text = format!("user {user} is now in {}\n", describe_groups(&groups));
                format.print(json!({ "user": user, "groups": groups }), text)
            }
            Action::Link { user } => {
                let user = match user {
                    Some(user) => user,
                    None => client.whoami().await?.user.to_string(),
                };
                client.link_user(&user).await?;
                let days = LINK_ALLOWED_FOR.as_secs() / 86_400;
                let text = format!("for {days} days, the first `allot login` as {user} becomes that user\n");
                format.print(json!({ "user": user }), text)
            }
            Action::Ls => Listing::print_pages(client.users(), format, "no users").await,
            Action::Rm { user } => {
                let removed = client.remove_user(&user).await?;
                format.print(&removed, describe_removal(&user, &removed))
            }
        }
    }
}

/// Show the user, groups and role that the cluster knows you by
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot whoami")]
pub struct Whoami {}

impl Whoami {
    pub async fn run(self, format: Format) -> Result<()> {
        let me = connect()?.whoami().await?;
        format.print(&me, format!("{} ({}), in {}\n", me.user, me.role.as_str(), describe_groups(&me.groups)))
    }
}

pub(super) fn describe_groups(groups: &[Name]) -> String {
    match groups {
        [] => "no group".into(),
        [group] => format!("group {group}"),
        _ => format!("groups {}", groups.join(", ")),
    }
}

fn describe_removal(user: &str, UserRemoved { tokens, schedules, jobs, live_jobs }: &UserRemoved) -> String {
    let ended = format!(
        "removed user {user}, with {} and {}\n",
        plural(*tokens, "token"),
        plural(schedules.len() as u64, "schedule")
    );
    if jobs.is_empty() {
        return ended + "no job of theirs is running or waiting\n";
    }
    let ids = Vec::from_iter(jobs.iter().map(ToString::to_string)).join(" ");
    let rest = if *live_jobs > jobs.len() as u64 { " ..." } else { "" };
    format!(
        "{ended}{} still running or waiting, which `allot cancel` stops: {ids}{rest}\n",
        plural(*live_jobs, "job")
    )
}

impl Row for UserView {
    fn cells(&self) -> Vec<Cell> {
        let of_tokens = match &self.token_groups[..] {
            [] => String::new(),
            groups => format!(" (some tokens: {})", groups.join(",")),
        };
        vec![
            left("USER", &self.user),
            left("ROLE", self.role.as_str()),
            right("NUMBER", self.number),
            right("TOKENS", self.tokens),
            left("LINKED", if self.linked { "yes" } else { "" }),
            right("CREATED", ago(self.created_at)),
            left("GROUPS", (self.groups.join(",") + &of_tokens).trim_start()),
        ]
    }
}
