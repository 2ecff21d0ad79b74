//! Creates a cluster's TLS certificates.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_model::parse_duration;
use allot_tls::{CertAndKey, CertificateAuthority};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::files;
use crate::show::{self, Format, note, printable};

const CA_NAME: &str = "ca";

/// Create a CA, and a TLS certificate for each server; no cluster is needed
///
/// If the directory already has a CA, it is reused, so the same command renews certificates or adds one for a
/// new server. Servers load changed files without a restart. Keep ca.key off the servers: anyone who has it
/// can join the cluster as a server.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot cluster certs s1.example.com s2.example.com s3.example.com --also allot.example.com
  allot cluster certs --dir tls s4,10.0.0.4")]
pub struct Certs {
    /// For each server, the host names and IP addresses at which it is reached. Its files are named after the
    /// first
    #[arg(required = true, value_name = "HOST[,HOST]")]
    servers: Vec<String>,
    /// An extra name for every certificate, such as the load balancer's (repeatable)
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    also: Vec<String>,
    /// The directory for the files
    #[arg(long, default_value = "certs")]
    dir: PathBuf,
    /// How long the servers' certificates are valid
    #[arg(long, value_name = "TIME", default_value = "1825d", value_parser = parse_duration)]
    expires: Duration,
}

impl Certs {
    pub fn run(self, format: Format) -> Result<()> {
        ensure!(!self.expires.is_zero(), "--expires is zero");
        let (ca, ca_key) = self.files_of(CA_NAME);
        let is_new = !ca.exists() && !ca_key.exists();
        let ca_files = if is_new {
            CertificateAuthority::create()?
        } else {
            CertAndKey { cert: files::read_text(&ca)?, key: files::read_text(&ca_key)? }
        };
        let authority = CertificateAuthority::open(&ca_files)
            .with_context(|| format!("cannot sign with {}", ca_key.display()))?;
        let issue = |server: &String| {
            let hosts = server.split(',').chain(self.also.iter().map(String::as_str));
            let hosts =
                Vec::from_iter(hosts.map(|host| host.trim().trim_matches(['[', ']']).to_ascii_lowercase()));
            ensure!(
                hosts[0] != CA_NAME && !hosts[0].starts_with('*'),
                "a server's files cannot be named {}; put another of its names first",
                hosts[0]
            );
            let (earlier, _) = self.files_of(&hosts[0]);
            let mut dropped = allot_tls::hosts_in(&earlier);
            dropped.retain(|host| !hosts.contains(host));
            ensure!(
                dropped.is_empty(),
                "{} also holds for {}; give those names again, or remove that file first",
                earlier.display(),
                dropped.join(", ")
            );
            Ok((hosts[0].clone(), authority.issue(&hosts, self.expires)?))
        };
        // All certificates are issued before any is written, so that a mistake leaves no files behind.
        let issued = self.servers.iter().map(issue).collect::<Result<Vec<_>>>()?;

        fs::create_dir_all(&self.dir).with_context(|| format!("cannot make {}", self.dir.display()))?;
        if is_new {
            write(&ca_files, &ca, &ca_key)?;
        }
        let mut servers = Vec::new();
        for (name, issued) in &issued {
            let (cert, key) = self.files_of(name);
            write(issued, &cert, &key)?;
            servers
                .push(json!({ "name": name, "cert": cert.to_string_lossy(), "key": key.to_string_lossy() }));
        }
        if format.json {
            return show::json(&json!({ "ca": ca.to_string_lossy(), "servers": servers }));
        }
        let names = Vec::from_iter(issued.iter().map(|(name, _)| name.as_str()));
        note!(
            "Made certificates for {} in {}, signed by {} authority.\n\
             Give each server its own two files and ca.pem, and set, for example:\n\n\
             cert = \"{first}.pem\"\nkey = \"{first}.key\"\npeer_ca = \"ca.pem\"\n\n\
             Clients and agents need only ca.pem, as `ca` in their file or as ALLOT_CA. Keep ca.key to yourself.",
            names.join(", "),
            printable(&self.dir.to_string_lossy()),
            if is_new { "a new" } else { "its" },
            first = names[0],
        );
        Ok(())
    }

    fn files_of(&self, name: &str) -> (PathBuf, PathBuf) {
        (self.dir.join(format!("{name}.pem")), self.dir.join(format!("{name}.key")))
    }
}

fn write(issued: &CertAndKey, cert: &Path, key: &Path) -> Result<()> {
    files::write_private(key, &issued.key)?;
    files::write_private(cert, &issued.cert)?;
    Ok(fs::set_permissions(cert, Permissions::from_mode(0o644))?)
}
