//! Builds the router and its OpenAPI description from the same routes, so that the two cannot differ.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::Method;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::IntoResponse;
use axum::routing::{MethodFilter, any, get, on};
use axum::{Json, Router};
use bytes::Bytes;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::exchange::{Body, Call, Failure, Reply, SERVER_TIMING, refuse};
use crate::auth::Protocol;
use crate::error::{Error, Result};
use crate::grpc::RULES;
use crate::server::Server;

const BASE: &str = "/api/v1";
const FAILURES: [(&str, &str); 9] = [
    ("400", "The request is wrong."),
    ("401", "The token is missing, unknown, expired or revoked."),
    ("403", "The token may not do that."),
    ("404", "There is no such thing."),
    ("408", "The request came too slowly."),
    ("409", "It cannot be done as things stand."),
    ("410", "The cursor is too old; list the objects again."),
    ("429", "A limit would be passed."),
    ("503", "Try again, on any server."),
];

pub struct Table {
    server: Arc<Server>,
    router: Router,
    paths: Value,
    /// The path and the method of the route that was added last.
    last: (String, String),
    /// Collects the schemas of replies. The schemas of requests are written inline.
    schemas: SchemaGenerator,
}

impl Table {
    pub fn new(server: &Arc<Server>) -> Self {
        let settings = SchemaSettings::draft2020_12()
            .for_serialize()
            .with(|it| it.definitions_path = "/components/schemas".into());
        Self {
            server: server.clone(),
            router: Router::new(),
            paths: json!({}),
            last: Default::default(),
            schemas: settings.into_generator(),
        }
    }

    /// Adds a route. `call` names the gRPC method whose rule applies to it.
    pub fn add<Q, B, R, F>(
        mut self,
        method: &Method,
        path: &str,
        call: &str,
        handler: fn(Call<Q, B>) -> F,
        summary: &str,
    ) -> Self
    where
        Q: DeserializeOwned + JsonSchema + Send + 'static,
        B: Body + Send + 'static,
        R: Reply + 'static,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let rule = RULES.iter().find(|rule| rule.method() == call).expect("a route names a call");
        let path = format!("{BASE}{path}");
        let server = self.server.clone();
        let operation = self.describe::<Q, B, R>(method, &path, call, summary);
        let verb = method.as_str().to_ascii_lowercase();
        self.paths[&path][&verb] = operation;
        self.last = (path.clone(), verb);
        let serve = move |request: Request| async move {
            let answer = |request| async {
                let began = Instant::now();
                let reply = async { handler(Call::of(request).await?).await }.await;
                let response = reply.map_or_else(refuse, IntoResponse::into_response);
                ([(SERVER_TIMING, format!("work;dur={:.2}", began.elapsed().as_secs_f64() * 1e3))], response)
                    .into_response()
            };
            let response = server.admit(rule, Protocol::Http, request, answer).await.unwrap_or_else(refuse);
            ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
        };
        let filter = MethodFilter::try_from(method.clone()).expect("a route has a standard method");
        Self { router: self.router.route(&path, on(filter, serve)), ..self }
    }

    /// Gives the last route its own `operationId`. Ids must be unique, and two routes may share a call.
    pub fn with_id(mut self, id: &str) -> Self {
        let (path, verb) = &self.last;
        self.paths[path][verb]["operationId"] = id.into();
        self
    }

    fn describe<Q: JsonSchema, B: Body, R: Reply>(
        &mut self,
        method: &Method,
        path: &str,
        call: &str,
        summary: &str,
    ) -> Value {
        let mut requests =
            SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true).into_generator();
        let path_parameter = path.split(['{', '}']).nth(1).map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string", "minLength": 1 } }));
        let key = (method != Method::GET).then(|| {
            let description = "The same request, sent again with the same key and token within a minute, happens once.";
            json!({ "name": "Idempotency-Key", "in": "header", "description": description, "schema": { "type": "string", "minLength": 1 } })
        });
        let query = requests.subschema_for::<Q>();
        let required = query.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
        let query = query
            .get("properties")
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
            .map(|(name, schema)| parameter(name, schema.clone(), required.iter().any(|it| it == name)));
        let mut operation = json!({
            "operationId": call,
            "summary": summary,
            "parameters": Vec::from_iter(path_parameter.into_iter().chain(key).chain(query)),
            "responses": { "200": { "description": "Done.", "content": R::describe(&mut self.schemas) } },
        });
        for (code, _) in FAILURES {
            operation["responses"][code] = json!({ "$ref": format!("#/components/responses/{code}") });
        }
        if let Some(content) = B::describe(&mut requests) {
            operation["requestBody"] = json!({ "required": true, "content": content });
        }
        operation
    }

    pub fn into_router(mut self) -> Router {
        let content = Json::<Failure>::describe(&mut self.schemas);
        let failures = FAILURES
            .map(|(code, description)| (code, json!({ "description": description, "content": content })));
        let description = json!({
            "openapi": "3.1.0",
            "info": { "title": "Allot", "version": env!("CARGO_PKG_VERSION") },
            "security": [{ "token": [] }],
            "paths": self.paths,
            "components": {
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
                "responses": Value::from_iter(failures),
                "schemas": self.schemas.take_definitions(true),
            },
        });
        let description = Bytes::from(description.to_string());
        let unknown =
            async || refuse(Error::not_found(format!("there is no such route; see {BASE}/openapi.json")));
        self.router
            .route(
                &format!("{BASE}/openapi.json"),
                get(async move || ([(CONTENT_TYPE, "application/json")], description)),
            )
            .method_not_allowed_fallback(async || {
                refuse(Error::unimplemented("the route does not take that method"))
            })
            .route("/api/{*rest}", any(unknown))
    }
}

/// Describes a query parameter. An optional parameter is left out of a query, so its schema must not allow
/// null.
fn parameter(name: &str, mut schema: Value, is_required: bool) -> Value {
    let description = schema.get("description").cloned().unwrap_or_else(|| json!(""));
    if let Some(inner) = schema.pointer("/anyOf/0") {
        schema = inner.clone();
    }
    if let Some(kind) = schema.pointer("/type/0").cloned() {
        schema["type"] = kind;
    }
    if let Some(words) = schema.get_mut("enum").and_then(Value::as_array_mut) {
        words.retain(|word| !word.is_null());
    }
    json!({ "name": name, "in": "query", "required": is_required, "description": description, "schema": schema })
}
