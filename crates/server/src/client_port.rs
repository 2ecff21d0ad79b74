//! The client port: gRPC, the HTTP API, the dashboard, health checks and metrics.

use std::sync::Arc;
use std::time::Duration;

use allot_api::proto::agents_server::AgentsServer;
use allot_api::proto::allot_server::AllotServer;
use allot_model::limits::MESSAGE_BYTES;
use allot_tls::Acceptor;
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;

use crate::connections::Port;
use crate::grpc::Service;
use crate::readiness::Phase;
use crate::server::Server;
use crate::{dashboard, grpc, metrics, rest};

const METRICS_UPKEEP: Duration = Duration::from_secs(5);
/// The largest reflection request. It is small because reflection needs no token.
const REFLECTION_BYTES: usize = 4 << 10;
const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// These routes are served in plain text even when the port uses TLS.
fn health_checks(server: &Arc<Server>) -> Router {
    let server = server.clone();
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async move || readiness(&server)))
}

pub fn routes(server: &Arc<Server>, metrics: PrometheusHandle) -> anyhow::Result<Router> {
    let service = Service(server.clone());
    let exporter = Arc::new(metrics::Exporter {
        recorded: metrics,
        states: server.states.clone(),
        readiness: server.readiness.clone(),
        observer: server.observer.clone(),
        counters: server.counts.clone(),
        from_state: Default::default(),
        refreshing: Default::default(),
    });
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure();
        builder
            .register_encoded_file_descriptor_set(allot_api::proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let scrape = async move || ([(CONTENT_TYPE, METRICS_TYPE)], exporter.scrape().await);
    Ok(Routes::new(AllotServer::new(service.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(HealthServer::new(service.clone()))
        .add_service(AgentsServer::new(service).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(REFLECTION_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(REFLECTION_BYTES))
        .into_axum_router()
        .route_layer(from_fn_with_state(server.clone(), grpc::guard))
        .merge(health_checks(server))
        .merge(dashboard::routes(server))
        .merge(rest::routes(server))
        .route("/metrics", get(scrape))
        .fallback(async || StatusCode::NOT_FOUND))
}

pub async fn serve(
    server: Arc<Server>,
    listener: TcpListener,
    tls: Option<Acceptor>,
    all: Router,
    metrics: PrometheusHandle,
) {
    let port = match tls {
        Some(acceptor) => {
            Port { plain: health_checks(&server).fallback(ask_for_tls), secure: Some((acceptor, all)) }
        }
        None => Port { plain: all, secure: None },
    };
    let upkeep = async {
        loop {
            tokio::time::sleep(METRICS_UPKEEP).await;
            metrics.run_upkeep();
        }
    };
    tokio::select! {
        () = port.serve(listener, &server) => {}
        () = upkeep => {}
    }
    server.readiness.phase.send_replace(Phase::Closed);
}

async fn ask_for_tls(headers: HeaderMap) -> Response {
    const MESSAGE: &str = "this server takes only TLS; write its address with https://";
    match headers.get(CONTENT_TYPE) {
        Some(kind) if kind.as_bytes().starts_with(b"application/grpc") => {
            Status::invalid_argument(MESSAGE).into_http()
        }
        _ => (StatusCode::BAD_REQUEST, format!("{MESSAGE}\n")).into_response(),
    }
}

fn readiness(server: &Server) -> (StatusCode, String) {
    match server.readiness.report() {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}
