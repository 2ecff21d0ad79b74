//! Signs in with a browser on this machine, which the provider sends back to a port on loopback (RFC 8252).

use std::collections::HashMap;
use std::env;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use allot_api::Client;
use allot_model::{LoggedIn, LoginGrant, LoginProgress};
use anyhow::{Context, Result, bail};
use axum::Router;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::show::{note, printable};

const PATIENCE: Duration = Duration::from_secs(600);
/// How long the browser has to receive its last page.
const LAST_PAGE_TIMEOUT: Duration = Duration::from_secs(1);

type Parameters = HashMap<String, String>;

pub async fn sign_in(client: &Client, port: u16, token: &str) -> Result<LoggedIn> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on 127.0.0.1:{port}"))?;
    let redirect_uri = format!("http://{}/callback", listener.local_addr()?);
    let login = client.begin_browser_login(&redirect_uri).await?;
    note!("To sign in, open this in a browser on this machine:\n{}", printable(&login.url));
    let has_display = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| env::var_os(name).is_some());
    if !open_if_named(&login.url) && has_display {
        open_with("xdg-open", &login.url);
    }
    let mut parameters = await_callback(listener, login.state).await?;
    let Some(code) = parameters.remove("code") else {
        bail!("the provider answered {}", parameters.get("error").map_or("with no code", String::as_str));
    };
    match client
        .finish_login(LoginGrant::Code { redirect_uri, code, verifier: login.verifier }, token)
        .await?
    {
        LoginProgress::Done(logged_in) => Ok(logged_in),
        LoginProgress::Pending { .. } => bail!("the server did not finish the sign-in"),
    }
}

/// Any local program can call the port, so a request without the right state is refused and changes nothing.
async fn await_callback(listener: TcpListener, state: String) -> Result<Parameters> {
    let (arrived, mut arrivals) = mpsc::channel(1);
    let callback = move |Query(parameters): Query<Parameters>| {
        std::future::ready(if parameters.get("state") == Some(&state) {
            arrived.try_send(parameters).ok();
            (StatusCode::OK, "You can close this page and go back to the terminal.\n")
        } else {
            (StatusCode::BAD_REQUEST, "This is not the sign-in that `allot login` is waiting for.\n")
        })
    };
    let (stop, stopped) = oneshot::channel::<()>();
    let router: Router = Router::new().route("/callback", get(callback));
    let server = axum::serve(listener, router).with_graceful_shutdown(async move {
        stopped.await.ok();
    });
    let serving = tokio::spawn(server.into_future());
    let parameters = timeout(PATIENCE, arrivals.recv()).await.ok().flatten();
    drop(stop);
    timeout(LAST_PAGE_TIMEOUT, serving).await.ok();
    parameters.context("the browser did not come back in time; run `allot login` again")
}

/// Opens the URL with the first command in BROWSER that starts. Returns whether the variable is set.
pub fn open_if_named(url: &str) -> bool {
    let Some(browsers) = env::var("BROWSER").ok().filter(|text| !text.trim().is_empty()) else {
        return false;
    };
    if !browsers.split(':').any(|browser| open_with(browser, url)) {
        note!("cannot start the browser that BROWSER names");
    }
    true
}

/// `%s` in the command stands for the URL, which otherwise comes last. No shell sees the URL.
fn open_with(command: &str, url: &str) -> bool {
    if !["https://", "http://"].iter().any(|scheme| url.starts_with(scheme)) {
        return false;
    }
    let mut words = command.split_whitespace();
    let Some(program) = words.next() else { return false };
    let mut browser = Command::new(program);
    browser.args(words.map(|word| word.replace("%s", url))).args((!command.contains("%s")).then_some(url));
    browser.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().is_ok()
}
