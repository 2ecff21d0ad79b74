use std::sync::Arc;

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use bytes::Bytes;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::mock::{Mock, listen, refusing};
use crate::{Client, proto};

const SIZE: usize = 2 * BLOB_PIECE + 7;

fn blob() -> Bytes {
    (0..SIZE).map(|at| (at % 251) as u8).collect()
}

/// An S3 store that hangs up after so many bytes of the blob.
async fn store_sending(bytes: usize) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = Vec::new();
            while !request.ends_with(b"\r\n\r\n") && stream.read_buf(&mut request).await.unwrap() > 0 {}
            let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {SIZE}\r\n\r\n");
            stream.write_all(&[head.as_bytes(), &blob()[..bytes]].concat()).await.unwrap();
        }
    });
    address
}

/// Downloads the blob twice. Returns the pieces that the server sent each time, and the reported failures.
async fn download_twice(store: String) -> (Vec<Vec<usize>>, Vec<String>) {
    let sent = Arc::new(Mutex::new(Vec::new()));
    let log = sent.clone();
    let whole = blob();
    let read_blob = move |request: proto::ReadBlobRequest| {
        let mut reply = proto::ReadBlobResponse { size: SIZE as u64, ..Default::default() };
        let offset = request.offset as usize;
        if request.accepts_url {
            reply.url = Some(format!("http://{store}/blob?signature=hush"));
        } else {
            log.lock().push(offset / BLOB_PIECE);
            reply.data = whole.slice(offset..SIZE.min(offset + BLOB_PIECE));
        }
        Ok(reply)
    };
    let failures = Arc::new(Mutex::new(Vec::new()));
    let log = failures.clone();
    let client = Client::new([Mock::default().on("ReadBlob", read_blob).serve().await]).unwrap();
    let client = client.fetching_directly(move |cause| log.lock().push(cause.to_owned()));
    let mut pieces = Vec::new();
    for _ in 0..2 {
        let download = client.download(Digest::default(), None).await.unwrap();
        assert!(download.pieces.map_ok(Vec::from).try_concat().await.unwrap() == blob());
        let mut sent = std::mem::take(&mut *sent.lock());
        sent.sort();
        sent.dedup();
        pieces.push(sent);
    }
    (pieces, failures.lock().clone())
}

#[tokio::test]
async fn a_blob_comes_from_s3_unless_it_is_wanted_again_at_once() {
    let (pieces, failures) = download_twice(store_sending(SIZE).await).await;
    assert_eq!((pieces, failures.len()), (vec![vec![], vec![0, 1, 2]], 0));
}

#[tokio::test]
async fn a_server_supplies_what_s3_does_not() {
    let (_socket, unreachable) = refusing();
    for (store, rest) in [(unreachable, vec![0, 1, 2]), (store_sending(BLOB_PIECE + 9).await, vec![1, 2])] {
        let (pieces, failures) = download_twice(store).await;
        assert_eq!(pieces, [rest, vec![0, 1, 2]]);
        assert!(failures.len() == 1 && !failures[0].contains("hush"), "{failures:?}");
    }
}
