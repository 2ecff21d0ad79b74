//! Denies character devices to a cgroup under v2, where that takes a BPF program.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// The programs of the cgroups above, such as systemd's, still run, and each must allow the access.
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: i32 = 2;
/// The kernel's device numbers have this many bits for the minor.
const MINOR_BITS: u32 = 20;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SHIFT_LEFT: u8 = 0x67;
const OR_REGISTER: u8 = 0x4f;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const MOVE: u8 = 0xb7;
const EXIT: u8 = 0x95;

/// The start of `union bpf_attr` for loading. The kernel takes the rest as zeros.
#[repr(C)]
struct Load {
    kind: u32,
    length: u32,
    instructions: u64,
    license: u64,
}

/// The start of `union bpf_attr` for attaching.
#[repr(C)]
struct Attach {
    cgroup: i32,
    program: i32,
    kind: u32,
    flags: u32,
}

/// `devices` are pairs of major and minor. The program lasts as long as the cgroup, which v2 never reuses.
pub fn attach(cgroup: &Path, devices: &[(u32, u32)]) -> io::Result<()> {
    let instructions = program(devices)?;
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        length: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: both addresses are of live values, which the kernel only reads. It returns a new descriptor.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?) };
    let cgroup = File::open(cgroup)?;
    let attach = Attach {
        cgroup: cgroup.as_raw_fd(),
        program: program.as_raw_fd(),
        kind: ATTACH_CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: the attributes have no address in them.
    unsafe { bpf(PROG_ATTACH, &attach) }.map(drop)
}

/// Register 1 points to three words: the access with the device's type in its low half, the major and the minor.
fn program(devices: &[(u32, u32)]) -> io::Result<Vec<[u8; 8]>> {
    let count = i16::try_from(devices.len() + 1).map_err(|_| io::Error::other("too many devices"))? - 1;
    let mut program = vec![
        instruction(LOAD_WORD, (2, 1), 0, 0),
        instruction(AND, (2, 0), 0, 0xffff),
        instruction(LOAD_WORD, (3, 1), 4, 0),
        instruction(SHIFT_LEFT, (3, 0), 0, MINOR_BITS as i32),
        instruction(LOAD_WORD, (4, 1), 8, 0),
        instruction(OR_REGISTER, (3, 4), 0, 0),
        instruction(JUMP_UNLESS_EQUAL, (2, 0), count, CHARACTER_DEVICE),
    ];
    // No driver of character devices has a major above 511, so each number is positive.
    for (&(major, minor), later) in devices.iter().zip((0..count).rev()) {
        program.push(instruction(JUMP_IF_EQUAL, (3, 0), later + 2, ((major << MINOR_BITS) | minor) as i32));
    }
    let verdict =
        |allows: bool| [instruction(MOVE, (0, 0), 0, allows.into()), instruction(EXIT, (0, 0), 0, 0)];
    program.extend(verdict(true));
    // The kernel refuses a program with instructions that nothing reaches.
    if !devices.is_empty() {
        program.extend(verdict(false));
    }
    Ok(program)
}

/// `offset` is in bytes for a load, and for a jump is the number of instructions to skip.
fn instruction(code: u8, (target, source): (u8, u8), offset: i16, immediate: i32) -> [u8; 8] {
    let registers =
        if cfg!(target_endian = "little") { (source << 4) | target } else { (target << 4) | source };
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), immediate.to_ne_bytes());
    [code, registers, a, b, c, d, e, f]
}

/// # Safety
///
/// `attributes` must be what the command expects, and any address in them must be valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
    // SAFETY: the kernel reads no more than the given size. The caller vouches for the content.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
