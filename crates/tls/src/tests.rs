use std::fs;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use tokio::net::TcpListener;
use tower_service::Service;

use super::*;
use crate::pem::Pem;

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// Creates a CA, and a certificate from it for `host`.
struct Files {
    _dir: TempDir,
    ca: PathBuf,
    own: Credentials,
}

fn files(host: &str) -> Files {
    let dir = TempDir::new().unwrap();
    let ca = CertificateAuthority::create().unwrap();
    let issued = CertificateAuthority::open(&ca).unwrap().issue(&[host.into()], YEAR).unwrap();
    let write = |name: &str, text: &str| {
        fs::write(dir.path().join(name), text).unwrap();
        dir.path().join(name)
    };
    let own = Credentials { cert: write("s.pem", &issued.cert), key: write("s.key", &issued.key) };
    Files { ca: write("ca.pem", &ca.cert), own, _dir: dir }
}

/// Returns the outcome of a handshake for the server and for the client.
async fn handshake(acceptor: &Acceptor, trust: &Trust) -> (Result<(), String>, Result<(), String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap()).parse().unwrap();
    let dialling = Connector { trust: trust.clone(), timeout: Duration::from_secs(60) }.call(url);
    let (accepted, dialled) =
        tokio::join!(async { acceptor.accept(listener.accept().await?.0).await }, dialling);
    assert!(dialled.as_ref().err().is_none_or(|error| is_permanent(error)));
    (
        accepted.map(drop).map_err(|error| error.to_string()),
        dialled.map(drop).map_err(|error| error.to_string()),
    )
}

#[tokio::test]
async fn peers_accept_only_certificates_of_their_own_ca() {
    let ours = files("127.0.0.1");
    let theirs = files("127.0.0.1");
    let member = MutualTls::load(&ours.own, &ours.ca).unwrap();
    assert_eq!(handshake(&member.acceptor, &member.trust).await, (Ok(()), Ok(())));

    // The other end trusts our CA, so only our end can refuse.
    let stranger = MutualTls::load(&theirs.own, &ours.ca).unwrap();
    assert!(handshake(&member.acceptor, &stranger.trust).await.0.unwrap_err().contains("UnknownIssuer"));
    assert!(
        handshake(&stranger.acceptor, &member.trust)
            .await
            .1
            .unwrap_err()
            .contains("not from a trusted authority")
    );
    let without_any = Trust::of(&ours.ca).unwrap();
    assert!(handshake(&member.acceptor, &without_any).await.0.unwrap_err().contains("no certificates"));
}

#[tokio::test]
async fn a_certificate_is_valid_only_for_its_hosts() {
    let other = files("s2.example");
    let (_, dialled) = handshake(&Acceptor::load(&other.own).unwrap(), &Trust::of(&other.ca).unwrap()).await;
    assert!(dialled.unwrap_err().contains("s2.example"));
}

#[test]
fn wrong_files_are_named() {
    let ours = files("a");
    let theirs = files("b");
    let error = |cert: &Path, key: &Path| {
        Acceptor::load(&Credentials { cert: cert.into(), key: key.into() }).unwrap_err().to_string()
    };
    assert!(error(&ours.own.cert, &theirs.own.key).contains("s.key: not the key of"));
    assert!(error(&ours.own.key, &ours.own.key).ends_with("s.key: not a certificate in PEM"));
    assert!(error(&ours.own.cert, &ours.own.cert).contains("s.pem: not a private key"));
    assert!(error(Path::new("/dev/zero"), &ours.own.key).contains("larger than the limit"));

    let mixed = CertAndKey {
        key: CertificateAuthority::create().unwrap().key,
        ..CertificateAuthority::create().unwrap()
    };
    assert!(CertificateAuthority::open(&mixed).is_err());
}

#[test]
fn files_saved_on_windows_load_and_tell_their_expiry() {
    let ours = files("a");
    for path in [&ours.own.cert, &ours.own.key, &ours.ca] {
        let text = fs::read_to_string(path).unwrap().replace('\n', "\r\n");
        fs::write(path, format!("\u{feff}{text}\r\n")).unwrap();
    }
    MutualTls::load(&ours.own, &ours.ca).unwrap();
    let left =
        Pem::read(&ours.own.cert).unwrap().expiry().unwrap().duration_since(SystemTime::now()).unwrap();
    assert_eq!(left.as_secs() / 86_400, 364);
}

#[test]
fn a_ca_is_found_among_others_and_signs_wildcards() {
    let old = CertificateAuthority::create().unwrap();
    let new = CertificateAuthority::create().unwrap();
    let both = CertificateAuthority::open(&CertAndKey { cert: old.cert + &new.cert, key: new.key }).unwrap();
    let hosts = ["s1", "*.example.com", "10.0.0.1", "::1"].map(String::from);
    let ours = files("a");
    fs::write(&ours.own.cert, both.issue(&hosts, YEAR).unwrap().cert).unwrap();
    assert_eq!(hosts_in(&ours.own.cert), hosts);
}
