//! The load of `bench/flood.sh`: one user's many connections to a cluster on loopback, for a bounded time.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_api::proto::allot_client::AllotClient;
use allot_api::{Trust, proto};
use allot_model::file::JobDraft;
use allot_tls::Connector;
use anyhow::{Result, ensure};
use clap::Parser;
use tonic::Request;
use tonic::transport::Endpoint;

#[derive(Parser)]
struct Flood {
    #[arg(long, env = "ALLOT_SERVERS", value_delimiter = ',')]
    servers: Vec<String>,
    #[arg(long, env = "ALLOT_TOKEN", hide_env_values = true)]
    token: String,
    #[arg(long, env = "ALLOT_CA")]
    ca: PathBuf,
    #[arg(long)]
    connections: usize,
    #[arg(long)]
    seconds: u16,
    /// Ask for long lists and read none, rather than submit
    #[arg(long)]
    deaf: bool,
}

/// The number of calls on each connection that does not read.
const UNREAD_CALLS: usize = 100;

#[derive(Default)]
struct Counters {
    connected: AtomicU64,
    served: AtomicU64,
    refused: AtomicU64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let flood = Flood::parse();
    let counters = Arc::new(Counters::default());
    let connector = Connector { trust: Trust::of(&flood.ca)?, timeout: Duration::from_secs(60) };
    let spec: proto::JobSpec =
        (&JobDraft::parse("command = ['sleep', '1']", Path::new("/"))?.resolve()?).into();
    let authorization: tonic::metadata::AsciiMetadataValue = format!("Bearer {}", flood.token).parse()?;
    let sign = move |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", authorization.clone());
        Ok(request)
    };
    for url in flood.servers.iter().cycle().take(flood.connections) {
        // With no window, a reply's first byte cannot be sent.
        let endpoint = Endpoint::try_from(url.clone())?.initial_stream_window_size(flood.deaf.then_some(0));
        ensure!(endpoint.uri().host() == Some("127.0.0.1"), "{url} is not on loopback");
        let connector = connector.clone();
        let sign = sign.clone();
        let spec = spec.clone();
        let counters = counters.clone();
        tokio::spawn(async move {
            let Ok(channel) = endpoint.connect_with_connector(connector).await else { return };
            let mut rpc = AllotClient::with_interceptor(channel, sign);
            counters.connected.fetch_add(1, Relaxed);
            if flood.deaf {
                let list = proto::ListJobsRequest { all: true, ..Default::default() };
                let unread = std::iter::repeat_n(rpc, UNREAD_CALLS)
                    .map(async |mut rpc| counters.count(rpc.list_jobs(list.clone()).await));
                futures_util::future::join_all(unread).await;
                return;
            }
            loop {
                let request_id = rand::random::<[u8; 16]>().into();
                counters.count(
                    rpc.submit(proto::SubmitRequest { request_id, spec: Some(spec.clone()), owner: None })
                        .await,
                );
            }
        });
    }
    tokio::time::sleep(Duration::from_secs(flood.seconds.into())).await;
    let [connected, served, refused] =
        [&counters.connected, &counters.served, &counters.refused].map(|it| it.load(Relaxed));
    Ok(writeln!(std::io::stdout(), "{connected} connections, {served} calls served, {refused} refused")?)
}

impl Counters {
    fn count<T, E>(&self, answer: Result<T, E>) {
        let counter = if answer.is_ok() { &self.served } else { &self.refused };
        counter.fetch_add(1, Relaxed);
    }
}
