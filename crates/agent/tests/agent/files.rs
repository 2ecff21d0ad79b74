//! Inputs and outputs. The scripted server has no blobs, so these tests put them in the node's cache themselves.

use std::fs;
use std::path::PathBuf;

use allot_model::{Digest, End, Input, InputKind, StartFailure};

use crate::node::Node;
use crate::server::{Task, task};
use crate::{FOREVER, until};

fn blob_dir(node: &Node, digest: Digest) -> PathBuf {
    node.config.dir.join("cache").join(digest.to_string())
}

fn seed(node: &Node, bytes: &[u8]) -> Digest {
    let (digest, _) = allot_cache::checksum(bytes, drop).unwrap();
    fs::create_dir_all(blob_dir(node, digest)).unwrap();
    fs::write(blob_dir(node, digest).join("file"), bytes).unwrap();
    digest
}

fn with(mut task: Task, inputs: &[(Digest, &str, InputKind)]) -> Task {
    let inputs = inputs.iter().map(|&(digest, name, kind)| Input { digest, name: name.into(), kind }.into());
    task.launch.inputs = inputs.collect();
    task
}

#[tokio::test]
async fn no_task_can_change_the_inputs_of_the_next_and_none_are_left_behind() {
    let mut node = Node::new().await;
    let script = "#!/bin/sh\nhead -c 1 large; cat 'a/é #1'; [ -x 'a/é #1' ] || echo plain
        echo x > large; echo x > 'a/é #1'; echo kept > result";
    let inputs = [
        (seed(&node, script.as_bytes()), "bin/run", InputKind::Executable),
        (seed(&node, b"small "), "a/é #1", InputKind::File),
        (seed(&node, &vec![b'L'; 9 << 20]), "large", InputKind::File),
    ];
    let mut peer = node.connect(1, &[]).await;
    for job in [1, 2] {
        let task = with(task(job, &["bin/run"]), &inputs);
        assert_eq!(peer.run(&task).await, End::Exited(0));
        assert_eq!(peer.text(&task).await[0], "Lsmall plain\n");
        // This comes before the exit is acknowledged, since a disk that is low on space then loses the directory.
        let left = || fs::read_dir(node.config.dir.join(format!("tasks/{}/work", task.id))).unwrap();
        until("its inputs to go", || left().map(|entry| entry.unwrap().file_name()).eq(["result"])).await;
        peer.change(&[], &[task.id]).await;
        until("its transfer to go", || fs::read_dir(node.config.dir.join("transfers")).unwrap().count() == 0)
            .await;
    }
}

#[tokio::test]
async fn a_bad_input_ends_the_attempt_with_its_cause() {
    let mut node = Node::new().await;
    let broken = with(task(1, &["true"]), &[(seed(&node, b"text"), "env", InputKind::Archive)]);
    let mut peer = node.connect(1, &[]).await;
    assert_eq!(peer.run(&broken).await, End::CouldNotStart(StartFailure::BadInput));
    assert!(peer.text(&broken).await[1].starts_with(r#"allot: cannot use "env": it is not a zip"#));
}

#[tokio::test]
async fn a_live_attempt_keeps_its_blobs_across_a_restart() {
    let mut node = Node::new().await;
    let [used, idle] = [1, 2].map(|byte| seed(&node, &[byte]));
    let script = r#"trap '' TERM; ls "$ALLOT_TASK_DIR" > started; await go"#;
    let task = with(node.script(1, script), &[(used, "data", InputKind::File)]);
    let _peer = node.connect(1, &[&task]).await;
    assert_eq!(node.lines("started").await, "data\n");
    node.stop_agent().await;

    node.config.cache_limit = 0;
    let mut peer = node.connect(2, &[&task.stopped(End::Cancelled, FOREVER)]).await;
    until("the idle blob to go", || !blob_dir(&node, idle).exists()).await;
    peer.catch_up().await;
    assert!(blob_dir(&node, used).exists());
    node.write("go");
    assert_eq!(peer.end_of(&task).await, End::Cancelled);
    until("the other to go", || !blob_dir(&node, used).exists()).await;
}

#[tokio::test]
async fn outputs_are_saved_after_a_restart_and_only_once() {
    let mut node = Node::new().await;
    let mut task = node.script(1, "echo $$ > pid; await go; printf last >&2; touch out");
    task.launch.outputs = vec!["out".into()];
    let _peer = node.connect(1, &[&task]).await;
    let process = node.process("pid").await;
    node.stop_agent().await;
    node.write("go");
    process.gone().await;

    for index in [2, 3] {
        let mut peer = node.connect(index, &[&task]).await;
        assert_eq!(peer.end_of(&task).await, End::OutputsNotSaved);
        // The scripted server refuses every upload.
        let [_, stderr] = peer.text(&task).await;
        assert!(stderr.starts_with("last\nallot: cannot save the outputs: "), "{stderr}");
        assert!(stderr.lines().count() == 2 && stderr.contains("too old for this command"), "{stderr}");
        node.stop_agent().await;
    }
}
