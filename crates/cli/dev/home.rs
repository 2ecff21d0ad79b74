//! A development cluster's directory, and what it remembers between runs.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allot_model::file::{self, ParseError, Value};
use allot_model::{Invalid, Resources};
use anyhow::{Context, Result, bail, ensure};

use super::Shape;
use super::ports::Ports;
use crate::files;

const PLAN_FILE: &str = "dev.toml";
const DEFAULT_PORT: u16 = 7340;
const DEFAULT_SERVERS: u16 = 3;
const DEFAULT_AGENTS: u16 = 2;
const DEFAULT_RESOURCES: &str = "cpu=8,memory=16Gi";
/// The members of a `dev` that was just killed hold the lock a moment longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// What runs in the directory. The servers' addresses are in the Raft log, so they cannot change.
pub struct Plan {
    pub ports: Ports,
    pub agents: u16,
    pub resources: Resources,
    pub token: String,
    /// Its id, once it is founded.
    pub cluster: Option<String>,
}

/// The locked directory. Dropping it removes all that was made for a cluster that is not to be kept.
pub struct Home {
    path: PathBuf,
    /// The directory itself, open and locked.
    lock: File,
    temporary: bool,
    litter: Vec<PathBuf>,
}

impl Home {
    pub fn open(dir: Option<&Path>) -> Result<Self> {
        let (path, is_new) = match dir {
            Some(dir) => (files::absolute(dir)?, !dir.exists()),
            None => {
                let private = fs::Permissions::from_mode(0o700);
                let made = tempfile::Builder::new().prefix("allot-dev-").permissions(private).tempdir();
                (made.context("cannot make a temporary directory")?.keep(), true)
            }
        };
        let unusable = || format!("cannot use {} as a directory", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(&path).with_context(unusable)?;
        let lock = File::open(&path).with_context(unusable)?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
                Err(_) => bail!("{} is locked: it is in use by another `allot dev`", path.display()),
            }
        }
        Ok(Self {
            litter: Vec::from_iter(is_new.then(|| path.clone())),
            path,
            lock,
            temporary: dir.is_none(),
        })
    }

    pub fn holds_cluster(dir: &Path) -> bool {
        dir.join(PLAN_FILE).exists()
    }

    /// Resumes the plan that is here, or makes a new one.
    pub fn plan(&mut self, shape: &Shape) -> Result<Plan> {
        let mut plan = if Self::holds_cluster(&self.path) { self.resume(shape)? } else { self.begin(shape)? };
        plan.agents = shape.agents.unwrap_or(plan.agents);
        plan.resources = shape.resources.clone().unwrap_or(plan.resources);
        self.save(&plan)?;
        Ok(plan)
    }

    fn resume(&self, shape: &Shape) -> Result<Plan> {
        let _ = fs::remove_file(self.client_file());
        let mut plan = files::load(&self.plan_file(), |text, _| Plan::parse(text))?;
        let dir = self.path.display();
        let ports = &plan.ports.client;
        if let Some(servers) = shape.servers {
            let has = ports.len();
            ensure!(
                has == usize::from(servers),
                "the cluster in {dir} has --servers {has}, not {servers}; use another --dir"
            );
        }
        if let Some((&has, port)) = ports.first().zip(shape.port.filter(|port| *port != 0)) {
            ensure!(has == port, "the cluster in {dir} has --port {has}, not {port}; use another --dir");
        }
        plan.ports.claim().with_context(|| format!("the cluster in {dir} needs its old ports"))?;
        Ok(plan)
    }

    fn begin(&mut self, shape: &Shape) -> Result<Plan> {
        let plan = Plan {
            ports: Ports::choose(
                shape.port.unwrap_or(DEFAULT_PORT),
                shape.servers.unwrap_or(DEFAULT_SERVERS),
            )?,
            agents: shape.agents.unwrap_or(DEFAULT_AGENTS),
            resources: DEFAULT_RESOURCES.parse()?,
            token: allot_api::new_token(),
            cluster: None,
        };
        let members = plan.server_names().chain(plan.agent_names()).map(|name| self.path.join(name));
        let absent: Vec<_> = members.filter(|dir| fs::symlink_metadata(dir).is_err()).collect();
        self.litter.extend(absent.into_iter().chain([self.plan_file()]));
        let _ = fs::remove_file(self.client_file());
        Ok(plan)
    }

    pub fn save(&self, plan: &Plan) -> Result<()> {
        files::write_private(&self.plan_file(), plan.to_toml())
    }

    /// The cluster works, so a directory that was asked for by name now stays.
    pub fn keep(&mut self) {
        if !self.temporary {
            self.litter.clear();
        }
    }

    pub fn is_kept(&self) -> bool {
        self.litter.is_empty()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn lock(&self) -> &File {
        &self.lock
    }

    pub fn client_file(&self) -> PathBuf {
        self.path.join("client.toml")
    }

    fn plan_file(&self) -> PathBuf {
        self.path.join(PLAN_FILE)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        for path in &self.litter {
            let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
        }
    }
}

impl Plan {
    pub fn server_names(&self) -> impl Iterator<Item = String> + use<> {
        (1..=self.ports.client.len()).map(|number| format!("s{number}"))
    }

    pub fn agent_names(&self) -> impl Iterator<Item = String> + use<> {
        (1..=self.agents).map(|number| format!("n{number}"))
    }

    pub fn urls(&self) -> Vec<String> {
        self.ports.client.iter().map(|port| format!("http://127.0.0.1:{port}")).collect()
    }

    fn to_toml(&self) -> String {
        let Self { ports: Ports { client, peer, .. }, agents, resources, token, cluster } = self;
        let cluster = cluster.as_ref().map(|id| format!("cluster = {id:?}\n")).unwrap_or_default();
        format!(
            "# What `allot dev --dir` resumes.\nports = {client:?}\npeer_ports = {peer:?}\nagents = {agents}\n\
             resources = \"{resources}\"\ntoken = {token:?}\n{cluster}"
        )
    }

    fn parse(text: &str) -> Result<Self, ParseError> {
        file::read(text, &["ports", "peer_ports", "agents", "resources", "token", "cluster"], |table| {
            let get =
                |key| table.get(key).ok_or_else(|| ParseError::from(Invalid(format!("`{key}` is missing"))));
            let ports = |key| {
                get(key)?.list("[7340]")?.into_iter().map(Value::integer).collect::<Result<Vec<_>, _>>()
            };
            Ok(Self {
                ports: Ports::new(ports("ports")?, ports("peer_ports")?)?,
                agents: get("agents")?.integer()?,
                resources: get("resources")?.parse()?,
                token: get("token")?.string()?,
                cluster: table.read("cluster", Value::string)?,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_ports() -> Shape {
        Shape { port: Some(0), ..Shape::default() }
    }

    #[test]
    fn a_kept_directory_resumes_its_plan_but_not_with_other_servers() {
        let dir = tempfile::tempdir().unwrap();
        let mut home = Home::open(Some(dir.path())).unwrap();
        let first = home.plan(&Shape { agents: Some(5), ..free_ports() }).unwrap().to_toml();
        home.keep();
        assert!(Home::open(Some(dir.path())).err().unwrap().to_string().contains("is locked"));
        drop(home);

        let mut home = Home::open(Some(dir.path())).unwrap();
        assert_eq!(home.plan(&Shape::default()).unwrap().to_toml(), first);
        let error = home.plan(&Shape { servers: Some(5), ..free_ports() }).err().unwrap();
        assert!(error.to_string().contains("has --servers 3, not 5"), "{error}");
    }

    #[test]
    fn a_cluster_that_never_worked_leaves_only_what_was_there() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("s1")).unwrap();
        let mut home = Home::open(Some(dir.path())).unwrap();
        home.plan(&free_ports()).unwrap();
        fs::create_dir(dir.path().join("s2")).unwrap();
        drop(home);
        let left: Vec<_> =
            fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(left, ["s1"]);
    }
}
