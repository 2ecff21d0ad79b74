//! The connection between a member's server and the hub: lines of JSON, after each side has proved that it has the
//! gang's key. As with MPI's own traffic, nothing is encrypted.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::{constant_time, hmac, rand};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{Config, pause_before_retry, with_notice};

const MAX_MESSAGE: usize = 256 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub type Values = BTreeMap<String, String>;
type Nonce = [u8; 16];

/// A message to the hub.
#[derive(Serialize, Deserialize)]
pub enum Up {
    /// The rank is at a barrier, and has put these since the last.
    Barrier(Values),
    Finalized,
}

/// A message from the hub.
#[derive(Serialize, Deserialize)]
pub enum Down {
    /// Every rank is at the barrier.
    Released(Values),
    /// A rank has finalized, so the hub has no more to do.
    Finished,
    Failed(String),
}

trait Connection: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Connection for T {}

pub struct Link(FramedRead<Box<dyn Connection>, LinesCodec>);

impl Link {
    fn new(connection: impl Connection + 'static) -> Self {
        Self(FramedRead::new(Box::new(connection), LinesCodec::new_with_max_length(MAX_MESSAGE)))
    }

    /// Joins rank 0's server to its own hub.
    pub fn pair() -> (Self, Self) {
        let (one, other) = tokio::io::duplex(64 << 10);
        (Self::new(one), Self::new(other))
    }

    pub fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
        Ok([serde_json::to_vec(message)?, b"\n".into()].concat())
    }

    pub async fn send_encoded(&mut self, line: &[u8]) -> Result<()> {
        Ok(self.0.get_mut().write_all(line).await?)
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_encoded(&Self::encode(message)?).await
    }

    /// It is safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(&self.0.next().await.context("it was closed")??)?)
    }

    pub async fn close(&mut self) {
        let _ = self.0.get_mut().shutdown().await;
    }
}

/// Connects to the hub, which listens only once rank 0's program has started.
pub async fn join(config: &Config, report: &dyn Fn(&str)) -> Link {
    let (address, port) = &config.hub;
    let last_error = RefCell::new(anyhow!("there is no answer"));
    let keep_trying = async {
        let mut tries = 0;
        loop {
            match try_to_join(config).await {
                Ok(link) => return link,
                Err(error) => *last_error.borrow_mut() = error,
            }
            pause_before_retry(tries).await;
            tries += 1;
        }
    };
    let notice = || {
        let error = last_error.borrow();
        report(&format!("MPI: still waiting for rank 0 to call MPI_Init; at {address}:{port}, {error:#}"));
    };
    with_notice(keep_trying, notice).await
}

async fn try_to_join(config: &Config) -> Result<Link> {
    let mut stream = TcpStream::connect((config.hub.0.as_str(), config.hub.1)).await?;
    stream.set_nodelay(true)?;
    // Between programs, the hub accepts nobody, so this may wait for as long as rank 0 works alone.
    let (hubs, own) = (read(&mut stream).await?, nonce()?);
    let proof = |role| proof(&config.key, role, config.rank, [hubs, own]);
    stream.write_all(&[&config.rank.to_be_bytes(), &own[..], proof("member").as_ref()].concat()).await?;
    verify(&mut stream, proof("hub")).await?;
    Ok(Link::new(stream))
}

/// The hub's side of the handshake. Returns the member's rank.
pub async fn admit(mut stream: TcpStream, key: &[u8]) -> Result<(u32, Link)> {
    let handshake = async {
        stream.set_nodelay(true)?;
        let own = nonce()?;
        stream.write_all(&own).await?;
        let (rank, members) = (stream.read_u32().await?, read(&mut stream).await?);
        verify(&mut stream, proof(key, "member", rank, [own, members])).await?;
        stream.write_all(proof(key, "hub", rank, [own, members]).as_ref()).await?;
        anyhow::Ok(rank)
    };
    Ok((timeout(HANDSHAKE_TIMEOUT, handshake).await??, Link::new(stream)))
}

/// Tells gangs apart, and reveals nothing of the key.
pub fn public_id(key: &[u8]) -> String {
    hex::encode(&proof(key, "name", 0, Default::default()).as_ref()[..8])
}

fn proof(key: &[u8], role: &str, rank: u32, nonces: [Nonce; 2]) -> hmac::Tag {
    let text = [role.as_bytes(), &rank.to_be_bytes(), nonces.as_flattened()].concat();
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &text)
}

async fn verify(stream: &mut TcpStream, expected: hmac::Tag) -> Result<()> {
    let given: [u8; 32] = read(stream).await?;
    ensure!(
        constant_time::verify_slices_are_equal(&given, expected.as_ref()).is_ok(),
        "another program listens"
    );
    Ok(())
}

async fn read<const N: usize>(stream: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    rand::fill(&mut nonce).ok().context("there are no random numbers")?;
    Ok(nonce)
}
