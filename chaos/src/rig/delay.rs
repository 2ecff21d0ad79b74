//! A TUN device that hands each packet back to the kernel a little later. Many kernels are built without netem.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub const DEVICE: &str = "delay";
const PACKETS_IN_FLIGHT: usize = 4096;

pub struct DelayLine(Arc<AtomicU64>);

impl DelayLine {
    pub fn open() -> io::Result<Self> {
        let mut reader = open_device()?;
        let mut writer = reader.try_clone()?;
        let millis = Arc::new(AtomicU64::new(0));
        let delay = millis.clone();
        let (sender, packets) = mpsc::sync_channel(PACKETS_IN_FLIGHT);
        thread::spawn(move || {
            let mut packet = [0; 2048];
            while let Ok(length) = reader.read(&mut packet) {
                let due = Instant::now() + Duration::from_millis(delay.load(Relaxed));
                // A full queue drops packets, as a router does.
                let _ = sender.try_send((due, packet[..length].to_vec()));
            }
        });
        thread::spawn(move || {
            for (due, packet) in packets {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = writer.write(&packet);
            }
        });
        Ok(Self(millis))
    }

    pub fn set(&self, millis: u64) {
        self.0.store(millis, Relaxed);
    }
}

#[expect(unsafe_code)]
fn open_device() -> io::Result<File> {
    let file = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: an `ifreq` is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(DEVICE.bytes()) {
        *place = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: the descriptor is open, and this request reads and writes one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}
