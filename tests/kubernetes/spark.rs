//! Pods that the real `spark-submit` makes, or has made.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::admission::{node_affinity_of, with_webhook};
use super::rig::{Rig, labels, pods_in};
use crate::harness::{Running, eventually_some};

fn add_nodes(rig: &Rig) {
    for (name, role, pool) in
        [("gpu", "worker", "gpu"), ("head", "driver", "default"), ("work", "worker", "default")]
    {
        rig.add_node(
            name,
            16,
            labels(json!({ "kubernetes.io/os": "linux", "role": role, "allot.io/pool": pool })),
        );
    }
}

fn submit(rig: &Rig, mode: &str, rest: &str) -> Running {
    let settings = [
        "container.image=spark",
        "namespace=spark",
        "scheduler.name=yunikorn",
        "submission.waitAppCompletion=false",
        "driver.node.selector.role=driver",
        "driver.label.queue=root.analytics",
        "executor.label.queue=root.analytics",
    ];
    let settings: String =
        settings.iter().map(|setting| format!("--conf spark.kubernetes.{setting} ")).collect();
    let line = format!(
        "--master k8s://{} --deploy-mode {mode} --name etl {settings} --conf spark.ui.enabled=false {rest}",
        rig.url()
    );
    let bo = rig
        .with_env("KUBECONFIG", "bo.kubeconfig")
        .with_env("SPARK_LOCAL_IP", "127.0.0.1")
        .with_env("SPARK_LOCAL_HOSTNAME", "localhost");
    bo.call_through(Command::new("spark-submit"), &line).spawn()
}

#[test]
#[ignore = "needs Kubernetes and Spark"]
fn spark_submit_gets_its_pods_bound_in_both_modes() {
    let (rig, _port) = with_webhook();
    add_nodes(&rig);
    let check = |role: &str, count: usize, node: &str| {
        let pods = eventually_some(&format!("{count} {role} pods are bound"), || {
            let pods = rig.pods().into_iter().filter(|pod| {
                pod["metadata"]["labels"]["spark-role"] == role && pod["spec"]["nodeName"].is_string()
            });
            Some(Vec::from_iter(pods)).filter(|pods| pods.len() == count)
        });
        assert!(pods.iter().all(|pod| pod["spec"]["nodeName"] == node));
        let job = rig
            .job(&format!("spark/{}", pods[0]["metadata"]["labels"]["spark-app-selector"].as_str().unwrap()));
        assert_eq!([&job["name"], &job["user"], &job["queue"]], ["etl", "bo", "root.analytics"]);
        assert_eq!(job["tasks"]["running"], count);
    };
    submit(&rig, "cluster", "--class example.Main local:///opt/job.jar").finish().exits(0);
    check("driver", 1, "head");

    rig.home.write("job.py", "import signal\nimport pyspark\npyspark.SparkContext()\nsignal.pause()\n");
    let _driver =
        submit(&rig, "client", "--conf spark.driver.host=localhost --conf spark.executor.instances=2 job.py");
    check("executor", 2, "work");
}

/// `ALLOT_SAMPLES` names a folder that has `k8s/spark-VERSION-*.json`.
#[test]
#[ignore = "needs Kubernetes and the samples"]
fn samples_of_spark_pods_get_their_ids_and_their_node_affinities() {
    let (rig, _port) = with_webhook();
    add_nodes(&rig);
    let create = |file: &str, namespace: &str| {
        let path = format!("{}/k8s/spark-{file}.json", std::env::var("ALLOT_SAMPLES").unwrap());
        let mut pod: Value = serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap();
        let metadata = pod["metadata"].as_object_mut().unwrap();
        metadata.retain(|key, _| ["labels", "annotations"].contains(&key.as_str()));
        metadata.insert("name".into(), format!("{namespace}-{file}").into());
        rig.call_as("bo", "POST", &pods_in(namespace), &pod).unwrap()
    };
    let key_of = |pod: &Value| {
        let name = pod["metadata"]["name"].as_str().unwrap();
        rig.node_of(name);
        rig.json(&format!(
            "status {}",
            rig.pod(name)["metadata"]["annotations"]["allot.io/job"].as_str().unwrap()
        ))["key"]
            .clone()
    };
    let old = ["3.2.4-cluster-driver", "3.2.4-client-executor-1"].map(|file| create(file, "default"));
    for (file, id) in [
        ("4.3.0-cluster-driver", "etl-cluster-0001"),
        ("4.3.0-client-executor-1", "etl-client-0001"),
        ("4.3.0-client-executor-2", "etl-client-0001"),
    ] {
        assert_eq!(key_of(&create(file, "default")), format!("default/{id}"));
    }
    let plain = create("4.3.0-cluster-driver-plain", "default");
    assert_eq!(
        key_of(&plain),
        format!("default/{}", plain["metadata"]["labels"]["spark-app-selector"].as_str().unwrap())
    );
    assert_eq!(rig.list("jobs").len(), 3);
    assert!(
        old.iter()
            .all(|pod| rig.pod(pod["metadata"]["name"].as_str().unwrap())["spec"]["nodeName"].is_null())
    );

    let rescued = create("3.2.4-client-executor-1", "spark");
    let avoids_gpus = json!({ "key": "allot.io/pool", "operator": "NotIn", "values": ["gpu"] });
    assert!(
        node_affinity_of(&rescued)[0]["matchExpressions"].as_array().unwrap().contains(&avoids_gpus),
        "{rescued}"
    );
    assert_eq!(key_of(&rescued), "spark/etl-client-0001");
    assert_eq!(rig.node_of("spark-3.2.4-client-executor-1"), "work");
}
