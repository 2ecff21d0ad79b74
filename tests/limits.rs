//! Input past a limit is refused by name, in little memory.

use allot_api::proto;
use allot_api::proto::allot_client::AllotClient;
use tokio::runtime::Runtime;
use tonic::Request;

use crate::harness::Cluster;

/// The limit on a process's data, in KiB. It is half the size of the largest file here.
const CAP: &str = "-d 32768";

#[test]
fn huge_and_deep_input_is_refused_under_a_memory_cap() {
    let cluster = Cluster::start(1, "");
    cluster.home.write("huge.toml", &format!("command = ['{}']", "x".repeat(64 << 20)));
    cluster.home.write("deep.toml", &format!("[queue.'root{}']", ".q".repeat(5000)));
    cluster.home.write("nested.toml", &format!("[queue.root{}]", ".q".repeat(5000)));
    cluster.home.write("lists.toml", &format!("command = {}", "[".repeat(200_000)));
    cluster.home.write("count.toml", "command = ['true']\ncount = 1_000_000_000_000_000_000");
    cluster.home.write("queue.toml", &format!("command = ['true']\nqueue = 'root{}'", ".q".repeat(5000)));
    let before = cluster.changes();
    let cases: [(&str, &[&str]); 7] = [
        ("submit huge.toml", &["huge.toml", "limit of 512 KiB"]),
        ("queues apply deep.toml", &["deep.toml:1", "16"]),
        ("queues apply nested.toml", &["nested.toml"]),
        ("submit lists.toml", &["lists.toml"]),
        ("submit count.toml", &["count", "10000000"]),
        ("submit --count 1000000000000000000 -- true", &["count", "limit of 10000000"]),
        ("submit queue.toml", &["queue.toml:2", "16"]),
    ];
    for (line, causes) in cases {
        cluster.call_limited(CAP, line).output().refused(causes);
    }
    assert_eq!(cluster.changes(), before);
}

#[test]
fn a_server_refuses_them_too_when_no_client_has_checked() {
    let cluster = Cluster::start(1, "");
    let runtime = Runtime::new().unwrap();
    let mut rpc =
        runtime.block_on(AllotClient::connect(format!("http://{}", cluster.address("s1")))).unwrap();
    let mut refusal = |file: String| {
        let message = proto::ApplyQueuesRequest { request_id: vec![1; 16], file, ..Default::default() };
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {}", cluster.token()).parse().unwrap());
        runtime.block_on(rpc.apply_queues(request)).unwrap_err().message().to_owned()
    };
    assert_eq!(refusal("#".repeat(64 << 20)), "the request is larger than the limit of 2 MiB");
    assert!(refusal("#".repeat(1 << 20)).contains("512 KiB"));
    assert!(refusal(format!("[queue.'root{}']", ".q".repeat(5000))).contains("16"));
    assert!(refusal(format!("[queue.root{}]", ".q".repeat(5000))).len() < 500);
}

#[test]
fn no_other_account_can_read_a_servers_log_or_snapshots() {
    let cluster = Cluster::start(1, "--snapshot-after 1Ki");
    crate::harness::eventually("there is a snapshot", || {
        cluster.ok("submit -e SECRET=hunter2 -- true");
        !cluster.home.sh("ls s1/data | grep snapshot || true").is_empty()
    });
    assert_eq!(cluster.home.sh("cd s1/data; find . -mindepth 1 -maxdepth 1 -perm /077 ! -name lock"), "");
}
