//! What the driver says of the machine's GPUs at one moment.

use std::path::{Path, PathBuf};

/// This exists while NVIDIA's kernel module is loaded.
pub const DRIVER: &str = "/proc/driver/nvidia";

/// The GPUs in the driver's order, or why they could not be listed.
pub type Listing = Result<Vec<Gpu>, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    /// The number that `nvidia-smi` shows. It changes when a GPU before it comes or goes.
    pub index: u32,
    /// Empty if it cannot be read.
    pub uuid: String,
    pub name: String,
    /// The N of `/dev/nvidiaN`.
    pub minor: u32,
    pub fault: Option<String>,
    /// Set if the GPU is in MIG mode, in which only its instances can be used.
    pub instances: Option<Vec<Instance>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub uuid: String,
    pub name: String,
    /// The device files of its GPU instance and of its compute instance.
    pub capabilities: Vec<PathBuf>,
}

impl Gpu {
    /// Whether `CUDA_VISIBLE_DEVICES` means this GPU by that name.
    pub fn is_named(&self, name: &str) -> bool {
        name.parse() == Ok(self.index) || abbreviates(name, &self.uuid)
    }
}

/// CUDA accepts the start of a UUID, if that goes beyond `GPU-` or `MIG-`.
pub fn abbreviates(name: &str, uuid: &str) -> bool {
    name.len() > 4 && uuid.starts_with(name)
}

pub fn device_file(minor: u32) -> PathBuf {
    format!("/dev/nvidia{minor}").into()
}

pub fn is_driver_loaded() -> bool {
    Path::new(DRIVER).exists()
}
