use std::path::PathBuf;

use allot_server::Config;
use anyhow::Result;
use rustix::process::Signal;

use super::parent::Parent;
use super::settings::{DaemonFlags, data_directory};
use crate::signals::StopSignals;

/// Run a server: one of the 1, 3 or 5 that store the cluster's state and schedule its jobs
///
/// New servers wait until `allot cluster init` initialises the cluster. Flags override environment variables,
/// which override the configuration file. On SIGTERM, a server transfers its leadership and finishes its calls
/// before it stops; a second signal stops it at once. ALLOT_LOG sets what is logged, as in ALLOT_LOG=allot=debug.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot server --config /etc/allot/server.toml
  allot server --name s1 --dir /var/lib/allot --listen 10.0.0.1:7340 --peer-listen 10.0.0.1:7341 \\
    --cert 10.0.0.1.pem --key 10.0.0.1.key --peer-ca ca.pem")]
pub struct Server {
    /// A configuration file with these settings
    #[arg(long, env = "ALLOT_SERVER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: DaemonFlags<Config>,
    #[command(flatten)]
    parent: Parent,
}

impl Server {
    pub async fn run(self) -> Result<()> {
        self.parent.signal_on_exit(Signal::KILL)?;
        let (mut config, telemetry, _) = self.flags.load(self.config.as_deref(), &[])?;
        let _logging = telemetry.start("allot-server")?;
        config.dir = data_directory(&config.dir, "server")?;
        config.complete()?;

        return_freed_memory_soon();
        exit_on_storage_panic(config.dir.clone());
        let mut signals = StopSignals::catch()?;
        allot_server::run(config, async || _ = signals.next().await).await
    }
}

/// A busy server copies and frees parts of its state all the time. With mimalloc's default delay of a second, it
/// keeps over twice the memory that it uses.
#[allow(unsafe_code)]
fn return_freed_memory_soon() {
    const DELAY_MS: std::ffi::c_long = 10;
    // SAFETY: The call takes no pointer, and stores the value atomically.
    unsafe { mimalloc::sys::mi_option_set_default(mimalloc::sys::mi_option_purge_delay, DELAY_MS) }
}

/// The storage library panics on some kinds of corruption. It may do so on a background thread, for which
/// other threads would then wait for ever, so the whole process exits instead.
fn exit_on_storage_panic(dir: PathBuf) {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match allot_server::explain_storage_panic(&dir, panic) {
        Some(cause) => {
            crate::show::print_error(&anyhow::Error::msg(cause));
            std::process::exit(1);
        }
        None => default_hook(panic),
    }));
}
