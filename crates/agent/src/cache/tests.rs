use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use allot_cache::archive;
use allot_model::InputKind::{Archive, Executable, File};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use tempfile::TempDir;
use tokio::sync::watch;

use super::*;

const BLOCK: u64 = 4096;

/// A cluster that sends each blob in two pieces, the second only while it is `open`.
struct Cluster {
    blobs: Mutex<HashMap<Digest, Bytes>>,
    /// What the next downloads get instead.
    faults: Mutex<Vec<allot_api::Result<Bytes>>>,
    downloads: watch::Sender<usize>,
    open: watch::Sender<bool>,
    dir: TempDir,
}

impl Cluster {
    fn new() -> Arc<Self> {
        let downloads = watch::Sender::new(0);
        let open = watch::Sender::new(true);
        let dir = tempfile::tempdir().unwrap();
        Arc::new(Self { blobs: Mutex::default(), faults: Mutex::default(), downloads, open, dir })
    }

    fn put(&self, bytes: impl Into<Bytes>) -> Digest {
        let bytes = bytes.into();
        let (digest, _) = allot_cache::checksum(&bytes[..], drop).unwrap();
        self.blobs.lock().insert(digest, bytes);
        digest
    }

    fn put_archive(&self) -> Digest {
        let folder = tempfile::tempdir().unwrap();
        let mut bytes = Vec::new();
        fs::write(folder.path().join("inner"), "right").unwrap();
        archive::pack_folder(folder.path(), &mut bytes).unwrap();
        self.put(bytes)
    }

    /// Opens the cache, as an agent does when it starts.
    fn cache(self: &Arc<Self>, limit: u64) -> Arc<Cache> {
        let cluster = self.clone();
        let source: Source = Box::new(move |digest| {
            cluster.downloads.send_modify(|count| *count += 1);
            let fault = cluster.faults.lock().pop();
            let bytes = fault.unwrap_or_else(|| Ok(cluster.blobs.lock()[&digest].clone()));
            let mut open = cluster.open.subscribe();
            let download = bytes.map(|bytes| {
                let size = bytes.len() as u64;
                let first = bytes.slice(..bytes.len() / 2);
                let second = async move {
                    open.wait_for(|open| *open).await.unwrap();
                    Ok(bytes.slice(bytes.len() / 2..))
                };
                Download { size, pieces: stream::iter([Ok(first)]).chain(stream::once(second)).boxed() }
            });
            std::future::ready(download).boxed()
        });
        Cache::open(self.dir.path().into(), limit, "boot".into(), source, Box::new(|_| ()), None).unwrap()
    }

    fn downloads(&self) -> usize {
        *self.downloads.borrow()
    }

    async fn until_downloads(&self, count: usize) {
        self.downloads.subscribe().wait_for(|now| *now >= count).await.unwrap();
    }

    fn has_cached<const N: usize>(&self, digests: [Digest; N]) -> [bool; N] {
        digests.map(|digest| self.dir.path().join(digest.to_string()).exists())
    }
}

async fn get(cache: &Arc<Cache>, digest: Digest, kind: InputKind) -> PathBuf {
    cache.pin(digest).get(kind).await.unwrap().path
}

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn corrupt(path: &Path) {
    fs::remove_file(path).unwrap();
    fs::write(path, "spoilt").unwrap();
}

#[tokio::test]
async fn racing_tasks_fetch_each_file_once_though_the_first_is_cancelled() {
    let cluster = Cluster::new();
    let cache = cluster.cache(BLOCK);
    let digests = ["one", "two", ""].map(|bytes| cluster.put(bytes));
    cache.set_evicting(true);
    cluster.open.send_replace(false);
    let start = || {
        let pins = digests.map(|digest| cache.pin(digest));
        tokio::spawn(async move {
            let items = futures_util::future::try_join_all(pins.iter().map(|pin| pin.get(File))).await;
            items.unwrap().into_iter().map(|item| text(item.path)).collect::<Vec<_>>()
        })
    };
    let first = start();
    cluster.until_downloads(3).await;
    let others = [(); 4].map(|()| start());
    first.abort();
    assert!(first.await.is_err() && cluster.has_cached(digests) == [false; 3]);
    cluster.open.send_replace(true);
    for task in others {
        assert_eq!(task.await.unwrap(), ["one", "two", ""]);
    }
    assert_eq!(cluster.downloads(), 3);
}

#[tokio::test]
async fn a_download_that_nobody_wants_stops_and_leaves_nothing() {
    let cluster = Cluster::new();
    let cache = cluster.cache(BLOCK);
    let digest = cluster.put("one");
    cluster.open.send_replace(false);
    let pin = cache.pin(digest);
    let entry = pin.entry.clone();
    tokio::select! { _ = pin.get(File) => unreachable!(), () = cluster.until_downloads(1) => {} }
    drop(pin);
    drop(entry.lock().await);
    assert!(cluster.has_cached([digest]) == [false] && fs::read_dir(&cache.scratch).unwrap().count() == 0);
}

#[tokio::test]
async fn the_least_recently_used_are_evicted_first_and_the_pinned_never() {
    let cluster = Cluster::new();
    let digests @ [a, b, c, d] = [1, 2, 3, 4].map(|byte| cluster.put(vec![byte; BLOCK as usize]));
    let cache = cluster.cache(3 * BLOCK);
    cache.set_evicting(true);
    let pin = cache.pin(a);
    pin.get(File).await.unwrap();
    for digest in [b, c, b, d] {
        get(&cache, digest, File).await;
    }
    assert_eq!(cluster.has_cached(digests), [true, true, false, true]);

    let cache = cluster.cache(0);
    cache.trim();
    assert_eq!(cluster.has_cached(digests), [true, true, false, true]);
    let _pin = cache.pin(b);
    cache.set_evicting(true);
    cache.trim();
    assert_eq!(cluster.has_cached(digests), [false, true, false, false]);
    assert!(matches!(cache.pin(a).get(File).await, Err(Error::Input(why)) if why.contains("cache_limit")));
}

#[tokio::test]
async fn one_download_serves_every_form_and_outlasts_a_restart() {
    let cluster = Cluster::new();
    let digest = cluster.put_archive();
    let mut seen = Vec::new();
    for _ in 0..2 {
        let cache = cluster.cache(1 << 20);
        let inner = get(&cache, digest, Archive).await.join("inner");
        let paths = [inner, get(&cache, digest, Executable).await, get(&cache, digest, File).await];
        seen.push(paths.map(|path| {
            path.metadata().map(|found| (found.mode() & 0o100, found.ino(), found.ctime_nsec())).unwrap()
        }));
    }
    assert_eq!((seen[0], seen[0].map(|file| file.0), cluster.downloads()), (seen[1], [0, 0o100, 0], 1));
    let cache = cluster.cache(2 * BLOCK);
    cache.set_evicting(true);
    cache.trim();
    assert_eq!(cluster.has_cached([digest]), [false], "the tree counts");
}

#[tokio::test]
async fn what_could_never_fit_is_the_fault_of_the_input() {
    let cluster = Cluster::new();
    let folder = tempfile::tempdir().unwrap();
    let mut bytes = Vec::new();
    fs::write(folder.path().join("inner"), [0; 5000]).unwrap();
    archive::pack_folder(folder.path(), &mut bytes).unwrap();
    let digest = cluster.put(bytes);
    let cache = cluster.cache(u64::MAX);
    assert!(matches!(cache.admit(u64::MAX), Err(Error::Input(_))), "no disk is that large");
    let too_much = cache.make_room(Disk::of(&cache.dir).size).unwrap_err();
    assert!(matches!(cache.blame(too_much.into()), Error::Input(why) if why.contains("free for inputs")));

    let pin = cache.pin(digest);
    let blob = pin.get(File).await.unwrap();
    let unpacked = pin.entry.lock().await.unpack(&blob, &cache.scratch, "boot", 4999, None);
    assert!(matches!(unpacked, Err(Error::Input(why)) if why.contains("more than 4999 bytes")));
    assert_eq!(fs::read_dir(&cache.scratch).unwrap().count(), 0);
}

#[tokio::test]
async fn a_copy_that_has_changed_is_replaced() {
    let cluster = Cluster::new();
    let plain = cluster.put("right");
    let packed = cluster.put_archive();
    let mut cache = cluster.cache(1 << 20);
    for restarts in [false, true] {
        corrupt(&get(&cache, plain, File).await);
        corrupt(&get(&cache, packed, Archive).await.join("inner"));
        if restarts {
            cache = cluster.cache(1 << 20);
        }
        assert_eq!(text(get(&cache, plain, File).await), "right");
        assert_eq!(text(get(&cache, packed, Archive).await.join("inner")), "right");
    }
    assert_eq!(cluster.downloads(), 4);
}

#[tokio::test]
async fn an_unavailable_cluster_is_retried_for_ever_but_bad_bytes_are_not() {
    let cluster = Cluster::new();
    let cache = cluster.cache(1 << 20);
    let [a, b] = ["right", "other"].map(|bytes| cluster.put(bytes));
    let absent =
        allot_api::Error::Unavailable { after: RETRY_DELAY, causes: String::new(), outcome_unknown: false };
    *cluster.faults.lock() = vec![Ok("wrong".into()), Err(absent)];
    assert_eq!(text(get(&cache, a, File).await), "right");

    *cluster.faults.lock() = vec![Ok("wrong".into()); CHECKSUM_TRIES];
    assert!(matches!(cache.pin(b).get(File).await, Err(Error::Input(why)) if why.contains("checksum")));
    assert!(matches!(cache.pin(a).get(Archive).await, Err(Error::Input(why)) if why.contains("not a zip")));
    assert!(cluster.has_cached([b]) == [false] && fs::read_dir(&cache.scratch).unwrap().count() == 0);
}
