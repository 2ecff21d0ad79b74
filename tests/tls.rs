//! TLS on the client port, and between servers.

use crate::harness::{Client, Cluster, Port, eventually, http_get};

const FOREIGN: &str = "--peer-cert other/127.0.0.1.pem --peer-key other/127.0.0.1.key";

#[test]
fn a_secure_cluster_works_and_serves_nothing_but_health_in_plain_text() {
    let mut cluster = Cluster::secure(3).with_agents(1, 2);
    let sum = cluster.home.sh("head -c 2500000 /dev/urandom > data; sha256sum data");
    assert_eq!(cluster.ok("run --file data -- sha256sum data"), sum);
    cluster.kill(&cluster.leader());
    assert_eq!(cluster.run("", "echo after").ok(), "after\n");

    let address = cluster.address(&cluster.leader());
    assert_eq!(["/healthz", "/metrics"].map(|path| http_get(&address, path).unwrap().0), [200, 400]);
    let plain = cluster.with_env("ALLOT_SERVERS", &address);
    plain.output("jobs").refused(&["only TLS", "https://"]);
    plain.output("agent --name n2 --dir n2").refused(&["only TLS"]);
}

#[test]
fn a_client_takes_no_server_that_it_cannot_verify() {
    let cluster = Cluster::secure(1);
    let plain = Cluster::start(1, "");
    cluster.ok("cluster certs --dir other 127.0.0.1");
    for ca in ["", "other/ca.pem"] {
        cluster.with_env("ALLOT_CA", ca).output("jobs").refused(&["not from a trusted authority"]);
    }
    let reaching = |url: String| cluster.with_env("ALLOT_SERVERS", &url).output("jobs");
    reaching(cluster.url("s1").replace("127.0.0.1", "localhost"))
        .refused(&["not valid for name", "localhost"]);
    reaching(format!("https://{}", plain.address("s1"))).refused(&["does not speak TLS"]);

    cluster.home.sh("mkdir elsewhere; echo 'CA = \"../certs/ca.pem\"' > elsewhere/client.toml");
    cluster.with_env("ALLOT_CA", "").with_env("ALLOT_CONFIG", "elsewhere/client.toml").ok("jobs");
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_peer_with_another_cas_certificate_can_neither_join_nor_vote() {
    let mut cluster = Cluster::secure(3);
    cluster.ok("cluster certs --dir other 127.0.0.1");
    // The outsider trusts the cluster, so only the cluster's own checks can refuse it.
    let stranger = cluster.spare_server("s4", &format!("{} {FOREIGN}", Cluster::TLS));
    cluster.output(&format!("cluster add {stranger}")).refused(&["s4", "not from a trusted authority"]);
    cluster.kill("s4");
    assert_eq!(cluster.json("cluster status")["servers"].as_array().unwrap().len(), 3);

    // This server is a member with a complete log, and the last valid server would need its vote.
    for name in ["s2", "s3"] {
        cluster.kill(name);
    }
    cluster.replace_flag("s2", "--peer-ca", &format!("{FOREIGN} --peer-ca"));
    cluster.restart("s2");
    for server in ["s1", "s2"] {
        eventually("it has no quorum", || !cluster.is_ready(server));
        cluster
            .through(server)
            .with_env("ALLOT_RETRY_FOR", "2s")
            .output("submit -- true")
            .refused(&["no quorum"]);
    }

    // The server lacks only the right certificate, which it loads without a restart.
    cluster.home.sh("cp certs/127.0.0.1.* other/");
    cluster.through("s2").submit("", "true");
}

#[test]
fn certificates_are_renewed_without_a_restart_and_a_broken_one_is_not_taken() {
    let cluster = Cluster::secure(1);
    let by_name = cluster.with_env("ALLOT_SERVERS", &cluster.url("s1").replace("127.0.0.1", "localhost"));
    cluster.home.write("certs/127.0.0.1.pem", "half of a file");
    eventually("it has looked", || {
        cluster.ok("jobs");
        cluster.home.read("s1/log").contains("127.0.0.1.pem: not a certificate in PEM")
    });

    cluster.ok("cluster certs 127.0.0.1 --also localhost --expires 10d");
    cluster.output("cluster certs 127.0.0.1").refused(&["also holds for localhost"]);
    eventually("it has the new name", || by_name.output("jobs").code == Some(0));
    assert!(cluster.home.read("s1/log").contains("127.0.0.1.pem expires within 10d"));
    assert_eq!(cluster.home.sh("stat -c %a certs/*"), "600\n644\n600\n644\n");
}

#[test]
fn plain_text_off_loopback_and_half_a_setting_are_refused() {
    let client = Client::new();
    let port = Port::reserve();
    client.ok("cluster certs s1");
    let server = |flags: &str| client.output(&format!("server --name s1 --dir s1 {flags}"));
    let own = "--cert certs/s1.pem --key certs/s1.key";
    server("--listen 0.0.0.0:0 --advertise s1").refused(&["without TLS", "cert and key", "plain_text"]);
    server(&format!("{own} --peer-listen 0.0.0.0:0 --peer-advertise s1:1"))
        .refused(&["without TLS", "peer_ca"]);
    server("--cert certs/s1.pem").refused(&["cert and key go together"]);
    server("--peer-ca certs/ca.pem").refused(&["peer_ca needs cert"]);
    server(&format!("--listen {port} --cert certs/s1.pem --key certs/ca.key")).refused(&["not the key of"]);

    client
        .output("cluster certs --dir none s1 https://s2:7340")
        .refused(&["https://s2:7340", "no scheme or port"]);
    assert!(!client.home.path("none").exists());
}
