use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use allot_api::{Client, Step, StepEvent, StepInput, StepOutput, Steps, TaskAttempt, TaskFilter};
use allot_model::{AttemptId, JobRef, TaskChoice, parse_port_name};
use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::select;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::connection::connect;
use crate::session::{describe, first_of, running_tasks};
use crate::show::{self, Format, note, printable};
use crate::signals::StopSignals;

/// Further connections wait to be accepted.
const CONNECTIONS: usize = 128;
const READ_BYTES: usize = 256 << 10;
/// How long a local program may go on sending after the task has stopped.
const LINGER: Duration = Duration::from_secs(5);
/// The pause after a failure to accept, such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// Reach a port of a running task from this machine
///
/// It listens on localhost, prints the address, and runs until Ctrl-C or until the task has finished. It follows a
/// task that starts again on another node. Only the ports that the job asked for with --port can be reached.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot port-forward 12 8888:jupyter
  allot port-forward train --task 3 metrics debugger")]
pub struct PortForward {
    /// A job id or key
    job: JobRef,
    /// The port's name in the job, after the local port to listen on [default: a free one]
    #[arg(required = true, value_name = "[LOCAL:]NAME", value_parser = parse_mapping)]
    ports: Vec<(u16, String)>,
    /// This task, such as 3 or GROUP.3 [default: the first that is running]
    #[arg(long, short, value_name = "N")]
    task: Option<TaskChoice>,
    /// Also accept connections from the other accounts of this machine
    #[arg(long)]
    any_user: bool,
}

#[derive(Clone)]
struct Forward {
    relay: Steps,
    attempt: watch::Receiver<AttemptId>,
    slots: Arc<Semaphore>,
    any_user: bool,
}

impl PortForward {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        ensure!(
            self.task.as_ref().is_none_or(|choice| choice.indexes.count() == 1),
            "--task takes one task here"
        );
        let client = connect()?;
        let tasks = running_tasks(&client, &self.job, self.task.as_ref()).await?;
        let task = first_of(tasks).pop().context("no task is running")?;
        let mut listeners = Vec::new();
        for (local, name) in self.ports {
            check_port(&task, &name)?;
            let (address, sockets) =
                listen(local).await.with_context(|| format!("cannot listen on localhost:{local}"))?;
            listeners.push((address, name, sockets));
        }
        let mut signals = StopSignals::catch_with_hangup()?;
        let listed = listeners.iter().map(|(address, name, _)| json!({ "name": name, "address": address }));
        let lines = listeners
            .iter()
            .map(|(address, name, _)| format!("{address} -> {name} in {}\n", describe(&task)));
        format.print(Vec::from_iter(listed), String::from_iter(lines))?;

        let (current, attempt) = watch::channel(task.id);
        let slots = Arc::new(Semaphore::new(CONNECTIONS));
        let forward =
            Forward { relay: client.steps(), attempt, slots: slots.clone(), any_user: self.any_user };
        let mut accepting = JoinSet::new();
        for (_, name, sockets) in listeners {
            for listener in sockets {
                accepting.spawn(forward.clone().accept(listener, name.clone()));
            }
        }
        let serving = async {
            follow_attempts(&client, &task, &current).await?;
            accepting.shutdown().await;
            // A task's last reply may still be on its way.
            let _ = tokio::time::timeout(LINGER, slots.acquire_many(CONNECTIONS as u32)).await;
            note!("{} has finished", describe(&task));
            Ok(ExitCode::SUCCESS)
        };
        select! {
            code = serving => code,
            code = signals.next() => Ok(code),
        }
    }
}

/// Takes the port on both loopback addresses. A browser tries `::1` first for `localhost`, and would send its
/// requests, with their tokens, to any other account that listened there.
async fn listen(port: u16) -> io::Result<(SocketAddr, Vec<TcpListener>)> {
    loop {
        let v4 = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let address = v4.local_addr()?;
        match TcpListener::bind((Ipv6Addr::LOCALHOST, address.port())).await {
            Ok(v6) => return Ok((address, vec![v4, v6])),
            // Without IPv6 here, nobody else can listen on it either.
            Err(error) if error.kind() != ErrorKind::AddrInUse => return Ok((address, vec![v4])),
            Err(error) if port != 0 => return Err(error),
            Err(_) => {}
        }
    }
}

fn parse_mapping(text: &str) -> Result<(u16, String)> {
    let (local, name) = text.split_once(':').unwrap_or(("0", text));
    ensure!(
        name.parse::<u32>().is_err(),
        "give the name that the job's --port gave the port, and not a number"
    );
    Ok((local.parse().ok().context("LOCAL must be a number up to 65535")?, parse_port_name(name)?))
}

fn check_port(task: &TaskAttempt, name: &str) -> Result<()> {
    match &task.ports[..] {
        [] => bail!("{} has no ports; submit it with --port {name}", describe(task)),
        ports if ports.iter().any(|port| port == name) => Ok(()),
        ports => bail!("{} has no port {name}; it has {}", describe(task), printable(&ports.join(", "))),
    }
}

/// Publishes each new attempt of the task, and returns when the task has finished.
async fn follow_attempts(
    client: &Client,
    task: &TaskAttempt,
    current: &watch::Sender<AttemptId>,
) -> Result<()> {
    let filter = TaskFilter { group: Some(task.group.clone()), index: Some(task.id.task.index) };
    let mut after = task.id.number;
    while let Some(next) = client.next_attempt(task.id.task.job, &filter, after).await? {
        after = next.id.number;
        current.send_replace(next.id);
        note!("{} has started again, on {}", describe(task), printable(&next.node));
    }
    Ok(())
}

impl Forward {
    async fn accept(self, listener: TcpListener, port: String) {
        loop {
            let mut socket = match listener.accept().await {
                Ok((socket, _)) => socket,
                Err(error) => {
                    show::warn([format!("cannot accept a connection: {error}")]);
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Ok(slot) = self.slots.clone().acquire_owned().await else { return };
            let (forward, port) = (self.clone(), port.clone());
            tokio::spawn(async move {
                if let Err(error) = forward.carry(&mut socket, &port).await {
                    // A reset tells the local program that what it has received is not the whole reply.
                    let _ = socket.set_zero_linger();
                    // A browser drops its connections all the time, which is not worth a line.
                    if !error.is::<io::Error>() {
                        show::warn([format!("a connection to {port} failed: {error:#}")]);
                    }
                }
                drop(slot);
            });
        }
    }

    async fn carry(&self, socket: &mut TcpStream, port: &str) -> Result<()> {
        ensure!(
            self.any_user || allot_tls::is_from_this_user(socket),
            "the kernel does not show it as from your account; --any-user allows that"
        );
        socket.set_nodelay(true)?;
        let attempt = *self.attempt.borrow();
        let Step { input, output, control } = self.relay.connect(attempt, port).await?;
        let (reader, writer) = socket.split();
        let (mut sending, mut receiving) = (Box::pin(send(reader, input)), Box::pin(receive(output, writer)));
        let carried = select! {
            sent = &mut sending => match sent {
                Ok(()) => receiving.await,
                failed => failed,
            },
            received = &mut receiving => {
                // Closing a socket that has unread bytes would reset it, and could lose the end of the reply.
                if received.is_ok() {
                    let _ = tokio::time::timeout(LINGER, sending).await;
                }
                received
            }
        };
        control.close().await;
        carried
    }
}

async fn send(mut socket: ReadHalf<'_>, mut input: StepInput) -> Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(READ_BYTES);
        if socket.read_buf(&mut buffer).await? == 0 {
            allot_stdio::unless_ended(input.finish().await)?;
            return Ok(());
        }
        allot_stdio::unless_ended(input.write(buffer.split().freeze()).await)?;
    }
}

async fn receive(mut output: StepOutput, mut socket: WriteHalf<'_>) -> Result<()> {
    loop {
        match output.next().await? {
            StepEvent::Output(_, bytes) => socket.write_all(&bytes).await?,
            StepEvent::Ended(step) if step.with_attempt => bail!("the task has ended"),
            StepEvent::Ended(step) if !step.end.is_success() => bail!("the task reset it"),
            StepEvent::Ended(_) => return Ok(socket.shutdown().await?),
        }
    }
}
