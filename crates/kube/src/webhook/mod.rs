//! The admission webhook. Only admission sees who made a pod, and Kubernetes' autoscaler sees only the pod, so both
//! the user and the nodes that are open to them are written into it here.

mod fence;
mod stamp;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_model::Access;
use allot_tls::{Acceptor, Credentials};
use anyhow::{Context, Result, anyhow};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation};
use serde::Deserialize;
use serde_json::{Value, json};
use stamp::Author;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::config::Config;
use crate::pod::{Membership, wire};

/// Within the ten seconds that the API server waits.
const PATIENCE: Duration = Duration::from_secs(8);
const CONNECTIONS: usize = 512;
/// An object and its last version, each as large as the API server takes.
const REVIEW_BYTES: usize = 8 << 20;
const DEFAULT_SCHEDULER: &str = "default-scheduler";

type Review = Json<AdmissionReview<DynamicObject>>;

struct Admission {
    config: Arc<Config>,
    trusted: Access,
    allot: allot_api::Client,
}

/// Returns what serves.
pub async fn listen(
    address: SocketAddr,
    credentials: &Credentials,
    config: Arc<Config>,
    allot: allot_api::Client,
) -> Result<impl Future<Output = ()> + use<>> {
    let tls = Acceptor::load(credentials)?;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("admitting pods on {}", listener.local_addr()?);
    let route = |adopts| {
        post(move |State(admission): State<Arc<Admission>>, review: Review| async move {
            admission.review(review, adopts).await
        })
    };
    let router = Router::new()
        .route("/admit", route(false))
        .route("/adopt", route(true))
        .route("/healthz", get(async || "ok"))
        .layer(DefaultBodyLimit::max(REVIEW_BYTES))
        .with_state(Arc::new(Admission { trusted: Access(config.trusted.clone()), config, allot }));
    let room = Arc::new(Semaphore::new(CONNECTIONS));
    Ok(async move {
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((connection, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let tls = tls.clone();
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(async move {
                let _place = place;
                connection.set_nodelay(true).ok()?;
                let stream = timeout(PATIENCE, tls.accept(connection)).await.ok()?.ok()?;
                let mut builder = Builder::new(TokioExecutor::new());
                builder.http1().timer(TokioTimer::new());
                builder.http2().timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(30));
                builder.serve_connection(TokioIo::new(stream), service).await.ok()
            });
        }
    })
}

impl Admission {
    async fn review(&self, Json(review): Review, adopts: bool) -> Review {
        let Some(request) = review.request else {
            return Json(AdmissionResponse::invalid("the review has no request").into_review());
        };
        let mut allowed = AdmissionResponse::from(&request);
        allowed.types = review.types;
        let patch = timeout(PATIENCE, self.patch(&request, adopts))
            .await
            .unwrap_or_else(|_| Err(anyhow!("Allot's servers do not answer")));
        let response = patch.and_then(|patch| {
            Ok(if patch.is_empty() { allowed.clone() } else { allowed.clone().with_patch(patch)? })
        });
        Json(response.unwrap_or_else(|error| allowed.deny(error)).into_review())
    }

    /// If it `adopts`, every pod is stamped, and one that names no scheduler becomes ours.
    async fn patch(
        &self,
        request: &AdmissionRequest<DynamicObject>,
        adopts: bool,
    ) -> Result<json_patch::Patch> {
        let before = json!(request.object);
        let old = request.old_object.as_ref().map(|old| json!(old));
        let path = match &*request.kind.kind {
            "Pod" => "",
            "CronJob" => "/spec/jobTemplate/spec/template",
            _ => "/spec/template",
        };
        let mut after = before.clone();
        let scheduler =
            |pod: &Value| pod["spec"]["schedulerName"].as_str().unwrap_or(DEFAULT_SCHEDULER).to_owned();
        let pod = after
            .pointer_mut(path)
            .filter(|pod| pod["spec"].is_object() && (adopts || self.config.answers_to(&scheduler(pod))));
        if let Some(pod) = pod {
            let author = Author::of(&request.user_info, &self.trusted);
            author.stamp(pod, old.as_ref().and_then(|old| old.pointer(path)), path.is_empty());
            if path.is_empty() && request.operation == Operation::Create {
                let mut seen = wire::Pod::deserialize(&*pod)?;
                seen.metadata.namespace = request.namespace.clone();
                // It belongs on its node, whoever may use that.
                let is_a_daemon =
                    seen.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "DaemonSet")
                        && author.is_controller();
                if let Some(ours) = self
                    .config
                    .scheduler_names
                    .first()
                    .filter(|_| scheduler(pod) == DEFAULT_SCHEDULER && !is_a_daemon)
                {
                    pod["spec"]["schedulerName"] = json!(ours);
                }
                if !self.config.answers_to(&scheduler(pod)) {
                    return Ok(json_patch::diff(&before, &after));
                }
                let member = Membership::of(&seen);
                member.fault.map_or(Ok(()), |fault| Err(anyhow!(fault)))?;
                let preview = self.allot.preview(&member.application, author.is_a_program()).await?;
                fence::build(&mut pod["spec"], &preview, &self.config.pool_label)?;
            }
        }
        Ok(json_patch::diff(&before, &after))
    }
}
