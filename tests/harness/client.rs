//! The command line, as one user with one environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::Value;

use super::command::{Call, Output};
use super::{Home, eventually, is_root};

/// The binary that is being tested.
pub const BINARY: &str = env!("CARGO_BIN_EXE_allot");
/// The only variables that are passed on. Any other might lead a test to the developer's own cluster.
const INHERITED: [&str; 2] = ["PATH", "ALLOT_LOG"];

#[derive(Clone)]
pub struct Client {
    pub home: Arc<Home>,
    binary: PathBuf,
    env: BTreeMap<String, String>,
}

/// Returns a line of shell that blocks a task until the test calls `home.touch(file)`.
pub fn until_exists(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.05; done")
}

impl Client {
    /// Makes a client with a new home, which knows of no cluster. `ALLOT_TEST_BINARY` may give the absolute path of
    /// another binary to test, such as an optimised one.
    pub fn new() -> Self {
        let binary = std::env::var_os("ALLOT_TEST_BINARY").map_or(BINARY.into(), PathBuf::from);
        Self { home: Arc::new(Home::new()), binary, env: BTreeMap::new() }
    }

    /// Returns a copy with one more environment variable. An empty value unsets the variable.
    pub fn with_env(&self, key: &str, value: &str) -> Self {
        let mut other = self.clone();
        other.env.insert(key.into(), value.into());
        other
    }

    /// Returns a copy that runs another release's binary.
    pub fn with_binary(&self, binary: &Path) -> Self {
        Self { binary: binary.into(), ..self.clone() }
    }

    /// Returns a copy with a new token from `token create USER_AND_FLAGS`.
    #[track_caller]
    pub fn user(&self, user_and_flags: &str) -> Self {
        self.with_env("ALLOT_TOKEN", self.ok(&format!("token create {user_and_flags}")).trim_end())
    }

    pub fn binary(&self) -> &Path {
        &self.binary
    }

    pub fn token(&self) -> &str {
        &self.env["ALLOT_TOKEN"]
    }

    /// Returns the Rust client, with the same servers and token.
    pub fn api(&self) -> allot_api::Client {
        allot_api::Client::new(self.env["ALLOT_SERVERS"].split(','))
            .unwrap()
            .with_token(self.token())
            .unwrap()
    }

    /// Prepares `allot LINE`, where the line is split at spaces.
    pub fn call(&self, line: &str) -> Call {
        self.call_through(Command::new(&self.binary), line)
    }

    /// Prepares `allot LINE` under `ulimit FLAGS`.
    pub fn call_limited(&self, flags: &str, line: &str) -> Call {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"ulimit {flags} && exec "$0" "$@""#)]).arg(&self.binary);
        self.call_through(shell, line)
    }

    /// Prepares a shell script on the client's machine, in which `allot` is the binary that is being tested.
    pub fn shell(&self, script: &str) -> Call {
        let script = format!("allot() {{ \"$0\" \"$@\"; }}\n{script}");
        self.call_through(Command::new("sh"), "-c").args([script.as_ref(), self.binary.as_os_str()])
    }

    /// Prepares any program, with this client's home and variables.
    pub fn call_through(&self, mut command: Command, line: &str) -> Call {
        command.env_clear().envs(INHERITED.iter().filter_map(|key| Some((key, std::env::var_os(key)?))));
        command.env("HOME", self.home.root()).env("TMPDIR", self.home.root());
        command.env("ALLOT_LOGIN_SOCKET", self.home.path("login.sock"));
        // Under root, tasks run as root too, since they work in the home, which other accounts cannot enter.
        // Any other agent must be told to run every user's tasks.
        let (setting, value) = if is_root() { ("ALLOT_TASK_USER", "root") } else { ("ALLOT_SHARED", "true") };
        command.env(setting, value).envs(&self.env);
        for (key, _) in self.env.iter().filter(|(_, value)| value.is_empty()) {
            command.env_remove(key);
        }
        command.current_dir(self.home.root());
        Call::new(command).args(line.split_whitespace())
    }

    #[track_caller]
    pub fn output(&self, line: &str) -> Output {
        self.call(line).output()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.output(line).ok()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.output(&format!("{line} --json")).json()
    }

    #[track_caller]
    pub fn list(&self, line: &str) -> Vec<Value> {
        serde_json::from_value(self.json(line)).unwrap()
    }

    /// Submits a shell script that runs in the test's home, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> u64 {
        self.call(&format!("submit {flags}")).sh(script).output().ok().trim_end().parse().unwrap()
    }

    /// Runs a shell script in the test's home.
    #[track_caller]
    pub fn run(&self, flags: &str, script: &str) -> Output {
        self.call(&format!("run {flags}")).sh(script).output()
    }

    /// Waits for a job that must succeed.
    #[track_caller]
    pub fn wait(&self, job: u64) {
        self.ok(&format!("wait {job}"));
    }

    #[track_caller]
    pub fn apply_queues(&self, file: &str) -> String {
        self.home.write("queues.toml", file);
        self.ok("queues apply queues.toml")
    }

    #[track_caller]
    pub fn status(&self, job: u64) -> Value {
        self.json(&format!("status {job}"))
    }

    #[track_caller]
    pub fn tasks(&self, job: u64) -> Vec<Value> {
        self.list(&format!("tasks {job}"))
    }

    /// Returns the task of a job that has exactly one.
    #[track_caller]
    pub fn task(&self, job: u64) -> Value {
        let [task] = self.tasks(job).try_into().unwrap();
        task
    }

    #[track_caller]
    pub fn queue(&self, path: &str) -> Value {
        self.list("queues").into_iter().find(|queue| queue["path"] == path).unwrap_or_default()
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> Value {
        self.list("nodes").into_iter().find(|node| node["name"] == name).unwrap_or_default()
    }

    #[track_caller]
    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.list("events").into_iter().filter(|event| event["kind"] == kind).collect()
    }

    /// Returns every event except elections, which a loaded machine may cause at any time.
    #[track_caller]
    pub fn changes(&self) -> Vec<Value> {
        self.list("events").into_iter().filter(|event| event["kind"] != "leader_elected").collect()
    }

    /// Waits until exactly `count` of the job's tasks are in `state`.
    #[track_caller]
    pub fn await_tasks(&self, job: u64, count: u64, state: &str) {
        let what = format!("job {job} has {count} {state}");
        eventually(&what, || self.status(job)["tasks"][state] == count);
    }

    #[track_caller]
    pub fn await_node(&self, name: &str, state: &str) {
        eventually(&format!("{name} is {state}"), || self.node(name)["state"] == state);
    }

    /// Asserts that no queue and no node has anything in use.
    #[track_caller]
    pub fn assert_idle(&self) {
        for queue_or_node in self.list("queues").iter().chain(&self.list("nodes")) {
            let unused = queue_or_node["usage"].as_object().unwrap().values().all(|amount| amount == 0);
            assert!(unused && queue_or_node["running"] == 0, "still in use: {queue_or_node}");
        }
    }
}
