use std::time::{Duration, SystemTime};

use allot_model::{DEFAULT_POOL, Identity, Role, TokenId, TokenTerms, TokenView, parse_duration};
use anyhow::Result;
use serde_json::json;

use super::user::describe_groups;
use crate::connection::connect;
use crate::show::{self, Cell, Format, Listing, Row, ago, from_now, left, note, optional, printable, right};

/// Create, list and revoke the tokens with which users, agents and adapters authenticate
///
/// To rotate a token, create a new one with the same name and flags, switch the client, agent or adapter to
/// it, and then revoke the old one by its id, which `allot token ls` shows. Both tokens work until then. Do
/// not revoke with --user, which would revoke the new token too. Users can rotate their own tokens.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot token create ana --group data-eng
  allot token ls
  allot token revoke --user ana")]
pub struct Token {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a token and print it. The cluster keeps only its hash, so it is shown only once
    #[command(after_help = "Examples:
  allot token create ana --group data-eng --group ml
  allot token create --expires 30d
  allot token create ops --admin --expires 8h
  allot token create n7 --node --pool gpu")]
    Create {
        /// The user, node or adapter that the token identifies. A new user is added [default: yourself]
        user: Option<String>,
        /// A group to add the user to (repeatable). The user stays in their other groups
        #[arg(long, value_delimiter = ',')]
        group: Vec<String>,
        /// An admin's token, which may change queues and tokens and manage anyone's jobs
        #[arg(long, group = "role")]
        admin: bool,
        /// A token for the agent of the node with this name, and for nothing else
        #[arg(long, group = "role", requires = "user")]
        node: bool,
        /// With --node, let the node vouch for the users who are logged in to it
        #[arg(long, requires = "node")]
        login_node: bool,
        /// A token for a program that submits jobs on behalf of users, and manages those jobs
        #[arg(long, group = "role", requires = "user")]
        adapter: bool,
        /// A pool that the node may join (repeatable) [default: default]
        #[arg(long, value_delimiter = ',')]
        pool: Vec<String>,
        /// How long the token is valid, as in 90d [default: until it is revoked, or for a user as long as their
        /// present token]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        expires: Option<Duration>,
    },
    /// List tokens: all of them for an admin, otherwise your own
    #[command(visible_alias = "list", after_help = "Example:\n  allot token ls")]
    Ls,
    /// Revoke one token, or all of a user's tokens
    #[command(after_help = "Examples:\n  allot token revoke 7\n  allot token revoke --user ana")]
    Revoke {
        /// The token's id, as `allot token ls` shows it
        #[arg(required_unless_present = "user")]
        id: Option<u64>,
        /// Revoke every token that has this name, including a node's or an adapter's
        #[arg(long, conflicts_with = "id")]
        user: Option<String>,
    },
}

impl Token {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        match self.action {
            Action::Create { user, group, admin, node, login_node, adapter, mut pool, expires } => {
                let roles = [(admin, Role::Admin), (node, Role::Node), (adapter, Role::Adapter)];
                let names_user = user.is_some();
                let user = match user {
                    Some(user) => user.into(),
                    None => client.whoami().await?.user,
                };
                let identity = Identity {
                    user,
                    groups: group.into_iter().map(Into::into).collect(),
                    role: roles.into_iter().find(|(chosen, _)| *chosen).map_or(Role::User, |(_, role)| role),
                };
                if node && pool.is_empty() {
                    pool.push(DEFAULT_POOL.to_owned());
                }
                let pools = pool.into_iter().map(Into::into).collect();
                let terms = TokenTerms { lifetime: expires, pools, vouches: login_node };
                let (id, token) = client.create_token(&identity, &terms).await?;
                // The token exists now, so a failure of this extra call must not keep it from being printed.
                let holder = client.with_token(&token)?.retrying_for(Duration::from_secs(1));
                if names_user
                    && identity.person().is_some()
                    && let Ok(Identity { user, groups, .. }) = holder.whoami().await
                    && groups.iter().any(|group| !identity.groups.contains(group))
                {
                    note!(
                        "{user} is in {}; only `allot user update` removes a group",
                        describe_groups(&groups)
                    );
                }
                format.print(json!({ "id": id, "token": token }), format_args!("{token}\n"))
            }
            Action::Ls => Listing::print_pages(client.tokens(), format, "no tokens").await,
            Action::Revoke { id, user } => {
                let user = user.unwrap_or_default();
                let ids = match id {
                    Some(id) => client.revoke_token(TokenId(id)).await?,
                    None => client.revoke_tokens_of(&user).await?,
                };
                if format.json {
                    return show::json(&json!({ "revoked": ids }));
                }
                ids.iter().for_each(|id| note!("revoked token {id}"));
                if ids.is_empty() {
                    note!("{} has no token", printable(&user));
                }
                Ok(())
            }
        }
    }
}

impl Row for TokenView {
    fn cells(&self) -> Vec<Cell> {
        let role = match (self.session_of, self.vouched_by) {
            (Some(parent), _) => format!("session of {parent}"),
            (None, Some(node)) => format!("vouched by {node}"),
            (None, None) if self.from_provider => "signed in".into(),
            (None, None) if self.vouches => "login node".into(),
            (None, None) => self.identity.role.as_str().into(),
        };
        let has_expired = self.expires_at.is_some_and(|end| end <= SystemTime::now().into());
        vec![
            right("ID", self.id),
            left("USER", &self.identity.user),
            left("ROLE", role),
            left("GROUPS", self.identity.groups.join(",")),
            left("POOLS", self.pools.join(",")),
            right("CREATED", ago(self.created_at)),
            right("EXPIRES", optional(self.expires_at.map(if has_expired { ago } else { from_now })))
                .red_if(has_expired),
        ]
    }
}
