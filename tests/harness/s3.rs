//! A real S3-compatible store: SeaweedFS, on loopback.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Child, Command};

use serde_json::Value;

use super::{Client, Home, Port, Signal, eventually, http_reply, http_send, signal};

const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];
const BUCKET: &str = "allot";
const KEY_ID: &str = "test-id";
const SECRET: &str = "test-secret";

/// The process is killed when this is dropped.
pub struct S3Store {
    process: Option<Child>,
    /// The HTTP and gRPC ports of each of the [`SERVICES`].
    ports: [[Port; 2]; 4],
    home: Home,
}

/// Returns a client with a new home, whose servers use this endpoint and never look for other credentials.
pub fn client_for_endpoint(address: &str) -> Client {
    Client::new()
        .with_env("AWS_ENDPOINT_URL", &format!("http://{address}"))
        .with_env("AWS_ACCESS_KEY_ID", KEY_ID)
        .with_env("AWS_SECRET_ACCESS_KEY", SECRET)
}

fn number(port: &Port) -> String {
    port.to_string().rsplit(':').next().unwrap().to_owned()
}

impl S3Store {
    /// The flag of a server that uses the store.
    pub const FLAG: &str = "--store s3://allot/shared";

    pub fn start() -> Self {
        let ports = SERVICES.map(|_| [Port::reserve(), Port::reserve()]);
        let mut store = Self { process: None, ports, home: Home::new() };
        let identity = serde_json::json!({
            "name": "test",
            "credentials": [{ "accessKey": KEY_ID, "secretKey": SECRET }],
            "actions": ["Admin", "Read", "Write", "List"],
        });
        store.home.write("keys.json", &format!(r#"{{ "identities": [{identity}] }}"#));
        store.restart();
        store
    }

    pub fn client(&self) -> Client {
        client_for_endpoint(&self.ports[3][0].to_string())
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    pub fn signal(&self, which: Signal) {
        signal(self.process.as_ref().unwrap().id(), which);
    }

    pub fn restart(&mut self) {
        let ports = SERVICES.iter().zip(&self.ports).flat_map(|(service, [http, grpc])| {
            [format!("-{service}.port={}", number(http)), format!("-{service}.port.grpc={}", number(grpc))]
        });
        // `setpriv` ends the store even if the tests are killed.
        let line = "--pdeathsig KILL weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
                    -master.peers=none -master.electionTimeout=1s -master.volumeSizeLimitMB=256 -volume.max=64 \
                    -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3 -s3.config=keys.json \
                    -s3.localSocket=s3.sock -s3.port.iceberg=0";
        let process = Command::new("setpriv")
            .args(line.split_whitespace())
            .args(ports)
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .env("HOME", self.home.root())
            .env("TMPDIR", self.home.root())
            .current_dir(self.home.root())
            .stderr(File::create(self.home.path("log")).unwrap())
            .spawn();
        self.process = Some(process.unwrap());
        eventually("the S3 store takes writes", || {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "weed has ended");
            TcpStream::connect(self.ports[3][0].to_string()).is_ok() && self.write("ready", "yes")
        });
    }

    /// Writes an object through the filer, which takes no signature. Returns whether that worked.
    pub fn write(&self, key: &str, text: &str) -> bool {
        self.call_filer("PUT", key, text).is_some_and(|(status, _)| status == 201)
    }

    /// The keys of a cluster's objects that have this checksum in their names.
    pub fn objects(&self, cluster: &Client, sum: &str) -> Vec<String> {
        let id = cluster.json("cluster status")["id"].as_str().unwrap().to_owned();
        let (_, listing) = self.call_filer("GET", &format!("shared/{id}/blobs/?limit=100000"), "").unwrap();
        let listing: Value = serde_json::from_str(&listing).unwrap_or_default();
        let paths = listing["Entries"].as_array().into_iter().flatten();
        let keys = paths
            .map(|entry| entry["FullPath"].as_str().unwrap().replace(&format!("/buckets/{BUCKET}/"), ""));
        keys.filter(|key| key.contains(sum)).collect()
    }

    fn call_filer(&self, method: &str, key: &str, body: &str) -> Option<(u16, String)> {
        let request = format!("{method} /buckets/{BUCKET}/{key}");
        let sent = http_send(&self.ports[2][0].to_string(), &request, &["Accept: application/json"], body)?;
        http_reply(sent).map(|(status, _, body)| (status, body))
    }
}

impl Drop for S3Store {
    fn drop(&mut self) {
        self.kill();
        // SeaweedFS has no flag that puts these elsewhere.
        for (service, [_, grpc]) in SERVICES.iter().zip(&self.ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{}.sock", number(grpc)));
        }
    }
}
