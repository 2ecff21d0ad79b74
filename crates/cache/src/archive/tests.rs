use std::fs::{self, File, Permissions};
use std::io::{Cursor, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::SystemTime;

use tar::EntryType::{self, Directory, Fifo, Link, Regular, Symlink};
use tempfile::{TempDir, tempdir};
use zip::write::SimpleFileOptions;

use super::layout::Layout;
use super::*;

const ODD: &str = "lib/é #1 [x].txt";

/// Each entry with its content or its target.
type Entries<'a> = &'a [(EntryType, &'a str, &'a str)];

const SAMPLE: Entries = &[
    (Regular, ODD, "odd"),
    (Regular, "run", "#!/bin/sh"),
    (Regular, "nothing", ""),
    (Directory, "void/", ""),
    (Symlink, "lib/up", "../run"),
];

/// Writes names as they are, which the tar crate would refuse to.
fn tar(entries: Entries) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        let (data, target) = if *kind == Regular { (*text, "") } else { ("", *text) };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(data.len() as u64);
        header.set_mode(if *name == "run" { 0o6755 } else { 0o600 });
        header.set_cksum();
        tar.append(&header, data.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn zip(entries: Entries) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (kind, name, text) in entries {
        let options =
            SimpleFileOptions::default().unix_permissions(if *name == "run" { 0o755 } else { 0o600 });
        match kind {
            Directory => zip.add_directory(*name, options).unwrap(),
            Symlink => zip.add_symlink(*name, *text, options).unwrap(),
            _ => zip.start_file(*name, options).map(|()| zip.write_all(text.as_bytes())).unwrap().unwrap(),
        }
    }
    zip.finish().unwrap().into_inner()
}

fn formats(entries: Entries) -> [Vec<u8>; 4] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&tar(entries)).unwrap();
    [tar(entries), gzip.finish().unwrap(), zstd::encode_all(&tar(entries)[..], 1).unwrap(), zip(entries)]
}

fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn unpacked(bytes: &[u8]) -> TempDir {
    let file = file(bytes);
    let into = tempdir().unwrap();
    check(&file).unwrap();
    unpack(&file, into.path()).unwrap();
    into
}

fn refusal(bytes: &[u8]) -> String {
    let file = file(bytes);
    let outer = tempdir().unwrap();
    let error = unpack(&file, &outer.path().join("in")).unwrap_err();
    assert_eq!(check(&file).unwrap_err().to_string(), error.to_string());
    assert!(
        !matches!(error, Error::Disk { .. }) && fs::read_dir(outer.path()).unwrap().count() == 1,
        "{error}"
    );
    error.to_string()
}

fn assert_sample(folder: &Path) {
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    assert_eq!([ODD, "nothing", "lib/up"].map(read), ["odd", "", "#!/bin/sh"]);
    assert_eq!(["run", ODD].map(|name| folder.join(name).metadata().unwrap().mode() & 0o7100), [0o100, 0]);
    assert!(folder.join("void").is_dir() && folder.join("lib/up").is_symlink());
}

fn packed(folder: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    pack_folder(folder, &mut bytes).map(|()| bytes)
}

#[test]
fn every_format_unpacks_even_if_it_is_empty() {
    formats(SAMPLE).iter().for_each(|bytes| assert_sample(unpacked(bytes).path()));
    formats(&[]).iter().for_each(|bytes| assert_eq!(fs::read_dir(unpacked(bytes)).unwrap().count(), 0));
}

#[test]
fn a_tar_may_have_hard_links_replace_a_file_and_start_like_a_zip() {
    let entries: Entries = &[
        (Regular, "PK\x03\x04", ""),
        (Directory, "./", ""),
        (Regular, "a", "1"),
        (Link, "d/b", "./a"),
        (Regular, "a", "2"),
    ];
    let folder = unpacked(&tar(entries));
    assert_eq!(["a", "d/b"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap()), ["2", "1"]);
}

#[test]
fn nothing_leaves_the_folder() {
    let cases: [(Entries, &str); 8] = [
        (&[(Regular, "a/../../b", "x")], r#""a/../../b" leaves"#),
        (&[(Regular, "/dev/null/b", "x")], "leaves"),
        (&[(Symlink, "bin/python", "/usr/bin/python3")], r#""bin/python" is a link to "/usr/bin/python3""#),
        (&[(Symlink, "a/b", "../..")], "leaves"),
        (&[(Symlink, "a", "d/up/.."), (Symlink, "d/up", "..")], "leaves"),
        (&[(Symlink, "a", "b"), (Symlink, "b", "a")], "loop"),
        (&[(Symlink, "a", "."), (Regular, "a/b", "x")], "not a folder"),
        (&[(Regular, "a/b", "x"), (Symlink, "a", ".")], "twice"),
    ];
    for (entries, cause) in cases {
        formats(entries)
            .iter()
            .for_each(|bytes| assert!(refusal(bytes).contains(cause), "{}", refusal(bytes)));
    }
    assert!(refusal(&tar(&[(Link, "a", "../b")])).contains("leaves"));
    assert!(refusal(&tar(&[(Symlink, "d/up", ".."), (Link, "a", "d/up")])).contains("no earlier file"));
    assert!(refusal(&tar(&[(Fifo, "pipe", "")])).contains("is not a file"));
}

#[test]
fn broken_archives_are_told_from_broken_disks() {
    for bytes in [&b""[..], b"text", &[b'x'; 2000]] {
        assert!(refusal(bytes).contains("not a zip"));
    }
    let [tar, mut gzip, zstd, mut zip] = formats(SAMPLE);
    for bytes in
        [&tar[..514], &tar[..1024], &gzip[..gzip.len() - 1], &zstd[..zstd.len() - 1], &zip[..zip.len() / 2]]
    {
        assert!(refusal(bytes).contains("broken"));
    }
    let checksum_at = gzip.len() - 8;
    gzip[checksum_at] ^= 1;
    zip[30 + ODD.len() + 1] ^= 4;
    assert!(refusal(&gzip).contains("broken") && refusal(&zip).contains("broken"));
    assert!(matches!(unpack(&file(&tar), Path::new("/dev/null/in")), Err(Error::Disk { .. })));
}

#[test]
fn limits_are_enforced() {
    for (max_bytes, max_entries, fits) in [(12, 6, true), (11, 6, false), (12, 5, false)] {
        for bytes in formats(SAMPLE) {
            let mut layout = Layout::new();
            layout.max_bytes = max_bytes;
            layout.max_entries = max_entries;
            let read = unpack::read(&file(&bytes), None, layout);
            assert!(if fits { read.is_ok() } else { matches!(read, Err(Error::TooLarge(_))) });
        }
    }
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_pax_extensions([("comment", &vec![b'x'; 5 << 20][..])]).unwrap();
    assert!(refusal(&tar.into_inner().unwrap()).contains("header is too long"));
}

#[test]
fn a_packed_folder_depends_only_on_content() {
    let one = unpacked(&tar(SAMPLE));
    let other = unpacked(&zip(&SAMPLE.iter().rev().copied().collect::<Vec<_>>()));
    let long = "long ".repeat(40);
    for folder in [one.path(), other.path()] {
        fs::write(folder.join(&long), "long").unwrap();
        symlink(&long, folder.join("to")).unwrap();
    }
    File::open(other.path().join("run")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    fs::set_permissions(other.path().join("run"), Permissions::from_mode(0o700)).unwrap();
    let bytes = packed(one.path()).unwrap();
    assert!(bytes == packed(other.path()).unwrap());
    let again = unpacked(&bytes);
    assert_sample(again.path());
    assert_eq!(fs::read_to_string(again.path().join("to")).unwrap(), "long");
}

#[test]
fn what_could_not_be_unpacked_is_not_packed() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("odd");
    symlink("../out", &path).unwrap();
    assert!(packed(folder.path()).unwrap_err().to_string().contains(r#""odd" is a link"#));
    fs::remove_file(&path).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(&path).unwrap();
    assert!(packed(folder.path()).unwrap_err().to_string().contains("is not a file"));
}

#[test]
fn a_file_that_changes_while_it_is_packed_is_refused() {
    struct Resizer(File, u64);
    impl Write for Resizer {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.set_len(self.1).map(|()| bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    for size in [1, 2 << 20] {
        let folder = tempdir().unwrap();
        let file = File::create(folder.path().join("log")).unwrap();
        file.set_len(1 << 20).unwrap();
        let error = pack_folder(folder.path(), Resizer(file, size)).unwrap_err();
        assert_eq!(error.to_string(), r#""log" changed while it was read"#);
    }
}

#[test]
fn outputs_are_paths_before_they_are_globs_and_stay_below_the_root() {
    let root = unpacked(&tar(SAMPLE));
    let outside = unpacked(&tar(SAMPLE));
    fs::write(root.path().join("lib/é #1 x.txt"), "").unwrap();
    symlink(outside.path(), root.path().join("out")).unwrap();
    let pack = |patterns: &[&str]| {
        let mut bytes = Vec::new();
        let patterns = patterns.iter().map(|text| text.to_string()).collect::<Vec<_>>();
        let missing = pack_outputs(root.path(), &patterns, &mut bytes).map_err(|error| error.to_string())?;
        check(&file(&bytes)).unwrap();
        let mut tar = tar::Archive::new(&bytes[..]);
        let names = tar.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
        Ok::<_, String>((missing, names.collect::<Vec<_>>().join("|")))
    };
    assert_eq!(pack(&[ODD, "absent", "r?n", "*.no", "void", "run"]), Ok((0b1010, format!("{ODD}|run|void"))));
    assert_eq!(pack(&["**/*.txt"]), Ok((0, format!("{ODD}|lib/é #1 x.txt"))));
    assert_eq!(pack(&["lib/up", "lib"]), Ok((0, format!("lib|lib/up|{ODD}|lib/é #1 x.txt"))));
    assert_eq!(pack(&["out/*"]), Ok((1, String::new())));
    for pattern in ["out", "out/run", "../x"] {
        assert!(pack(&[pattern]).unwrap_err().contains("leaves the folder"));
    }
}
