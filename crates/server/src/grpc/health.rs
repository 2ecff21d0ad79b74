//! The standard gRPC health service. It gives the same answer as `/readyz`.

use std::sync::Arc;

use allot_api::proto::{agents_server, allot_server};
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::Service;
use crate::readiness::Phase;
use crate::server::Server;

/// The empty name stands for the whole server.
const SERVICES: [&str; 3] = ["", allot_server::SERVICE_NAME, agents_server::SERVICE_NAME];

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match status_of(&self.0, &request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("there is no such service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let server = self.0.clone();
        let service = Arc::<str>::from(request.into_inner().service);
        let changes = stream::unfold(None, move |sent| {
            let server = server.clone();
            let service = service.clone();
            async move {
                let status = next_status(&server, &service, sent).await?;
                Some((Ok(HealthCheckResponse { status: status.into() }), Some(status)))
            }
        });
        Ok(Response::new(changes.boxed()))
    }
}

fn status_of(server: &Server, service: &str) -> ServingStatus {
    match server.readiness.report() {
        _ if !SERVICES.contains(&service) => ServingStatus::ServiceUnknown,
        Ok(()) => ServingStatus::Serving,
        Err(_) => ServingStatus::NotServing,
    }
}

/// Waits for a status that differs from `sent`. Returns None once the server is closing its connections,
/// because an open stream would delay that.
async fn next_status(server: &Server, service: &str, sent: Option<ServingStatus>) -> Option<ServingStatus> {
    let mut readiness = server.readiness.changes();
    let mut phase = server.readiness.phase.subscribe();
    loop {
        let is_over = *phase.borrow_and_update() >= Phase::ClosingConnections;
        let status = status_of(server, service);
        if Some(status) != sent {
            return Some(status);
        }
        if is_over {
            return None;
        }
        tokio::select! {
            changed = readiness.changed() => changed.ok()?,
            changed = phase.changed() => changed.ok()?,
        }
    }
}
