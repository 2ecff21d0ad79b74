//! Lists the GPUs on a machine where NVML cannot be loaded. This shows neither faults nor MIG instances.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use tokio::process::Command;

use super::listing::{DRIVER, Gpu, Listing, device_file};

/// `nvidia-smi` hangs when the driver does.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns None if there is no `nvidia-smi`. That does not print minor numbers, so they come from `shown`.
pub async fn list(shown: &[Gpu]) -> Option<Listing> {
    let mut command = Command::new("nvidia-smi");
    command.args(["--query-gpu=index,uuid,name", "--format=csv,noheader"]).kill_on_drop(true);
    let output = match tokio::time::timeout(TIMEOUT, command.output()).await {
        Ok(Ok(output)) => output,
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => return None,
        Ok(Err(error)) => return Some(Err(format!("cannot run nvidia-smi: {error}"))),
        Err(_) => return Some(Err("nvidia-smi does not answer".into())),
    };
    let printed = String::from_utf8_lossy(&output.stdout);
    let gpus = Vec::from_iter(printed.lines().filter_map(|line| parse_row(line, shown)));
    // With one GPU lost, it fails but still lists the others.
    if gpus.is_empty() && !output.status.success() {
        return Some(Err(format!("nvidia-smi failed: {}", printed.trim())));
    }
    Some(Ok(gpus))
}

pub fn parse_row(line: &str, shown: &[Gpu]) -> Option<Gpu> {
    let mut fields = line.splitn(3, ',').map(str::trim);
    let index = fields.next()?.parse().ok()?;
    // In place of a value that it cannot read, it prints a remark in brackets.
    let uuid = fields.next().filter(|uuid| !uuid.starts_with('['))?;
    let name = fields.next()?.to_owned();
    let minor = shown.iter().find(|gpu| gpu.uuid == uuid).map_or(index, |gpu| gpu.minor);
    Some(Gpu { index, uuid: uuid.into(), name, minor, ..Gpu::default() })
}

/// The GPUs that the kernel module shows and that have a device file, in the order of their PCI addresses. Blocks.
pub fn shown_by_kernel() -> Vec<Gpu> {
    let entries = fs::read_dir(Path::new(DRIVER).join("gpus")).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(entries.map(|entry| entry.path().join("information")));
    files.sort();
    let gpus = files.iter().filter_map(|file| parse_information(&fs::read_to_string(file).ok()?));
    let present = gpus.filter(|gpu| device_file(gpu.minor).exists());
    present.zip(0..).map(|(gpu, index)| Gpu { index, ..gpu }).collect()
}

pub fn parse_information(text: &str) -> Option<Gpu> {
    let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
    Some(Gpu {
        // The UUID is all question marks until the GPU has been initialised.
        uuid: value("GPU UUID:").filter(|uuid| !uuid.contains('?')).unwrap_or_default().into(),
        name: value("Model:").unwrap_or_default().into(),
        minor: value("Device Minor:")?.parse().ok()?,
        ..Gpu::default()
    })
}
