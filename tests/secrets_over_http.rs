//! The HTTP routes for secrets.

use serde_json::{Value, json};

use crate::harness::{Client, Cluster, http_reply, http_send};

#[test]
fn secrets_are_set_listed_and_removed_and_no_reply_has_a_value() {
    let cluster = Cluster::with_cpus(1);
    let call = |client: &Client, request: &str, key: &str, body: &str| {
        let headers =
            [format!("Authorization: Bearer {}", client.token()), format!("Idempotency-Key: {key}")];
        let request = request.replacen(' ', " /api/v1", 1);
        let sent = http_send(&cluster.address("s1"), &request, &[&headers[0], &headers[1]], body).unwrap();
        let (status, _, reply) = http_reply(sent).unwrap();
        assert!(!reply.contains("hush"), "{reply}");
        (status, serde_json::from_str::<Value>(&reply).unwrap())
    };
    let [ana, bo] = ["ana", "bo"].map(|user| cluster.user(user));
    let set = |key: &str, value: &str| {
        call(&ana, "POST /secrets", key, &json!({ "name": "TOKEN", "value": value }).to_string())
    };
    assert_eq!(set("first", "hush-1"), (200, json!({ "name": "TOKEN" })));
    assert_eq!([set("second", "hush-2").0, set("first", "hush-1").0], [200, 200]);
    assert_eq!(ana.run("--secret TOKEN", "echo $TOKEN").ok(), "hush-2\n", "a repeated request happens once");
    for body in [
        r#""hush""#,
        r#"{"hush": 1}"#,
        r#"{"name": "A=hush", "value": "x"}"#,
        r#"{"name": "A", "value": ""}"#,
    ] {
        assert_eq!(call(&ana, "POST /secrets", "bad", body).0, 400, "{body}");
    }

    let listed = ana.json("secret ls");
    assert_eq!(listed[0]["name"], "TOKEN");
    assert_eq!(call(&ana, "GET /secrets", "-", "").1["items"], listed);
    assert_eq!(call(&cluster, "GET /secrets?all=true", "-", "").1["items"], listed);
    assert_eq!(call(&bo, "GET /secrets", "-", "").1["items"], json!([]));
    assert_eq!(call(&bo, "GET /secrets?all=true", "-", "").0, 403);

    assert_eq!(call(&bo, "DELETE /secrets/TOKEN?user=ana", "1", "").0, 403);
    assert_eq!(["1", "2"].map(|key| call(&ana, "DELETE /secrets/TOKEN", key, "").0), [200, 404]);
}
