//! The key by which servers without certificates prove themselves.

use std::collections::BTreeSet;
use std::fs;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Server, cluster, eventually, leader};

/// HTTP/2's preface and an empty SETTINGS frame, with which release 0.1 starts a connection.
const PLAIN_GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn distinct_keys(servers: &[Server]) -> usize {
    let key = |server: &Server| fs::read(server.config.dir.join("cluster.key")).unwrap();
    BTreeSet::from_iter(servers.iter().map(key)).len()
}

async fn answers_plain_text(server: &Server) -> bool {
    let mut connection = TcpStream::connect(&server.config.peer_address).await.unwrap();
    connection.write_all(PLAIN_GREETING).await.unwrap();
    let mut header = [0; 4];
    connection.read_exact(&mut header).await.is_ok() && header[0] == 0 && header[3] == 4
}

#[tokio::test]
async fn a_new_cluster_has_one_key_and_never_speaks_plain_text() {
    assert!(!answers_plain_text(&Server::started("empty").await).await);
    let servers = cluster(3).await;
    assert_eq!(distinct_keys(&servers), 1);
    assert!(!answers_plain_text(&servers[0]).await);
}

#[tokio::test]
async fn a_cluster_that_had_no_key_gets_one_and_then_requires_it() {
    let mut servers = cluster(3).await;
    for server in &mut servers {
        server.stop().await;
        for file in ["cluster.key", "proof-required"] {
            fs::remove_file(server.config.dir.join(file)).unwrap();
        }
        server.start().await.unwrap();
    }
    servers[0].write("before").await;
    assert_eq!(distinct_keys(&servers), 3);
    assert!(answers_plain_text(&servers[0]).await);

    eventually("the key to be shared", async || {
        servers[leader(&servers).await].replica().share_key().await.ok()
    })
    .await;
    assert_eq!(distinct_keys(&servers), 1);
    for server in &servers {
        server.replica().require_proof();
    }
    servers[0].stop().await;
    servers[0].start().await.unwrap();
    for server in &servers {
        assert!(!answers_plain_text(server).await);
        server.write("after").await;
    }
}
