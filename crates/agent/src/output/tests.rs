use std::fs;

use allot_api::proto::{self, AttemptOutput, Output, OutputRead, OutputRequest};

use super::{Stream, Writer, serve};
use crate::directory::Directory;

const ID: proto::AttemptId = proto::AttemptId { job: 1, group: 0, index: 0, number: 1 };

struct Fixture {
    directory: Directory,
    _temp: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        let directory = Directory::at(temp.path()).unwrap();
        fs::create_dir_all(directory.attempt(ID.into())).unwrap();
        Self { directory, _temp: temp }
    }

    fn writer(&self, stream: Stream, limit: u64) -> Writer {
        Writer::new(self.directory.attempt(ID.into()), stream, limit)
    }

    fn serve(&self, reads: Vec<OutputRead>, max_bytes: u32) -> Vec<AttemptOutput> {
        serve(&self.directory, &OutputRequest { id: 1, reads, max_bytes, ..Default::default() }).outputs
    }

    fn stdout(&self, stdout_offset: u64, tail_bytes: Option<u32>) -> Output {
        let read = OutputRead { attempt: Some(ID), stdout_offset, stderr_offset: 0, tail_bytes };
        self.serve(vec![read], u32::MAX).remove(0).stdout.unwrap()
    }

    fn bytes_on_disk(&self) -> u64 {
        let files = fs::read_dir(self.directory.attempt(ID.into())).unwrap();
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum()
    }
}

fn output(offset: u64, data: &'static str, written: u64) -> Output {
    Output { offset, data: data.into(), written }
}

#[test]
fn the_start_and_the_end_are_kept_at_their_offsets_within_any_limit() {
    let all: Vec<u8> = (0..700u32).map(|n| (n % 251) as u8).collect();
    for (limit, chunk) in [(0, 50), (1, 70), (7, 33), (64, 10), (64, 200), (700, 9), (u64::MAX, 100)] {
        let fixture = Fixture::new();
        let mut writer = fixture.writer(Stream::Stdout, limit);
        for piece in all.chunks(chunk) {
            writer.append(piece).unwrap();
            assert!(fixture.bytes_on_disk() <= limit);
        }
        writer.finish().unwrap();
        let start = fixture.stdout(0, None);
        let end = fixture.stdout(start.offset + start.data.len() as u64, None);
        for kept in [&start, &end] {
            assert_eq!(kept.written, 700);
            assert_eq!(
                kept.data,
                all[kept.offset as usize..][..kept.data.len()],
                "limit {limit}, chunks of {chunk}"
            );
        }
        assert!(limit < 4 || (start.offset == 0 && start.data.len() as u64 >= (limit / 4).min(700)));
        assert_eq!(end.offset + end.data.len() as u64, 700);
        let kept = (start.data.len() + end.data.len()) as u64;
        assert!(kept >= if limit >= 700 { 700 } else { limit - limit.div_ceil(8) });
    }
}

#[test]
fn any_number_of_floods_leave_room_on_the_disk_and_keep_their_starts_and_ends() {
    const DISK: u64 = 16 << 20;
    const PIECE: usize = 64 << 10;
    for floods in [1, 8] {
        let fixtures = Vec::from_iter((0..floods).map(|_| Fixture::new()));
        let mut writers = Vec::from_iter(fixtures.iter().map(|it| it.writer(Stream::Stdout, 1 << 30)));
        let free = || DISK - fixtures.iter().map(Fixture::bytes_on_disk).sum::<u64>();
        for _ in 0..2 * DISK / PIECE as u64 / floods {
            for writer in &mut writers {
                writer.fit_to(free());
                writer.append_fitted(&[b'x'; PIECE]).unwrap();
                assert!(free() > DISK / 100);
            }
        }
        for fixture in &fixtures {
            assert_eq!(fixture.stdout(0, None).offset, 0);
            assert_eq!(fixture.stdout(0, Some(PIECE as u32)).data.len(), PIECE);
        }
    }
}

#[test]
fn files_that_cannot_be_read_are_not_passed_off_as_an_empty_log() {
    let fixture = Fixture::new();
    std::os::unix::fs::symlink("elsewhere", fixture.directory.attempt(ID.into()).join("stdout.0")).unwrap();
    let read = OutputRead { attempt: Some(ID), ..Default::default() };
    assert_eq!(fixture.serve(vec![read], 9), [AttemptOutput { missing: false, stdout: None, stderr: None }]);
}

#[test]
fn reads_start_at_the_offset_or_the_tail_whichever_is_later() {
    let fixture = Fixture::new();
    fixture.writer(Stream::Stdout, 12).append(b"0123456789").unwrap();
    assert_eq!(fixture.stdout(2, None), output(2, "23456789", 10));
    assert_eq!(fixture.stdout(2, Some(3)), output(7, "789", 10));
    assert_eq!(fixture.stdout(8, Some(3)), output(8, "89", 10));
    assert_eq!(fixture.stdout(u64::MAX, None), output(u64::MAX, "", 10));
}

#[test]
fn failed_writes_leave_a_gap_and_later_bytes_keep_their_offsets() {
    let fixture = Fixture::new();
    let attempt = fixture.directory.attempt(ID.into());
    let away = fixture.directory.root().join("away");
    let mut writer = fixture.writer(Stream::Stdout, 16);
    writer.append(b"0123").unwrap();
    fs::rename(&attempt, &away).unwrap();
    writer.append(b"456").unwrap_err();
    fs::rename(&away, &attempt).unwrap();
    writer.append(b"789").unwrap();
    assert_eq!(fixture.stdout(0, None), output(0, "0123", 10));
    assert_eq!(fixture.stdout(4, None), output(7, "789", 10));
}

#[test]
fn the_budget_goes_to_earlier_reads_and_to_both_of_their_streams() {
    let fixture = Fixture::new();
    fixture.writer(Stream::Stdout, 100).append(b"0123456789").unwrap();
    fixture.writer(Stream::Stderr, 100).append(b"ab").unwrap();
    let read = OutputRead { attempt: Some(ID), ..Default::default() };
    let unknown = OutputRead { attempt: Some(proto::AttemptId { number: 2, ..ID }), ..read };
    let both = |stdout, stderr| AttemptOutput { missing: false, stdout: Some(stdout), stderr: Some(stderr) };
    assert_eq!(
        fixture.serve(vec![read, unknown, read], 6),
        [
            both(output(0, "0123", 10), output(0, "ab", 2)),
            AttemptOutput { missing: true, ..Default::default() },
            both(output(0, "", 10), output(0, "", 2)),
        ]
    );
}

#[test]
fn nothing_is_dropped_that_a_reader_awaits() {
    let fixture = Fixture::new();
    let mut writer = fixture.writer(Stream::Stdout, 8);
    writer.keep_from(0);
    for piece in [b"0123", b"4567", b"89ab"] {
        writer.append(piece).unwrap();
    }
    assert!(writer.is_full());
    assert_eq!(fixture.stdout(0, None), output(0, "0123456789ab", 12));

    writer.keep_from(9);
    writer.keep_from(0);
    assert!(!writer.is_full());
    writer.append(b"cd").unwrap();
    assert_eq!(fixture.stdout(0, None), output(0, "01", 14));
    assert_eq!(fixture.stdout(2, None), output(8, "89abcd", 14));
    writer.stop_keeping();
    assert!(!writer.is_full());
}
