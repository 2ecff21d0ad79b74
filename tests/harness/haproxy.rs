//! A real HAProxy, with the configuration in `cluster/`.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use super::{Home, Port, eventually, http_get, shipped};

/// The process is killed when this is dropped.
pub struct Haproxy {
    pub port: Port,
    servers: Vec<String>,
    cert: Option<PathBuf>,
    process: Child,
}

impl Haproxy {
    pub fn start(home: &Home, servers: Vec<String>, cert: Option<PathBuf>) -> Self {
        let port = Port::reserve();
        fs::create_dir(home.path("haproxy")).unwrap();
        Self { process: launch(home, &port, &servers, cert.as_ref()), port, servers, cert }
    }

    pub fn restart(&mut self, home: &Home) {
        self.kill();
        self.process = launch(home, &self.port, &self.servers, self.cert.as_ref());
    }

    fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Haproxy {
    fn drop(&mut self) {
        self.kill();
    }
}

fn launch(home: &Home, port: &Port, servers: &[String], cert: Option<&PathBuf>) -> Child {
    // `setpriv` ends HAProxy even if the tests are killed.
    let mut process = Command::new("setpriv")
        .args(["--pdeathsig", "KILL", "haproxy", "-db", "-f", &shipped("cluster/haproxy.cfg")])
        .env_clear()
        .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()))
        .env("HOME", home.root())
        .env("ALLOT_BALANCER", port.to_string())
        .envs(cert.map(|cert| ("ALLOT_BALANCER_CERT", cert)))
        .envs(servers.iter().zip(1..).map(|(address, number)| (format!("ALLOT_S{number}"), address)))
        .stderr(File::options().create(true).append(true).open(home.path("haproxy/log")).unwrap())
        .spawn()
        .unwrap();
    eventually("HAProxy relays", || {
        assert_eq!(process.try_wait().unwrap(), None, "HAProxy has ended");
        match cert {
            Some(_) => TcpStream::connect(port.to_string()).is_ok(),
            None => http_get(&port.to_string(), "/healthz").is_some(),
        }
    });
    process
}
