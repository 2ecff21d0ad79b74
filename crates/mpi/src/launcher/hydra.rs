//! Runs Hydra's proxy in a member, and relays its connection to `mpiexec`.
//!
//! `mpiexec` names itself by its host's name, which other nodes may not resolve, and it has no variable for an address.
//! It then tells the proxy to enter the leader's directory, and the proxy fails if that is missing. So the proxy connects
//! to this process, which reaches the leader by its address, and edits the first message. That also makes the proxy start
//! each rank through `allot mpi rank`.

use std::env;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, ensure};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::{select, try_join};

use super::environment::{Relocation, is_members_own, variable};

const CONTROL_OPTION: &str = "--control-port ";
/// The first of the proxy's options. A header comes before them, whose size depends on the version.
const FIRST_OPTION: &[u8] = b"--version\0";
const MAX_HEADER: usize = 512;

pub async fn run_proxy(script: &str, relocation: &Relocation) -> Result<()> {
    let (before, control) = script.split_once(CONTROL_OPTION).context("mpiexec named no control port")?;
    let (control, after) = control.split_once(' ').unwrap_or((control, ""));
    let port: u16 =
        control.rsplit(':').next().unwrap_or(control).parse().context("mpiexec named a bad port")?;
    let (peers, rank) = (variable("ALLOT_PEERS")?, variable("ALLOT_RANK")?.parse()?);
    let address = |rank| peers.split(',').nth(rank).context("ALLOT_PEERS lacks a member");
    let (leader, own_address) = (address(0)?, address(rank)?);
    let mut mpiexec = (TcpStream::connect((leader, port)).await)
        .with_context(|| format!("cannot reach mpiexec at {leader}:{port}"))?;
    let allot = env::current_exe().context("cannot find this program")?.into_os_string().into_vec();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;

    // The proxy kills its ranks when the relay ends, so the relay outlasts a signal to the whole task.
    for kind in
        [SignalKind::terminate, SignalKind::interrupt, SignalKind::user_defined1, SignalKind::user_defined2]
    {
        drop(signal(kind())?);
    }
    let script =
        format!("exec {}{CONTROL_OPTION}{} {after}", relocation.apply(before), listener.local_addr()?);
    let mut proxy = Command::from(relocation.shell(&script)).spawn().context("cannot start /bin/sh")?;
    let accepted = select! {
        accepted = listener.accept() => Some(accepted?.0),
        _ = proxy.wait() => None,
    };
    drop(listener);
    let has_connected = accepted.is_some();
    if let Some(mut connection) = accepted {
        connection.set_nodelay(true).and(mpiexec.set_nodelay(true))?;
        let ((mut from_proxy, mut to_proxy), (from_mpiexec, mut to_mpiexec)) =
            (connection.split(), mpiexec.split());
        let up = async {
            io::copy(&mut from_proxy, &mut to_mpiexec).await?;
            to_mpiexec.shutdown().await
        };
        let down = async {
            let mut from_mpiexec = BufReader::new(from_mpiexec);
            let edit = |options: &mut Vec<Vec<u8>>| {
                edit(options, relocation, own_address, |name| env::var(name).ok());
                wrap_programs(options, &[&allot, b"mpi", b"rank", b"hydra"]);
            };
            // An error here must not cut off what the proxy has yet to say.
            if relay_options(&mut from_mpiexec, &mut to_proxy, edit).await.is_ok() {
                let _ = io::copy(&mut from_mpiexec, &mut to_proxy).await;
            }
            let _ = to_proxy.shutdown().await;
            Ok(())
        };
        // Each side reports a broken connection itself.
        let _ = try_join!(up, down);
    }
    let status = proxy.wait().await?;
    // A proxy that has connected reports to `mpiexec` by itself.
    ensure!(has_connected, "the proxy of mpiexec did not start ({status})");
    Ok(())
}

/// Relays the first message, which is a header, a count, and that many strings, each after its length. What does not
/// look like that passes unchanged.
async fn relay_options(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    edit: impl FnOnce(&mut Vec<Vec<u8>>),
) -> io::Result<()> {
    let mut message = Vec::new();
    while message.len() < MAX_HEADER && !message.ends_with(FIRST_OPTION) {
        message.push(from.read_u8().await?);
    }
    let count = message.strip_suffix(FIRST_OPTION).and_then(|start| start.last_chunk::<8>()?.first_chunk());
    let count = count.map_or(0, |count| u32::from_ne_bytes(*count));
    let mut options = Vec::new();
    for _ in 1..count {
        let mut length = [0; 4];
        from.read_exact(&mut length).await?;
        let mut option = Vec::new();
        from.take(u32::from_ne_bytes(length).into()).read_to_end(&mut option).await?;
        option.pop().ok_or(io::ErrorKind::UnexpectedEof)?;
        options.push(option);
    }
    edit(&mut options);
    if !options.is_empty()
        && let Some(at) = message.len().checked_sub(FIRST_OPTION.len() + 8)
    {
        let count = u32::try_from(options.len() + 1).map_err(io::Error::other)?;
        message[at..at + 4].copy_from_slice(&count.to_ne_bytes());
    }
    for option in options {
        message.extend(u32::try_from(option.len() + 1).map_err(io::Error::other)?.to_ne_bytes());
        message.extend(option);
        message.push(0);
    }
    to.write_all(&message).await
}

fn edit(
    options: &mut [Vec<u8>],
    relocation: &Relocation,
    address: &str,
    own: impl Fn(&str) -> Option<String>,
) {
    let mut section = String::new();
    for option in options {
        let Ok(text) = str::from_utf8(option) else { continue };
        // A program's arguments are the last section of its options, and may look like anything.
        if text.starts_with("--") && (section != "--exec-args" || text == "--exec") {
            section = text.into();
        } else if section == "--hostname" {
            // MPICH's older devices publish this as the rank's address.
            *option = address.into();
            continue;
        } else if let ("--global-inherited-env", Some((name, _))) = (section.as_str(), text.split_once('='))
            && let Some(name) = Some(name.trim_start_matches('\'')).filter(|name| is_members_own(name))
        {
            // `-genvall` would give these to every rank. The list has a count, so none can be left out.
            let own = own(name)
                .filter(|_| !name.starts_with("PMI_") && !super::environment::PYTORCH_RANKS.contains(&name));
            let entry = own.map_or_else(|| "HYDRA_ENV=none".into(), |value| format!("{name}={value}"));
            *option = if text.starts_with('\'') { format!("'{entry}'") } else { entry }.into();
            continue;
        }
        *option = relocation.apply(text).into();
    }
}

/// Puts the wrapper before each program, which comes after `--exec-args` and the number of its words.
fn wrap_programs(options: &mut Vec<Vec<u8>>, wrapper: &[&[u8]]) {
    let mut at = 0;
    while let Some([option, count, ..]) = options.get(at..) {
        let count = str::from_utf8(count).ok().and_then(|count| count.parse::<u32>().ok());
        let is_program = option == b"--exec-args";
        at += 1;
        if let Some(count) = count.filter(|_| is_program).map(|count| count as usize + wrapper.len()) {
            options[at] = count.to_string().into();
            options.splice(at + 1..at + 1, wrapper.iter().map(|word| word.to_vec()));
            at += 1 + count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(options: &str) -> Vec<u8> {
        let options = Vec::from_iter(options.split(' '));
        let mut bytes = [[7; 36].as_slice(), &(options.len() as u32).to_ne_bytes()].concat();
        for option in options {
            bytes.extend([&(option.len() as u32 + 1).to_ne_bytes(), option.as_bytes(), b"\0"].concat());
        }
        bytes
    }

    async fn relayed(message: &[u8]) -> io::Result<Vec<u8>> {
        let relocation = Relocation { leader_dir: "/a/work".into(), own_dir: "/other/work".into() };
        let own = |name: &str| (name == "TMPDIR").then(|| "/own".into());
        let (mut from, mut to) = (message, Vec::new());
        relay_options(&mut from, &mut to, |options| edit(options, &relocation, "n2", own)).await?;
        Ok([&to, from].concat())
    }

    #[tokio::test]
    async fn the_proxy_gets_its_own_members_directory_address_and_variables() -> io::Result<()> {
        let sent = "--version 4 --hostname member-1 --global-inherited-env 3 'TMPDIR=/t' 'RANK=0' 'A=1' --exec \
                    --exec-wdir /a/work/x --exec-args 3 /a/work/sum --hostname h";
        let edited = "--version 4 --hostname n2 --global-inherited-env 3 'TMPDIR=/own' 'HYDRA_ENV=none' 'A=1' --exec \
                      --exec-wdir /other/work/x --exec-args 3 /other/work/sum --hostname h";
        let input = b"/a/work".to_vec();
        assert_eq!(
            relayed(&[message(sent), input.clone()].concat()).await?,
            [message(edited), input].concat()
        );
        Ok(())
    }

    #[tokio::test]
    async fn each_program_gets_the_wrapper() -> io::Result<()> {
        let sent = message("--version 4 --exec --exec-args 3 a --exec-args 1 --exec --exec-args 1 b");
        let mut to = Vec::new();
        relay_options(&mut &sent[..], &mut to, |options| wrap_programs(options, &[b"v", b"w"])).await?;
        assert_eq!(
            to,
            message("--version 4 --exec --exec-args 5 v w a --exec-args 1 --exec --exec-args 3 v w b")
        );
        Ok(())
    }

    #[tokio::test]
    async fn an_unknown_message_passes_unchanged_and_a_cut_one_fails() -> io::Result<()> {
        assert_eq!(relayed(&[1; 2000]).await?, [1; 2000]);
        assert!(relayed(&message("--version 4 --exec")[..62]).await.is_err());
        Ok(())
    }
}
