use std::io::{self, BufRead, IsTerminal, Read};
use std::process::ExitCode;

use allot_api::{Client, Error};
use allot_model::{SecretView, check_secret_name, check_secret_value, limits};
use anyhow::{Context, Result, ensure};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use serde_json::json;

use crate::connection::connect;
use crate::show::{Cell, Format, Listing, Row, ago, left, right, write_note, write_stderr};
use crate::signals::StopSignals;

/// Linux silently drops what is typed on a line beyond this many bytes.
const TERMINAL_LINE_BYTES: usize = 4095;

/// Store values, such as passwords, that your tasks get as variables and that nobody can read back
#[derive(clap::Args)]
#[command(
    visible_alias = "secrets",
    after_help = "Examples:
  allot secret set HF_TOKEN < token.txt
  allot run --secret HF_TOKEN -- ./download.sh
  allot secret ls"
)]
pub struct Secret {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a secret from standard input, or replace your secret of that name
    ///
    /// A terminal is asked for one line, which is not shown. A value of one line loses its line ending, and one
    /// of several lines is kept exactly.
    #[command(after_help = "Examples:
  allot secret set DB_PASSWORD
  allot secret set SSH_KEY < ~/.ssh/deploy_key")]
    Set {
        /// The variable in which tasks get the value
        name: String,
        /// Keep the line ending of a value of one line
        #[arg(long)]
        raw: bool,
    },
    /// List your secrets, without their values
    #[command(after_help = "Example:\n  allot secret ls")]
    Ls {
        /// List every user's, for admins
        #[arg(long)]
        all: bool,
    },
    /// Remove a secret. Tasks that have it continue, and those that have yet to start fail
    #[command(after_help = "Example:\n  allot secret rm HF_TOKEN")]
    Rm {
        name: String,
        /// The secret's owner, for admins [default: you]
        #[arg(long)]
        user: Option<String>,
    },
}

impl Secret {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        let client = connect()?;
        match self.action.unwrap_or(Action::Ls { all: false }) {
            Action::Set { name, raw } => {
                check_secret_name(&name)?;
                let is_typed = io::stdin().is_terminal();
                // These signals are caught from here on, so that the terminal gets its echo back.
                let mut signals = StopSignals::catch()?;
                let set = async {
                    let input = if is_typed { read_typed(&name).await? } else { read_piped().await? };
                    let value = if raw { &input[..] } else { without_line_ending(&input) };
                    check_secret_value(value).context("cannot use the standard input")?;
                    anyhow::Ok(client.set_secret(&name, value).await?)
                };
                tokio::select! {
                    set = set => set?,
                    code = signals.next() => return Ok(code),
                }
                format.report(json!({ "name": name }), format!("set secret {name}"))?;
            }
            Action::Ls { all } => {
                let if_empty = "no secrets; see `allot secret set --help`";
                Listing::print_pages(client.secrets(all), format, if_empty).await?;
            }
            Action::Rm { name, user } => {
                client.remove_secret(&name, user.as_deref()).await?;
                format.report(json!({ "removed": name }), format!("removed secret {name}"))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Lists every user's secrets, for an admin. A cluster that is too old for secrets has none.
pub async fn of_all_users(client: &Client) -> Result<Vec<SecretView>> {
    match client.secrets(true).all().await {
        Err(Error::Refused { code: allot_api::Code::FailedPrecondition, .. }) => Ok(Vec::new()),
        secrets => Ok(secrets?),
    }
}

/// `echo` and editors end a line, which is no part of a password. A file of several lines, such as a private
/// key, may be invalid without its last line ending.
fn without_line_ending(input: &[u8]) -> &[u8] {
    match input.strip_suffix(b"\n") {
        Some(line) if !line.contains(&b'\n') => line.strip_suffix(b"\r").unwrap_or(line),
        _ => input,
    }
}

async fn read_piped() -> Result<Vec<u8>> {
    let read = || {
        // This is enough for the largest value with its line ending, and to tell that one is larger.
        let most = limits::SECRET_BYTES as u64 + 3;
        let mut input = Vec::new();
        io::stdin().take(most).read_to_end(&mut input).map(|_| input)
    };
    tokio::task::spawn_blocking(read).await?.context("cannot read the standard input")
}

async fn read_typed(name: &str) -> Result<Vec<u8>> {
    let terminal = WithoutEcho::begin().context("cannot turn off the terminal's echo")?;
    write_note(format!("Value of {name}: ").as_bytes());
    let read = || {
        let mut line = Vec::new();
        io::stdin().lock().read_until(b'\n', &mut line).map(|_| line)
    };
    let line = tokio::task::spawn_blocking(read).await?.context("cannot read the terminal")?;
    ensure!(
        line.len() < TERMINAL_LINE_BYTES && !terminal.has_more_input()?,
        "a terminal takes one line of under 4 KiB; for more, use `allot secret set {name} < FILE`"
    );
    Ok(line)
}

/// The terminal's earlier settings, which are put back when this is dropped.
struct WithoutEcho(Termios);

impl WithoutEcho {
    fn begin() -> io::Result<Self> {
        let this = Self(tcgetattr(io::stdin())?);
        this.turn_off(LocalModes::ECHO)?;
        Ok(this)
    }

    /// Whether more was pasted than the line that has been read.
    fn has_more_input(&self) -> io::Result<bool> {
        // In canonical mode, a line that has not ended would not be counted.
        self.turn_off(LocalModes::ECHO | LocalModes::ICANON)?;
        Ok(rustix::io::ioctl_fionread(io::stdin())? > 0)
    }

    fn turn_off(&self, modes: LocalModes) -> io::Result<()> {
        let mut settings = self.0.clone();
        settings.local_modes.remove(modes);
        Ok(tcsetattr(io::stdin(), OptionalActions::Now, &settings)?)
    }
}

impl Drop for WithoutEcho {
    fn drop(&mut self) {
        // Unread input is discarded, or the shell would show the rest of a pasted value and run it.
        let _ = tcsetattr(io::stdin(), OptionalActions::Flush, &self.0);
        write_stderr(b"\n");
    }
}

impl Row for SecretView {
    fn cells(&self) -> Vec<Cell> {
        let state = if self.available { "available" } else { "unavailable: the servers lack its key" };
        vec![
            left("NAME", &self.name),
            left("USER", &self.user),
            right("SET", ago(self.set_at)),
            left("STATE", state).red_if(!self.available),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_line_loses_its_ending() {
        for (input, value) in
            [("a", "a"), ("a\n", "a"), (" a \r\n", " a "), ("\n", ""), ("a\nb\n", "a\nb\n"), ("a\r", "a\r")]
        {
            assert_eq!(without_line_ending(input.as_bytes()), value.as_bytes());
        }
    }
}
