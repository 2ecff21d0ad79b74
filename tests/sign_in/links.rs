//! Linking an account at the provider to a user who exists already.

use serde_json::json;

use super::provider::Provider;
use super::{assert_refused, sign_in, start};

#[test]
fn a_first_sign_in_takes_an_existing_user_only_after_a_link() {
    let provider = Provider::start();
    let cluster = start(1, &provider.issuer(), "");
    let [ana, bo] = ["ana", "bo"].map(|user| cluster.user(user));
    let job = ana.submit("", "true");
    assert_refused(sign_in(&cluster, &provider, json!({})), "`allot user link ana`");
    bo.output("user link ana").refused(&["admin"]);
    cluster.output("user link anna").refused(&["anna"]);

    assert_eq!(ana.json("user link"), json!({ "user": "ana" }));
    sign_in(&cluster, &provider, json!({})).unwrap().ok(&format!("cancel {job}"));
    assert_eq!([&ana, &bo].map(|user| user.list("user ls")[0]["linked"].clone()), [true, false]);
    ana.output("user link").refused(&["already signs in"]);

    let as_bo = json!({ "sub": "2", "preferred_username": "bo" });
    assert_refused(sign_in(&cluster, &provider, as_bo.clone()), "already has a user bo");
    cluster.ok("user link bo");
    assert_eq!(sign_in(&cluster, &provider, as_bo).unwrap().json("whoami")["user"], "bo");
    let links = cluster.list("audit").into_iter().filter(|entry| entry["action"] == "user_link_allowed");
    assert_eq!(Vec::from_iter(links.map(|entry| entry["user"].clone())), ["ana", "admin"]);
}
