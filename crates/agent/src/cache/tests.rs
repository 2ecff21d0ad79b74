use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use allot_cache::archive;
use allot_model::InputKind::{Archive, Executable, File};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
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
        self.blobs.lock().unwrap().insert(digest, bytes);
        digest
    }

    fn put_archive(&self) -> Digest {
        let folder = tempfile::tempdir().unwrap();
        let mut bytes = Vec::new();
        fs::write(folder.path().join("inner"), "right").unwrap();
        archive::pack_folder(folder.path(), &mut bytes).unwrap();
        self.put(bytes)
    }

    /// As an agent that has just started has it.
    fn cache(self: &Arc<Self>, limit: u64) -> Arc<Cache> {
        let cluster = self.clone();
        let source: Source = Box::new(move |digest| {
            cluster.downloads.send_modify(|count| *count += 1);
            let fault = cluster.faults.lock().unwrap().pop();
            let bytes = fault.unwrap_or_else(|| Ok(cluster.blobs.lock().unwrap()[&digest].clone()));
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
        Cache::open(self.dir.path().into(), limit, "boot".into(), source, None).unwrap()
    }

    fn downloads(&self) -> usize {
        *self.downloads.borrow()
    }

    async fn until_downloads(&self, count: usize) {
        self.downloads.subscribe().wait_for(|now| *now >= count).await.unwrap();
    }

    fn holds<const N: usize>(&self, digests: [Digest; N]) -> [bool; N] {
        digests.map(|digest| self.dir.path().join(digest.to_string()).exists())
    }
}

async fn get(cache: &Arc<Cache>, digest: Digest, kind: InputKind) -> PathBuf {
    cache.lease(digest).get(kind).await.unwrap().path
}

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn spoil(path: &Path) {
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
        let leases = digests.map(|digest| cache.lease(digest));
        tokio::spawn(async move {
            let items = futures_util::future::try_join_all(leases.iter().map(|lease| lease.get(File))).await;
            items.unwrap().into_iter().map(|item| text(item.path)).collect::<Vec<_>>()
        })
    };
    let first = start();
    cluster.until_downloads(3).await;
    let others = [(); 4].map(|()| start());
    first.abort();
    assert!(first.await.is_err() && cluster.holds(digests) == [false; 3]);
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
    let lease = cache.lease(digest);
    let shelf = lease.shelf.clone();
    tokio::select! { _ = lease.get(File) => unreachable!(), () = cluster.until_downloads(1) => {} }
    drop(lease);
    drop(shelf.lock().await);
    assert!(cluster.holds([digest]) == [false] && fs::read_dir(&cache.scratch).unwrap().count() == 0);
}

#[tokio::test]
async fn the_least_recently_used_go_first_and_the_leased_never() {
    let cluster = Cluster::new();
    let digests @ [a, b, c, d] = [1, 2, 3, 4].map(|byte| cluster.put(vec![byte; BLOCK as usize]));
    let cache = cluster.cache(3 * BLOCK);
    cache.set_evicting(true);
    let lease = cache.lease(a);
    lease.get(File).await.unwrap();
    for digest in [b, c, b, d] {
        get(&cache, digest, File).await;
    }
    assert_eq!(cluster.holds(digests), [true, true, false, true]);

    let cache = cluster.cache(0);
    cache.trim();
    assert_eq!(cluster.holds(digests), [true, true, false, true]);
    let _lease = cache.lease(b);
    cache.set_evicting(true);
    cache.trim();
    assert_eq!(cluster.holds(digests), [false, true, false, false]);
    assert!(matches!(cache.lease(a).get(File).await, Err(Error::Input(why)) if why.contains("cache_limit")));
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
    assert_eq!(cluster.holds([digest]), [false], "the tree counts");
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

    let lease = cache.lease(digest);
    let blob = lease.get(File).await.unwrap();
    let unpacked = lease.shelf.lock().await.unpack(&blob, &cache.scratch, "boot", 4999, None);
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
        spoil(&get(&cache, plain, File).await);
        spoil(&get(&cache, packed, Archive).await.join("inner"));
        if restarts {
            cache = cluster.cache(1 << 20);
        }
        assert_eq!(text(get(&cache, plain, File).await), "right");
        assert_eq!(text(get(&cache, packed, Archive).await.join("inner")), "right");
    }
    assert_eq!(cluster.downloads(), 4);
}

#[tokio::test]
async fn an_absent_cluster_is_waited_out_but_bad_bytes_are_not() {
    let cluster = Cluster::new();
    let cache = cluster.cache(1 << 20);
    let [a, b] = ["right", "other"].map(|bytes| cluster.put(bytes));
    let absent =
        allot_api::Error::Unavailable { after: PAUSE, causes: String::new(), outcome_unknown: false };
    *cluster.faults.lock().unwrap() = vec![Ok("wrong".into()), Err(absent)];
    assert_eq!(text(get(&cache, a, File).await), "right");

    *cluster.faults.lock().unwrap() = vec![Ok("wrong".into()); TRIES];
    assert!(matches!(cache.lease(b).get(File).await, Err(Error::Input(why)) if why.contains("checksum")));
    assert!(matches!(cache.lease(a).get(Archive).await, Err(Error::Input(why)) if why.contains("not a zip")));
    assert!(cluster.holds([b]) == [false] && fs::read_dir(&cache.scratch).unwrap().count() == 0);
}
