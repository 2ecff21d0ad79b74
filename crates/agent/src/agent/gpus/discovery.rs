//! Lists the GPUs for as long as the agent runs, so that a failure is retried and a fault is noticed.
//!
//! A call to the driver can hang and cannot be cancelled. One thread makes all the calls, and nothing joins it.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::listing::{Gpu, Listing};
use super::nvml::Nvml;
use super::smi;
use super::table::Selection;

/// After this long, the node joins without its GPUs, and gains them later.
const FIRST_WAIT: Duration = Duration::from_secs(5);
/// A driver that takes longer than this counts as hung. Without persistence mode, it needs seconds for each GPU.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const NVML_INTERVAL: Duration = Duration::from_secs(1);
/// A check that has to start a program or the library costs much more. Its interval doubles up to this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(15);
const NO_ANSWER: &str = "the driver does not answer";

enum Answer {
    Nvml(Listing),
    /// The library cannot be loaded. These are the GPUs that the kernel module shows.
    Kernel(Vec<Gpu>),
}

pub struct Discovery {
    listings: watch::Receiver<Listing>,
    _task: Option<AbortOnDropHandle<()>>,
}

impl Discovery {
    pub async fn start(selection: &Selection) -> Self {
        if selection.is_empty() {
            return Self { listings: watch::channel(Ok(Vec::new())).1, _task: None };
        }
        let (sender, mut listings) = watch::channel(Err(NO_ANSWER.to_owned()));
        let task = AbortOnDropHandle::new(tokio::spawn(run(sender, selection.is_declared())));
        if timeout(FIRST_WAIT, listings.changed()).await.is_err() {
            tracing::warn!("the GPU driver has not answered yet; going on without it");
        }
        Self { listings, _task: Some(task) }
    }

    /// Resolves after each check, even if that found the same as the last.
    pub async fn changed(&mut self) {
        if self.listings.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    pub fn latest(&self) -> Listing {
        self.listings.borrow().clone()
    }
}

async fn run(listings: watch::Sender<Listing>, is_declared: bool) {
    let (requests, inbox) = mpsc::channel();
    if let Err(error) = std::thread::Builder::new().name("gpus".into()).spawn(move || serve(inbox)) {
        tracing::warn!("cannot start a thread to look for GPUs: {error}");
    }
    let mut last_failure = None;
    let mut publish = |listing: Listing| {
        let failure = listing.as_ref().err().cloned();
        if let Some(why) = failure.as_ref().filter(|_| failure != last_failure) {
            tracing::warn!("cannot list the GPUs, and will keep trying: {why}");
        }
        last_failure = failure;
        let _ = listings.send(listing);
    };
    let mut interval = NVML_INTERVAL;
    loop {
        let (reply, mut pending) = oneshot::channel();
        let _ = requests.send(reply);
        let answer = match timeout(ANSWER_TIMEOUT, &mut pending).await {
            Ok(answer) => answer,
            Err(_) => {
                publish(Err(NO_ANSWER.to_owned()));
                pending.await
            }
        };
        if matches!(&answer, Ok(Answer::Nvml(Ok(gpus))) if !gpus.is_empty()) {
            interval = NVML_INTERVAL;
        }
        publish(match answer {
            Ok(Answer::Nvml(listing)) => listing,
            // In a container, the kernel module also shows GPUs that are not the container's.
            Ok(Answer::Kernel(shown)) => match smi::list(&shown).await {
                Some(listing) => listing,
                None if is_declared => Ok(shown),
                None => Ok(Vec::new()),
            },
            Err(_) => Err("the thread that calls the driver has ended".to_owned()),
        });
        sleep(interval).await;
        interval = (interval * 2).min(LONGEST_INTERVAL);
    }
}

fn serve(requests: mpsc::Receiver<oneshot::Sender<Answer>>) {
    let mut nvml: Option<Nvml> = None;
    for reply in requests {
        // The driver may be installed after the agent has started.
        nvml = nvml.or_else(Nvml::load);
        let _ = reply.send(match &mut nvml {
            Some(nvml) => Answer::Nvml(nvml.list()),
            None => Answer::Kernel(smi::shown_by_kernel()),
        });
    }
}
