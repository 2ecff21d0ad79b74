//! MPI in gangs: the PMI server, and `mpiexec` and `mpirun` with steps in place of ssh.

use std::ops::Deref;
use std::process::Command;

use crate::harness::{Client, Cluster, Running, eventually, eventually_some, shipped};

/// The cluster of `two-nodes.sh`, whose tasks run under accounts of their own. It acts as its admin's client.
pub struct TwoNodes {
    process: Running,
    admin: Client,
    allot: String,
}

impl TwoNodes {
    /// The programs in the folder that the variable `tools` names, if it is set, come first on every `PATH`.
    pub fn start(tools: &str) -> Self {
        let tools = std::env::var(tools).map(|folder| format!("{folder}/bin:")).unwrap_or_default();
        let path = format!("{tools}{}", std::env::var("PATH").unwrap());
        let client = Client::new().with_env("ALLOT_TASK_USER", "").with_env("PATH", &path);
        let allot = client.binary().display().to_string();
        client.home.sh(&format!("chmod 755 .; mkdir bin; cp {}/* .", shipped("examples")));
        let script = Command::new(shipped("tests/fixtures/two-nodes.sh"));
        let mut process = client.call_through(script, "").args([&allot]).spawn();
        let token = eventually_some("both nodes are ready", || {
            process.assert_running();
            client.home.lines("token").pop()
        });
        let enter = format!("#!/bin/sh\nexec nsenter --net --target {} '{allot}' \"$@\"\n", process.pid());
        client.home.write("bin/allot", &enter);
        client.home.sh("chmod +x bin/allot");
        let admin =
            client.with_env("ALLOT_SERVERS", "http://10.99.0.254:7340").with_env("ALLOT_TOKEN", &token);
        Self { process, admin: admin.with_binary(&client.home.path("bin/allot")), allot }
    }

    /// Runs a script with bash on the client's network, and returns both of its streams.
    #[track_caller]
    pub fn script(&self, script: &str) -> String {
        let script =
            format!("set -euo pipefail; exec 2>&1; allot() {{ '{}' \"$@\"; }}\n{script}", self.allot);
        let enter = format!("--net --target {} bash -c", self.process.pid());
        self.call_through(Command::new("nsenter"), &enter).args([script]).output().ok()
    }
}

impl Deref for TwoNodes {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.admin
    }
}

/// Two nodes with `sum` and `fail`, built with Debian's MPI of this name or with the one in the folder that `tools`
/// names. Returns its launcher too.
fn with_programs(tools: &str, debians: &str) -> (TwoNodes, String) {
    let nodes = TwoNodes::start(tools);
    let (compiler, launcher) = match std::env::var(tools) {
        Ok(folder) => (format!("mpicc -Wl,-rpath,{folder}/lib"), "mpirun".into()),
        Err(_) => (format!("mpicc.{debians}"), format!("mpiexec.{debians}")),
    };
    let fail = shipped("tests/fixtures/mpi/fail.c");
    nodes.script(&format!(
        "export MPICH_CC=cc OMPI_CC=cc; {compiler} sum.c -o sum; {compiler} {fail} -o fail"
    ));
    (nodes, launcher)
}

/// The lines of the output, without their tasks' labels, in order.
fn sorted(output: &str) -> Vec<&str> {
    let unlabelled = output.lines().map(|line| line.split_once("] ").map_or(line, |(_, rest)| rest));
    let mut lines = Vec::from_iter(unlabelled);
    lines.sort_unstable();
    lines
}

#[track_caller]
fn assert_four_ranks_summed(output: &str, times: usize) {
    let lines = sorted(output);
    assert_eq!(lines.len(), 4 * times, "{output}");
    for (at, line) in lines.iter().enumerate() {
        let is_right =
            line.starts_with(&format!("rank {} of 4 on n", at / times)) && line.ends_with("sum is 6");
        assert!(is_right, "{output}");
    }
    assert_eq!(output.matches(" on n1").count(), 2 * times, "{output}");
}

/// What holds for both launchers.
fn check_launcher(nodes: &TwoNodes, mpirun: &str) {
    let run = |flags: &str, script: &str| {
        nodes.call(&format!("run --file sum#bin/sum {flags} -- bash -ec")).args([script]).output()
    };
    assert_four_ranks_summed(&nodes.ok(&format!("run --nodes 2 --cpu 2 --file sum -- {mpirun} ./sum")), 1);
    assert_four_ranks_summed(&nodes.ok(&format!("run --nodes 2 --file sum -- {mpirun} -n 4 ./sum")), 1);
    assert_four_ranks_summed(&nodes.ok(&format!("run --gang-size 4 --file sum -- {mpirun} ./sum")), 1);
    let twice = format!("cd bin; {mpirun} ./sum; {mpirun} -n 1 ./sum : -n 3 ./sum");
    assert_four_ranks_summed(&run("--nodes 2 --cpu 2 --leader-only", &twice).ok(), 2);

    // Members that share a node each run their own rank, with their own directories and the script's variables.
    let describe = r#"[ "$PWD $EXPORTED" = "$ALLOT_TASK_DIR $ALLOT_TASK_DIR/x" -a -w "$TMPDIR" -a -w "$HOME" ] &&
        echo $ALLOT_RANK"#;
    let script = format!("export EXPORTED=$PWD/x; {mpirun} sh -c '{describe}'");
    assert_eq!(sorted(&run("--gang-size 4 --leader-only", &script).ok()), ["0", "1", "2", "3"]);

    // Fewer ranks than CPUs are spread over the members, and the ranks of a member share its CPUs.
    let size = "echo $RANK/$WORLD_SIZE $ALLOT_RANK $LOCAL_RANK $OMP_NUM_THREADS $MKL_NUM_THREADS $GOMAXPROCS";
    nodes.home.write("size", &format!("#!/bin/sh\n{size}\n"));
    nodes.home.sh("chmod +x size");
    let spread = nodes.ok(&format!("run --nodes 2 --cpu 2 -- {mpirun} -n 2 ./size"));
    assert_eq!(sorted(&spread), ["0/2 0 0 2 2 2", "1/2 1 0 2 2 2"]);
    let in_script = |script: String| run("--nodes 1 --cpu 2 --file size", &script).ok();
    assert_eq!(sorted(&in_script(format!("{mpirun} ./size"))), ["0/2 0 0 1 1 1", "1/2 0 1 1 1 1"]);
    let exported = in_script(format!("OMP_NUM_THREADS=2 {mpirun} ./size"));
    assert_eq!(sorted(&exported), ["0/2 0 0 2 2 1", "1/2 0 1 2 2 1"]);

    // Each rank saves its work when it is warned, and the launcher's own processes survive the warning.
    let warned =
        "trap 'trap \"\" USR1; sleep 1; echo saved; exit 0' USR1; echo ready; while :; do sleep 0.1; done";
    nodes.call(&format!("submit --key warned --nodes 2 -- {mpirun} sh -c")).args([warned]).output().ok();
    eventually("both ranks run", || nodes.output("logs warned").stdout.matches("ready").count() == 2);
    nodes.output("signal warned USR1 --to all").exits(0);
    nodes.output("wait warned").exits(0);
    assert_eq!(nodes.output("logs warned").stdout.matches("saved").count(), 2);

    let in_every_member = run("--nodes 2", &format!("{mpirun} bin/sum")).says(&["--leader-only"]);
    assert!(in_every_member.code != Some(0) && in_every_member.stdout.matches("rank 0 ").count() <= 1);
    nodes.output(&format!("run --nodes 2 --file fail -- {mpirun} ./fail abort")).exits(7);
}

#[test]
#[ignore = "needs root, iproute2 and MPICH"]
fn mpich_runs_directly() {
    let (nodes, _) = with_programs("ALLOT_MPICH", "mpich");
    assert_four_ranks_summed(&nodes.ok("run --gang-size 4 -- ./sum"), 1);
    let twice = nodes.call("run --gang-size 4 --file sum -- sh -ec").args(["./sum; ./sum"]).output();
    // MPICH 4.0 shuts the socket down, and a second program must then fail rather than run alone.
    assert_four_ranks_summed(&twice.stdout, if twice.code == Some(0) { 2 } else { 1 });

    // The others would wait for ever, even if a script hides the failure from the gang.
    nodes.output("run --nodes 2 -- ./fail exit").says(&["rank 1 has ended without MPI_Finalize"]).exits(1);
    let hidden = nodes.call("run --nodes 2 --file fail -- sh -c").args(["./fail abort; echo $?"]).output();
    assert_eq!(sorted(&hidden.says(&["rank 1 called MPI_Abort with the code 7"]).ok()), ["137", "137"]);
}

#[test]
#[ignore = "needs root, iproute2 and MPICH"]
fn mpich_runs_through_mpiexec() {
    let (nodes, mpiexec) = with_programs("ALLOT_MPICH", "mpich");
    check_launcher(&nodes, &mpiexec);
    let own = nodes.ok(&format!("run --nodes 2 -- {mpiexec} -genvall printenv ALLOT_NODE"));
    assert_eq!(sorted(&own), ["n1", "n2"]);
    let elsewhere = nodes.output(&format!("run --nodes 2 -- {mpiexec} -hosts 10.99.0.1,10.99.0.3 true"));
    assert_ne!(elsewhere.says(&["is not in this gang"]).code, Some(0));
}

#[test]
#[ignore = "needs root, iproute2 and Open MPI"]
fn open_mpi_runs_through_mpirun_and_fails_without_it() {
    let (nodes, mpirun) = with_programs("ALLOT_OPEN_MPI", "openmpi");
    check_launcher(&nodes, &mpirun);
    nodes.home.sh("cp sum a.out");
    assert_four_ranks_summed(&nodes.ok(&format!("run --nodes 2 --cpu 2 -- {mpirun} -np 4 a.out")), 1);
    let alone = nodes.ok(&format!("run --cpu 1 --file sum -- {mpirun} ./sum"));
    assert!(alone.starts_with("rank 0 of 1 "), "{alone}");
    let direct = nodes.output("run --nodes 2 -- ./sum").says(&["start_this_with_open_mpis_mpirun"]);
    assert!(direct.code != Some(0) && direct.stdout.is_empty(), "{direct:#?}");
}

#[test]
fn members_exchange_values_over_pmi_and_only_the_leader_starts_daemons() {
    let cluster = Cluster::with_cpus(2);
    let script = r#"ask() { echo "cmd=$1" >&$PMI_FD; read -r reply <&$PMI_FD; }
        ask 'init pmi_version=1'; ask "put key=$PMI_RANK value=from$PMI_RANK/$PMI_SIZE"; ask barrier_in
        ask "get key=$((1 - PMI_RANK))"; echo "$PMI_RANK ${reply##*=}"
        PASSED=on allot mpi rsh open-mpi member-1 echo '$ALLOT_RANK $PASSED' || echo "$PMI_RANK refused"
        ask barrier_in; ask finalize"#;
    let output =
        cluster.call("run --gang-size 2 -- bash -ec").args([script]).output().says(&["--leader-only"]);
    assert_eq!(sorted(&output.ok()), ["0 from1/2", "1 from0/2", "1 on", "1 refused"]);
}
