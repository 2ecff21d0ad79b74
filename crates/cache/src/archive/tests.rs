use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{Cursor, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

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

fn modified(path: PathBuf) -> SystemTime {
    path.metadata().unwrap().modified().unwrap()
}

#[test]
fn a_folder_keeps_its_times_and_packs_to_the_same_bytes_again() {
    let folder = unpacked(&tar(SAMPLE));
    let long = "long ".repeat(40);
    let not_utf8 = Path::new(OsStr::from_bytes(&[0xff; 200]));
    fs::write(folder.path().join(&long), "long").unwrap();
    fs::write(folder.path().join(not_utf8), "bytes").unwrap();
    symlink(&long, folder.path().join("to")).unwrap();
    for (name, nanoseconds) in [("run", 2), ("lib", 0), (long.as_str(), 1)] {
        let time = SystemTime::UNIX_EPOCH + Duration::new(1_000_000_000, nanoseconds);
        File::open(folder.path().join(name)).unwrap().set_modified(time).unwrap();
    }
    let bytes = packed(folder.path()).unwrap();
    let again = unpacked(&bytes);
    assert_sample(again.path());
    assert_eq!(fs::read_to_string(again.path().join("to")).unwrap(), "long");
    assert_eq!(fs::read_to_string(again.path().join(not_utf8)).unwrap(), "bytes");
    for name in ["run", "lib", "void", ODD, &long] {
        assert_eq!(modified(again.path().join(name)), modified(folder.path().join(name)), "{name}");
    }
    fs::set_permissions(again.path().join("run"), Permissions::from_mode(0o700)).unwrap();
    assert!(bytes == packed(again.path()).unwrap());
}

#[test]
fn entries_without_times_all_get_the_same() {
    let folder = unpacked(&tar(SAMPLE));
    let [first, second, third] = [ODD, "run", "void"].map(|name| modified(folder.path().join(name)));
    assert!(first == second && second == third);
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

fn texts(patterns: &[&str]) -> Vec<String> {
    patterns.iter().map(|text| text.to_string()).collect()
}

fn listed(root: &Path, patterns: &[&str], leftovers: &Leftovers) -> Archive {
    Archive::of_matches(root, &texts(patterns), leftovers, &|| true).unwrap()
}

/// Reads the archive in pieces of an odd size, and returns its names and its omissions.
fn contents(root: &Path, archive: &mut Archive) -> (String, Vec<Omission>) {
    let digest = archive.checksum(root, &|| true).unwrap();
    let pieces = (0..archive.size()).step_by(333).flat_map(|offset| archive.read(root, offset, 333).unwrap());
    let bytes: Vec<u8> = pieces.collect();
    let into = tempdir().unwrap();
    assert_eq!(unpack_pieces(bytes.chunks(777), into.path()).unwrap(), (digest, archive.omissions()));
    check(&file(&bytes)).unwrap();
    let mut tar = tar::Archive::new(&bytes[..]);
    let entries = tar.entries().unwrap().map(Result::unwrap);
    let entries = entries.filter(|entry| !entry.header().entry_type().is_pax_global_extensions());
    let names: Vec<_> = entries.map(|entry| entry.path().unwrap().display().to_string()).collect();
    (names.join("|"), archive.omissions())
}

#[test]
fn outputs_are_paths_before_they_are_globs_and_stay_below_the_root() {
    let root = unpacked(&tar(SAMPLE));
    let outside = unpacked(&tar(SAMPLE));
    fs::write(root.path().join("lib/é #1 x.txt"), "").unwrap();
    symlink(outside.path(), root.path().join("out")).unwrap();
    let pack = |patterns: &[&str]| {
        let mut archive = listed(root.path(), patterns, &Leftovers::default());
        (archive.missing(), contents(root.path(), &mut archive).0)
    };
    assert_eq!(pack(&[ODD, "absent", "r?n", "*.no", "void", "run"]), (0b1010, format!("{ODD}|run|void")));
    assert_eq!(pack(&["**/*.txt"]), (0, format!("{ODD}|lib/é #1 x.txt")));
    assert_eq!(pack(&["lib/up", "lib", "run"]), (0, format!("lib|lib/up|{ODD}|lib/é #1 x.txt|run")));
    assert_eq!(pack(&["lib/up"]), (0, "lib/up".into()));
    assert_eq!(pack(&["out/*", "out", "out/run"]), (0b111, String::new()));
    assert!(Archive::of_matches(root.path(), &texts(&["../x"]), &Leftovers::default(), &|| true).is_err());
}

#[test]
fn an_odd_entry_costs_only_itself_and_is_named() {
    let root = tempdir().unwrap();
    let out = root.path().join("out");
    let deep = out.join(vec!["d".repeat(250); 13].join("/"));
    fs::create_dir_all(&deep).unwrap();
    for name in ["kept", "rewritten", "removed"] {
        fs::write(out.join(name), name).unwrap();
    }
    fs::hard_link(out.join("kept"), out.join("hard")).unwrap();
    File::create(out.join("huge")).unwrap().set_len(MAX_UNPACKED_BYTES + 1).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(out.join("socket")).unwrap();
    let links = [
        ("absolute", "/etc"),
        ("dangling", "nowhere"),
        ("escaping", "../.."),
        ("fine", "kept"),
        ("loop", "loop"),
        ("through", "absolute/passwd"),
    ];
    for (name, target) in links {
        symlink(target, out.join(name)).unwrap();
    }
    let mut archive = listed(root.path(), &["out", "out/socket"], &Leftovers::default());
    archive.checksum(root.path(), &|| true).unwrap();
    fs::write(out.join("rewritten"), "another size").unwrap();
    fs::remove_file(out.join("removed")).unwrap();
    assert!(archive.read(root.path(), 0, archive.size()).is_err());

    let (names, omissions) = contents(root.path(), &mut archive);
    assert!(names.ends_with("d|out/fine|out/hard|out/kept") && archive.missing() == 0b10, "{names}");
    let lost = ["too long a path", "huge", "removed", r#"rewritten" changed"#];
    let skipped = ["socket", "absolute", "dangling", "escaping", "loop", "through"];
    assert_eq!(omissions.len(), lost.len() + skipped.len(), "{omissions:?}");
    for (omission, part) in omissions.iter().zip(lost.iter().chain(&skipped)) {
        assert!(omission.text.contains(part) && omission.is_loss == lost.contains(part), "{omission:?}");
    }
}

#[test]
fn what_the_task_did_not_write_is_no_output() {
    let root = tempdir().unwrap();
    let path = |name| root.path().join(name);
    for name in ["mixed", "old"] {
        fs::create_dir(path(name)).unwrap();
    }
    for name in ["earlier", "mixed/old", "old/file", "own", "rewritten", "stale"] {
        fs::write(path(name), "same").unwrap();
    }
    let patterns = ["earlier", "mixed", "new", "old", "own", "rewritten", "stale"];
    let origin = |name: &Path, _| match name.to_str() {
        Some("own") => None,
        Some("earlier") => Some(Origin::FailedAttempt),
        _ => Some(Origin::Other),
    };
    let stored = Leftovers::find(root.path(), &texts(&patterns), origin, &|| true).unwrap().to_bytes();
    assert_eq!(Leftovers::from_bytes(&stored[1..]), None);

    // As after `cp -p`, neither the size nor the modification time shows the write.
    let time = modified(path("rewritten"));
    for name in ["mixed/new", "old/temporary", "rewritten"] {
        fs::write(path(name), "SAME").unwrap();
    }
    File::open(path("rewritten")).unwrap().set_modified(time).unwrap();
    fs::remove_file(path("old/temporary")).unwrap();
    fs::create_dir(path("new")).unwrap();
    let mut archive = listed(root.path(), &patterns, &Leftovers::from_bytes(&stored).unwrap());
    let (names, omissions) = contents(root.path(), &mut archive);
    assert_eq!(
        (names.as_str(), archive.missing()),
        ("earlier|mixed|mixed/new|new|own|rewritten", 0b100_1001)
    );
    let named = omissions.iter().map(|omission| (omission.text.split('"').nth(1).unwrap(), omission.is_loss));
    assert!(named.eq([("mixed/old", false), ("old/file", false), ("stale", false)]));
}

#[test]
fn a_pattern_overlaps_what_is_in_it_and_around_it() {
    for (pattern, overlaps) in [("a", true), ("a/b/c", true), ("*/b", true), ("**/x", true), ("a/c", false)] {
        assert_eq!(may_overlap(pattern, Path::new("a/b")), overlaps, "{pattern}");
    }
}
