//! Encodes tar headers. Names are taken as bytes, and may have any length.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use tar::{EntryType, Header};

pub(super) const BLOCK: u64 = 512;
/// The size of a header's fields for a name and for a link's target.
const FIELD_BYTES: usize = 100;

/// Returns all that comes before an entry's data. `modified` counts from the Unix epoch.
pub(super) fn entry(
    kind: EntryType,
    name: &Path,
    target: &Path,
    mode: u32,
    size: u64,
    modified: Duration,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    let texts = [
        (name, &mut fields.name, EntryType::GNULongName),
        (target, &mut fields.linkname, EntryType::GNULongLink),
    ];
    for (text, field, long_kind) in texts {
        let text = text.as_os_str().as_bytes();
        let length = text.len().min(FIELD_BYTES);
        field[..length].copy_from_slice(&text[..length]);
        if text.len() > FIELD_BYTES {
            bytes.extend(extension(Header::new_gnu(), long_kind, &[text, b"\0"].concat()));
        }
    }
    // A header has whole seconds, and `make` compares nanoseconds.
    if modified.subsec_nanos() != 0 {
        let time = format!("{}.{:09}", modified.as_secs(), modified.subsec_nanos());
        bytes.extend(extension(
            Header::new_ustar(),
            EntryType::XHeader,
            pax_record("mtime", &time).as_bytes(),
        ));
    }
    bytes.extend(finish(header, kind, mode, size, modified.as_secs()));
    bytes
}

/// Returns a global header with these comments, which other programs ignore. A comment must be one line.
pub(super) fn comments(comments: impl Iterator<Item = String>) -> Vec<u8> {
    let records: String = comments.map(|comment| pax_record("comment", &comment)).collect();
    if records.is_empty() {
        return Vec::new();
    }
    extension(Header::new_ustar(), EntryType::XGlobalHeader, records.as_bytes())
}

/// A record starts with its own length, which includes the digits of that number.
fn pax_record(key: &str, value: &str) -> String {
    let rest = format!(" {key}={value}\n");
    let digits = |number: usize| number.to_string().len();
    format!("{}{rest}", rest.len() + digits(rest.len() + digits(rest.len())))
}

fn extension(mut header: Header, kind: EntryType, data: &[u8]) -> Vec<u8> {
    const NAME: &[u8] = b"././@Extension";
    header.as_old_mut().name[..NAME.len()].copy_from_slice(NAME);
    let mut bytes = [&finish(header, kind, 0o644, data.len() as u64, 0), data].concat();
    bytes.resize(bytes.len().next_multiple_of(BLOCK as usize), 0);
    bytes
}

fn finish(mut header: Header, kind: EntryType, mode: u32, size: u64, modified: u64) -> Vec<u8> {
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(modified);
    header.set_cksum();
    header.as_bytes().to_vec()
}
