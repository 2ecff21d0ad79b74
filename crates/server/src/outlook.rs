//! The queues as they lately stood, for dashboards and scrapers. However many ask, working it out takes a small part
//! of the server's time, since an answer is used for many times as long as it took.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::QueueView;
use futures_util::FutureExt;
use tokio::sync::{Mutex, watch};

use crate::error::Result;
use crate::server::Server;

const REUSE_FACTOR: u32 = 100;
const LONGEST_REUSE: Duration = Duration::from_secs(10);
/// While a new answer is slow to come, one that has been due for less than this will do.
const OVERDUE: Duration = Duration::from_secs(50);

type Queues = Result<Arc<[QueueView]>>;

#[derive(Default)]
pub(crate) struct Outlook {
    /// With the time at which they are due to be worked out again.
    queues: watch::Sender<Option<(Instant, Queues)>>,
    looking: Mutex<()>,
    /// The metrics that were last made of it, as text.
    pub(crate) gauges: watch::Sender<Option<Arc<str>>>,
    /// Held while those are made.
    pub(crate) gauging: Arc<Mutex<()>>,
}

impl Server {
    /// After `patience`, it makes do with the last answer.
    pub(crate) async fn recent_queues(self: &Arc<Self>, patience: Duration) -> Queues {
        let mut answers = self.outlook.queues.subscribe();
        let last = answers.borrow_and_update().clone();
        if let Some((_, queues)) = last.as_ref().filter(|(due, _)| Instant::now() < *due) {
            return queues.clone();
        }
        let fallback = async {
            match last.filter(|(due, _)| due.elapsed() < OVERDUE) {
                Some((_, queues)) => tokio::time::sleep(patience).map(|()| queues).await,
                None => std::future::pending().await,
            }
        };
        tokio::spawn(self.clone().look_again(answers.clone()));
        tokio::select! {
            queues = fallback => queues,
            _ = answers.changed() => answers.borrow().clone().map_or_else(|| Ok(Arc::default()), |(_, queues)| queues),
        }
    }

    /// Unless another has, since `answers` were last seen.
    async fn look_again(self: Arc<Self>, answers: watch::Receiver<Option<(Instant, Queues)>>) {
        let _only = self.outlook.looking.lock().await;
        if answers.has_changed().unwrap_or(true) {
            return;
        }
        let timed = self.observe(|observer, state, now| {
            let began = Instant::now();
            (Arc::<[_]>::from(observer.queue_views(state, now)), began.elapsed())
        });
        let timed = timed.await;
        let reuse =
            timed.as_ref().map_or(Duration::ZERO, |(_, took)| LONGEST_REUSE.min(*took * REUSE_FACTOR));
        self.outlook.queues.send_replace(Some((Instant::now() + reuse, timed.map(|(queues, _)| queues))));
    }
}
