//! Discovery, faults and fencing of GPUs, with a stand-in for NVIDIA's library and stand-in device files.

use std::process::Command;

use serde_json::json;

use crate::harness::{BINARY, Client, Cluster, Running, eventually, shipped, until_exists};

const PRINT_GPUS: &str = "echo $CUDA_VISIBLE_DEVICES";
/// Prints the name of each device that the task can open.
const PRINT_OPENED: &str = "cd /dev; for device in null nvidiactl nvidia? nvidia-caps/*; do
    if (: < $device) 2> /dev/null; then echo ${device#*/}; fi; done | xargs";

/// Returns a client whose agents load the stand-in. `tests/fixtures/nvml.c` describes the files that it reads.
fn with_nvml(cluster: &Cluster) -> Client {
    cluster.home.sh(&format!("cc -shared -fPIC -o libnvidia-ml.so.1 {}", shipped("tests/fixtures/nvml.c")));
    cluster.with_env("LD_LIBRARY_PATH", &cluster.home.root().display().to_string())
}

fn set_gpus(client: &Client, lines: &str) {
    client.home.write("gpus.new", lines);
    client.home.sh("mv gpus.new gpus");
}

#[track_caller]
fn await_gpus(client: &Client, count: u64, faults: &[&str]) {
    eventually(&format!("n1 has {count} GPUs, with the faults {faults:?}"), || {
        let node = client.node("n1");
        node["capacity"]["gpu"] == count && node["gpu_faults"] == json!(faults)
    });
}

/// Starts a task that keeps its GPU until the file `end` exists, and returns the GPU.
fn occupy(client: &Client, file: &str) -> String {
    client.submit("--gpu 1", &format!("{PRINT_GPUS} > {file}; {}", until_exists("end")));
    eventually("the task has a GPU", || client.home.read(file).ends_with('\n'));
    client.home.read(file)
}

/// Starts an agent with a `/dev` of its own. The GPUs there have the numbers of `zero`, `full` and other harmless
/// devices of the kernel. `setup` is more shell, which runs in that `/dev` before it is put in place.
fn agent_with_devices(client: &Client, setup: &str, flags: &str) -> Running {
    let script = format!(
        "mkdir dev; mount -t tmpfs none dev; cd dev; mkdir shm nvidia-caps; ln -s /proc/self/fd fd
        device() {{ mknod -m 666 $1 c 1 $2; }}
        device null 3; device urandom 9; device nvidiactl 9; {setup}
        cd ..; mount --bind dev /dev; exec \"$0\" \"$@\""
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &script, BINARY]);
    let line = format!("agent --name n1 --dir n1 {flags} --dies-with {}", std::process::id());
    let agent = client.call_through(command, &line).spawn();
    client.await_node("n1", "ready");
    agent
}

#[test]
fn gpus_are_found_late_and_keep_their_identity_when_the_numbering_changes() {
    let mut cluster = Cluster::start(1, "");
    let nvml = with_nvml(&cluster);
    cluster.add_agent_of(&nvml, "n1", "--resources cpu=8");
    set_gpus(&cluster, "aa 0 ok 0\nbb 1 ok 0\n");
    await_gpus(&cluster, 2, &[]);
    assert_eq!(cluster.node("n1")["labels"], json!({ "gpu_model": "A100" }));
    assert_eq!(occupy(&cluster, "first"), "GPU-aa\n");

    cluster.kill("n1");
    set_gpus(&cluster, "bb 1 ok 0\naa 0 ok 0\ncc 2 ok 2\n");
    cluster.restart_as(&nvml, "n1");
    await_gpus(&cluster, 4, &[]);
    assert_eq!(cluster.run("--gpu 3", PRINT_GPUS).ok(), "GPU-bb,MIG-cc1,MIG-cc2\n");
}

#[test]
fn a_faulty_gpu_takes_no_task_until_it_is_healthy_and_the_others_do() {
    let mut cluster = Cluster::start(1, "");
    let nvml = with_nvml(&cluster);
    set_gpus(&cluster, "aa 0 ecc 0\nbb 1 ok 0\n");
    cluster.add_agent_of(&nvml, "n1", "--resources cpu=8");
    eventually("the cluster is at version 2", || cluster.json("cluster status")["version"] == 2);
    let fault = "GPU-aa: has an uncorrectable ECC error";
    await_gpus(&cluster, 2, &[fault]);
    assert!(cluster.ok("nodes").contains(fault));
    assert_eq!(occupy(&cluster, "first"), "GPU-bb\n");

    let waiting = cluster.submit("--gpu 0.5", &format!("{PRINT_GPUS} > second"));
    assert!(cluster.ok(&format!("why {waiting}")).contains(fault));
    assert_eq!(cluster.status(waiting)["tasks"]["waiting"], 1);
    set_gpus(&cluster, "aa 0 ok 0\nbb 1 ok 0\n");
    cluster.wait(waiting);
    assert_eq!(cluster.home.read("second"), "GPU-aa\n");
}

#[test]
#[ignore = "takes about a minute"]
fn every_kind_of_fault_is_noticed_and_a_hung_driver_does_not_hang_the_agent() {
    let mut cluster = Cluster::start(1, "");
    let nvml = with_nvml(&cluster);
    set_gpus(&cluster, "aa 0 ok 0\nbb 1 ok 0\n");
    cluster.home.touch("hang");
    cluster.add_agent_of(&nvml, "n1", "--resources cpu=8");
    cluster.run("", "rm hang").ok();
    await_gpus(&cluster, 2, &[]);

    // A task's own page fault is no fault of the GPU.
    cluster.home.write("xid", "1 31");
    eventually("the event has been read", || !cluster.home.path("xid").exists());
    set_gpus(&cluster, "aa 0 reset 0\nbb 1 ok 0\n");
    await_gpus(&cluster, 2, &["GPU-aa: needs a reset"]);
    for lines in ["aa 0 lost 0\nbb 1 ok 0\n", "bb 1 ok 0\n"] {
        set_gpus(&cluster, lines);
        await_gpus(&cluster, 2, &["GPU-aa: lost"]);
        assert_eq!(cluster.run("--gpu 1", PRINT_GPUS).ok(), "GPU-bb\n");
    }
    set_gpus(&cluster, "aa 0 ok 0\nbb 1 ok 0\n");
    await_gpus(&cluster, 2, &[]);
    cluster.home.write("xid", "1 79");
    await_gpus(&cluster, 2, &["GPU-bb: reported Xid 79"]);

    let events = cluster.changes().len();
    cluster.home.touch("hang");
    await_gpus(&cluster, 2, &["GPU-aa: the driver does not answer", "GPU-bb: the driver does not answer"]);
    assert!(cluster.changes().len() <= events + 1, "a check that found no change has entered the log");
    cluster.run("", "true").ok();
    cluster.stop("n1");
}

#[test]
fn declared_gpus_need_no_driver_and_a_missing_fence_is_shown() {
    let mut cluster = Cluster::start(1, "");
    let visible = cluster.with_env("CUDA_VISIBLE_DEVICES", "93,91,92");
    cluster.add_agent_of(&visible, "n1", "--resources cpu=8,gpu=2 --cgroups false");
    assert_eq!(cluster.run("--gpu 2", PRINT_GPUS).ok(), "93,91\n");
    assert!(cluster.node("n1")["unenforced"].as_array().unwrap().contains(&json!("gpu")));
    visible.output("agent --name n2 --dir n2 --resources gpu=4").refused(&["more GPUs are declared"]);
}

#[test]
#[ignore = "needs root and cgroups"]
fn cgroups_let_a_task_open_only_its_own_declared_gpus() {
    let cluster = Cluster::start(1, "");
    let _agent =
        agent_with_devices(&cluster, "device nvidia0 5; device nvidia1 7", "--resources cpu=8,gpu=2");
    assert_eq!(cluster.node("n1")["unenforced"], json!([]));
    let opened = |flags| cluster.run(flags, PRINT_OPENED).ok();
    assert_eq!(opened(""), "null nvidiactl\n");
    assert_eq!(opened("--gpu 2"), "null nvidiactl nvidia0 nvidia1\n");
    assert_eq!(occupy(&cluster, "first"), "0\n");
    assert_eq!(opened("--gpu 0.5"), "null nvidiactl nvidia1\n");
    assert_eq!(opened(""), "null nvidiactl\n");

    for (flags, expected) in [("", "null nvidiactl\n"), ("--gpu 1", "null nvidiactl nvidia1\n")] {
        let job = cluster.submit(flags, &until_exists("end"));
        let step = cluster.call(&format!("exec {job} -- sh -c")).args([PRINT_OPENED]).output();
        assert_eq!(step.ok(), expected);
    }
}

#[test]
#[ignore = "needs root and cgroups"]
fn cgroups_fence_by_minor_number_and_by_mig_capability() {
    let cluster = Cluster::start(1, "");
    let nvml = with_nvml(&cluster);
    set_gpus(&cluster, "aa 1 ok 0\nbb 0 ok 2\n");
    // These are the capabilities of the first and the second GPU instance of the GPU with minor 0.
    let setup = "device nvidia0 5; device nvidia1 7; device nvidia-caps/nvidia-cap12 8; device nvidia-caps/nvidia-cap21 11";
    let _agent = agent_with_devices(&nvml, setup, "--resources cpu=8");
    await_gpus(&cluster, 3, &[]);
    let opened = || cluster.run("--gpu 1", PRINT_OPENED).ok();
    assert_eq!(opened(), "null nvidiactl nvidia1\n");
    assert_eq!(occupy(&cluster, "first"), "GPU-aa\n");
    assert_eq!(opened(), "null nvidiactl nvidia0 nvidia-cap12\n");
}

#[test]
#[ignore = "needs cgroups"]
fn cgroups_do_not_blame_a_task_when_the_node_runs_out_of_memory() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=4,memory=4Gi");
    // A limit on the keeper's base cgroup stands for the machine's memory.
    let script = r#"[ $ALLOT_ATTEMPT = 1 ] || exit 0
        if own=$(grep :memory: /proc/self/cgroup); then base=/sys/fs/cgroup/memory${own#*:memory:}/..
            echo 0 > $base/memory.swappiness; echo 64M > $base/memory.limit_in_bytes
        else base=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/..
            echo 0 > $base/memory.swap.max; echo 64M > $base/memory.max
        fi
        dd if=/dev/zero of=/dev/null bs=200M count=1"#;
    cluster.wait(cluster.submit("--memory 1Gi", script));
    let reasons =
        Vec::from_iter(cluster.events("task_ended").into_iter().map(|event| event["reason"].clone()));
    assert_eq!(reasons[0], "node_lost", "{reasons:?}");
    assert!(cluster.home.read("n1/log").contains("the node ran out of memory"));
}
