//! Lists the GPUs and their faults through NVIDIA's management library, which is loaded at run time. Every call blocks.
#![expect(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, mem, ptr};

use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION as RECOVERY_ACTION;
use nvml_wrapper_sys::bindings::{
    NVML_DEVICE_MIG_ENABLE as MIG_ENABLED, NvmlLib, nvmlDevice_t as Device,
    nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET as DRAIN_AND_RESET,
    nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_GPU_RESET as GPU_RESET,
    nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NODE_REBOOT as NODE_REBOOT,
    nvmlEccCounterType_enum_NVML_VOLATILE_ECC as SINCE_RESET, nvmlEventData_t as Event,
    nvmlEventSet_t as EventSet, nvmlEventTypeXidCriticalError as XID_EVENT, nvmlFieldValue_t as FieldValue,
    nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED as UNCORRECTED,
    nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as DRIVER_NOT_LOADED,
    nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND as FUNCTION_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST as GPU_IS_LOST,
    nvmlReturn_enum_NVML_ERROR_LIB_RM_VERSION_MISMATCH as VERSION_MISMATCH,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
    nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED as RESET_REQUIRED, nvmlReturn_enum_NVML_SUCCESS as SUCCESS,
    nvmlReturn_t as Code,
};

use super::listing::{Gpu, Instance, Listing};

const LIBRARY: &str = "libnvidia-ml.so.1";
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
/// The Xids that a task's own bug causes. NVIDIA's device plugin for Kubernetes ignores the same ones.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
/// No event says that an Xid is over, so it counts for this long. Lasting damage shows in the other checks.
const XID_COUNTS_FOR: Duration = Duration::from_secs(600);
/// The library sees that a GPU has come back only when it is initialised again.
const RESTART_INTERVAL: Duration = Duration::from_secs(60);
/// The most GPUs, instances of one GPU, or events that one listing reads.
const MOST: u32 = 256;
/// This is more than the library needs for a UUID or a name.
const TEXT_BYTES: u32 = 256;
const NEEDS_RESET: &str = "needs a reset";

/// Calls a function that an older driver may lack.
macro_rules! call {
    ($nvml:expr, $name:ident($($argument:expr),*)) => {
        match &$nvml.library.$name {
            // SAFETY: every caller passes handles of the current initialisation, and pointers to live local values
            // of the types and lengths that the function is told.
            Ok(function) => check(unsafe { function($($argument),*) }),
            Err(_) => Err(FUNCTION_NOT_FOUND),
        }
    };
}

pub struct Nvml {
    library: Box<NvmlLib>,
    initialised_at: Option<Instant>,
    /// Null if the driver reports no events.
    events: EventSet,
    /// The UUIDs of the GPUs whose events go to the set.
    registered: HashSet<String>,
    /// The last critical Xid of each GPU, by UUID.
    xids: HashMap<String, (u64, Instant)>,
    /// The minor number of each MIG capability, by its name in [`MIG_MINORS`].
    capabilities: HashMap<String, u32>,
}

impl Nvml {
    pub fn load() -> Option<Self> {
        // SAFETY: loading runs the library's initialisers, which ask nothing of the process.
        let library = Box::new(unsafe { NvmlLib::new(LIBRARY) }.ok()?);
        Some(Self {
            library,
            initialised_at: None,
            events: ptr::null_mut(),
            registered: HashSet::new(),
            xids: HashMap::new(),
            capabilities: HashMap::new(),
        })
    }

    pub fn list(&mut self) -> Listing {
        let listing = self.initialise().and_then(|()| self.gpus());
        let is_due = self.initialised_at.is_some_and(|at| at.elapsed() >= RESTART_INTERVAL);
        let restarts =
            |gpus: &Vec<Gpu>| gpus.is_empty() || is_due && gpus.iter().any(|gpu| gpu.fault.is_some());
        if listing.as_ref().ok().is_none_or(restarts) {
            self.shut_down();
        }
        listing.map_err(describe)
    }

    fn initialise(&mut self) -> Result<(), Code> {
        if self.initialised_at.is_none() {
            call!(self, nvmlInit_v2())?;
            self.initialised_at = Some(Instant::now());
            let mut events = ptr::null_mut();
            if call!(self, nvmlEventSetCreate(&mut events)).is_ok() {
                self.events = events;
            }
        }
        Ok(())
    }

    fn shut_down(&mut self) {
        if self.initialised_at.take().is_some() {
            self.read_events();
            let events = mem::replace(&mut self.events, ptr::null_mut());
            if !events.is_null() {
                let _ = call!(self, nvmlEventSetFree(events));
            }
            self.registered.clear();
            let _ = call!(self, nvmlShutdown());
        }
    }

    fn gpus(&mut self) -> Result<Vec<Gpu>, Code> {
        self.read_events();
        let mut count = 0;
        call!(self, nvmlDeviceGetCount_v2(&mut count))?;
        let silent = |index, code| Gpu { index, fault: Some(describe(code)), ..Gpu::default() };
        let gpu = |index| self.gpu(index).unwrap_or_else(|code| silent(index, code));
        Ok((0..count.min(MOST)).map(gpu).collect())
    }

    fn gpu(&mut self, index: u32) -> Result<Gpu, Code> {
        let mut device = ptr::null_mut();
        call!(self, nvmlDeviceGetHandleByIndex_v2(index, &mut device))?;
        let uuid = self.uuid(device)?;
        if !self.events.is_null() && !self.registered.contains(&uuid) {
            let registered = call!(self, nvmlDeviceRegisterEvents(device, XID_EVENT.into(), self.events));
            self.registered.extend(optional(registered).is_ok().then(|| uuid.clone()));
        }
        let mut gpu = Gpu { index, uuid, minor: index, ..Gpu::default() };
        if let Err(code) = self.read_layout(device, &mut gpu) {
            // Nothing of the GPU is offered, since it is not known whether it is divided.
            return Ok(Gpu { fault: Some(describe(code)), instances: Some(Vec::new()), ..gpu });
        }
        let xid = self.xids.get(&gpu.uuid).map(|(xid, _)| format!("reported Xid {xid}"));
        let fault = self.fault(device).unwrap_or_else(|code| Some(describe(code))).or(xid);
        Ok(Gpu { fault, ..gpu })
    }

    fn read_layout(&mut self, device: Device, gpu: &mut Gpu) -> Result<(), Code> {
        gpu.name = self.name(device)?;
        optional(call!(self, nvmlDeviceGetMinorNumber(device, &mut gpu.minor)))?;
        let (mut mode, mut pending_mode, mut count) = (0, 0, 0);
        optional(call!(self, nvmlDeviceGetMigMode(device, &mut mode, &mut pending_mode)))?;
        if mode != MIG_ENABLED {
            return Ok(());
        }
        call!(self, nvmlDeviceGetMaxMigDeviceCount(device, &mut count))?;
        let mut instances = Vec::new();
        for index in 0..count.min(MOST) {
            let mut instance = ptr::null_mut();
            match call!(self, nvmlDeviceGetMigDeviceHandleByIndex(device, index, &mut instance)) {
                Ok(()) => instances.push(self.instance(instance, gpu.minor)?),
                Err(NOT_FOUND) => {}
                Err(code) => return Err(code),
            }
        }
        gpu.instances = Some(instances);
        Ok(())
    }

    fn instance(&mut self, device: Device, minor: u32) -> Result<Instance, Code> {
        let (mut gi, mut ci) = (0, 0);
        call!(self, nvmlDeviceGetGpuInstanceId(device, &mut gi))?;
        call!(self, nvmlDeviceGetComputeInstanceId(device, &mut ci))?;
        if self.capabilities.is_empty() {
            let entry = |line: &str| {
                let (name, number) = line.split_once(' ')?;
                Some((name.to_owned(), number.trim().parse::<u32>().ok()?))
            };
            self.capabilities =
                fs::read_to_string(MIG_MINORS).unwrap_or_default().lines().filter_map(entry).collect();
        }
        // Without that file, this is the numbering that NVIDIA's guide to MIG shows.
        let first = 3 + 135 * u64::from(minor) + 9 * u64::from(gi);
        let file = |name: String, otherwise: u64| {
            let number = self.capabilities.get(&name).map_or(otherwise, |number| u64::from(*number));
            PathBuf::from(format!("/dev/nvidia-caps/nvidia-cap{number}"))
        };
        let capabilities = vec![
            file(format!("gpu{minor}/gi{gi}/access"), first),
            file(format!("gpu{minor}/gi{gi}/ci{ci}/access"), first + 1 + u64::from(ci)),
        ];
        Ok(Instance { uuid: self.uuid(device)?, name: self.name(device)?, capabilities })
    }

    /// A check that the GPU does not support, or that the agent's account may not make, finds nothing.
    fn fault(&self, device: Device) -> Result<Option<String>, Code> {
        let passed = |outcome: Result<(), Code>| match outcome {
            Err(code @ (GPU_IS_LOST | RESET_REQUIRED)) => Err(code),
            outcome => Ok(outcome.is_ok()),
        };
        let mut errors = 0;
        if passed(call!(self, nvmlDeviceGetTotalEccErrors(device, UNCORRECTED, SINCE_RESET, &mut errors)))?
            && errors > 0
        {
            return Ok(Some("has an uncorrectable ECC error".into()));
        }
        let (mut corrected, mut uncorrected, mut pending, mut failed) = (0, 0, 0, 0);
        let rows = call!(
            self,
            nvmlDeviceGetRemappedRows(device, &mut corrected, &mut uncorrected, &mut pending, &mut failed)
        );
        if passed(rows)? && (pending != 0 || failed != 0) {
            return Ok(Some(
                if failed == 0 { NEEDS_RESET } else { "cannot remap a bad row of memory" }.into(),
            ));
        }
        let mut retiring = 0;
        if passed(call!(self, nvmlDeviceGetRetiredPagesPendingStatus(device, &mut retiring)))?
            && retiring != 0
        {
            return Ok(Some(NEEDS_RESET.into()));
        }
        // SAFETY: the structure has only numbers, for which zero is valid.
        let mut field: FieldValue = unsafe { mem::zeroed() };
        field.fieldId = RECOVERY_ACTION;
        let has_action = passed(call!(self, nvmlDeviceGetFieldValues(device, 1, &mut field)))?;
        // SAFETY: all of the union is initialised, and any bits are a valid number.
        let action = unsafe { field.value.uiVal };
        Ok(match action {
            _ if !has_action || field.nvmlReturn != SUCCESS => None,
            GPU_RESET | DRAIN_AND_RESET => Some(NEEDS_RESET.into()),
            NODE_REBOOT => Some("needs a reboot".into()),
            _ => None,
        })
    }

    fn read_events(&mut self) {
        self.xids.retain(|_, (_, at)| at.elapsed() < XID_COUNTS_FOR);
        if self.events.is_null() {
            return;
        }
        for _ in 0..MOST {
            // SAFETY: the structure has only numbers and a raw pointer, for which zero is valid.
            let mut event: Event = unsafe { mem::zeroed() };
            if call!(self, nvmlEventSetWait_v2(self.events, &mut event, 0)).is_err() {
                return;
            }
            if event.eventType == u64::from(XID_EVENT)
                && !APPLICATION_XIDS.contains(&event.eventData)
                && let Ok(uuid) = self.uuid(event.device)
            {
                self.xids.insert(uuid, (event.eventData, Instant::now()));
            }
        }
    }

    fn uuid(&self, device: Device) -> Result<String, Code> {
        let mut buffer = [0_u8; TEXT_BYTES as usize];
        call!(self, nvmlDeviceGetUUID(device, buffer.as_mut_ptr().cast(), TEXT_BYTES))?;
        Ok(text(&buffer))
    }

    fn name(&self, device: Device) -> Result<String, Code> {
        let mut buffer = [0_u8; TEXT_BYTES as usize];
        optional(call!(self, nvmlDeviceGetName(device, buffer.as_mut_ptr().cast(), TEXT_BYTES)))?;
        Ok(text(&buffer))
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn check(code: Code) -> Result<(), Code> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

/// Accepts that the GPU or the driver lacks a feature.
fn optional(outcome: Result<(), Code>) -> Result<(), Code> {
    match outcome {
        Err(NOT_SUPPORTED | FUNCTION_NOT_FOUND) => Ok(()),
        other => other,
    }
}

fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

fn describe(code: Code) -> String {
    match code {
        GPU_IS_LOST => "lost".into(),
        RESET_REQUIRED => NEEDS_RESET.into(),
        DRIVER_NOT_LOADED => "the driver is not loaded".into(),
        VERSION_MISMATCH => "the driver and its library are of different versions".into(),
        other => format!("NVML fails with error {other}"),
    }
}
