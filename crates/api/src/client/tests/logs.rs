use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use allot_model::JobId;

use super::mock::Mock;
use crate::proto::log_chunk::Status;
use crate::{Attempts, Client, LogEvent, LogItem, LogOptions, LogReader, LogTasks, Stream, proto};

/// One attempt as its node has it.
#[derive(Clone)]
struct Attempt {
    status: Status,
    last: bool,
    stdout: String,
    kept_from: usize,
}

fn attempt(status: Status, stdout: &str) -> Attempt {
    Attempt { status, last: status != Status::Running, stdout: stdout.into(), kept_from: 0 }
}

/// A job whose clock is the number of calls to `ReadLogs` so far.
struct Scenario {
    tasks: u32,
    started: u32,
    ends_at: u32,
    reply_bytes: usize,
    /// By time, index and attempt.
    attempts: fn(u32, u32, u32) -> Attempt,
}

const ENDED: Scenario = Scenario {
    tasks: 1,
    started: 1,
    ends_at: 0,
    reply_bytes: 1 << 20,
    attempts: |_, _, _| attempt(Status::Never, ""),
};

impl Scenario {
    fn job(&self, now: u32) -> proto::Job {
        let state = if now < self.ends_at { proto::Progress::Running } else { proto::Progress::Cancelled };
        let tasks = Some(proto::TaskCounts { running: self.tasks, ..Default::default() });
        let group = proto::JobGroup {
            request: Some(Default::default()),
            tasks,
            started: self.started,
            ..Default::default()
        };
        proto::Job {
            id: 1,
            queue: "root".into(),
            state: state.into(),
            tasks,
            groups: vec![group],
            ..Default::default()
        }
    }

    fn read(&self, now: u32, reads: Vec<proto::LogRead>) -> proto::ReadLogsResponse {
        assert!(reads.len() <= 512);
        let mut budget = self.reply_bytes;
        let chunks = reads.into_iter().map(|read| {
            let Attempt { status, last, stdout, kept_from } =
                (self.attempts)(now, read.task.unwrap().index, read.attempt);
            let tail_start = read.tail_bytes.map_or(0, |bytes| stdout.len().saturating_sub(bytes as usize));
            let from = kept_from.max(tail_start).max(read.stdout_offset as usize).min(stdout.len());
            let data: Vec<u8> = stdout.bytes().skip(from).take(budget).collect();
            budget -= data.len();
            let stdout =
                Some(proto::Output { offset: from as u64, data: data.into(), written: stdout.len() as u64 });
            proto::LogChunk { status: status.into(), last, stdout, cause: "n1".into(), ..Default::default() }
        });
        proto::ReadLogsResponse { chunks: chunks.collect() }
    }

    /// Returns the items, and the time at the end.
    async fn play(self, options: LogOptions) -> (Vec<LogItem>, u32) {
        let (items, time, _) = self.read_all(options).await;
        (items, time)
    }

    /// Reads from two servers that each fail every third read.
    async fn read_all(self, options: LogOptions) -> (Vec<LogItem>, u32, LogReader) {
        let scenario = Arc::new(self);
        let clock = Arc::new(AtomicU32::new(0));
        let server = || {
            let for_job = (scenario.clone(), clock.clone());
            let for_logs = (scenario.clone(), clock.clone());
            let calls = AtomicU32::new(1);
            let get_job = move |_: proto::GetJobRequest| Ok(for_job.0.job(for_job.1.load(SeqCst)));
            let read_logs = move |request: proto::ReadLogsRequest| match calls.fetch_add(1, SeqCst) % 3 {
                0 => Err(tonic::Status::unavailable("no leader")),
                _ => Ok(for_logs.0.read(for_logs.1.fetch_add(1, SeqCst), request.reads)),
            };
            Mock::default().on("GetJob", get_job).on("ReadLogs", read_logs).serve()
        };
        let client =
            Client::new([server().await, server().await]).unwrap().retrying_for(Duration::from_millis(500));
        let mut reader = client.logs(client.job(&JobId(1).into()).await.unwrap(), options);
        let mut items = Vec::new();
        while let Some(more) = reader.next().await.unwrap() {
            items.extend(more);
        }
        (items, clock.load(SeqCst), reader)
    }
}

const FOLLOW: LogOptions =
    LogOptions { follow: true, tasks: LogTasks::All, attempts: Attempts::All, tail: None, attached: false };
const IN_ORDER: LogOptions = LogOptions { follow: false, ..FOLLOW };

fn transcript<'a>(items: impl IntoIterator<Item = &'a LogItem>) -> String {
    let word = |item: &LogItem| match &item.event {
        LogEvent::Began => "<".to_owned(),
        LogEvent::Values(values) => format!("{values:?}"),
        LogEvent::Output(_, bytes) => String::from_utf8_lossy(bytes).into_owned(),
        LogEvent::Dropped(_, bytes) => format!("(-{bytes})"),
        LogEvent::Missing(cause) => format!("(missing: {cause})"),
        LogEvent::Done => ">".to_owned(),
    };
    items.into_iter().map(word).collect()
}

#[tokio::test]
async fn a_follower_gets_each_byte_of_each_attempt_once_across_failovers() {
    let attempts = |now, _, number| match (number, now) {
        (1, ..5) => attempt(Status::Running, &"first"[..now as usize]),
        (1, 5) => attempt(Status::Unreachable, ""),
        (1, _) => Attempt { last: false, ..attempt(Status::Ended, "first try") },
        (2, ..12) => attempt(Status::Pending, ""),
        (2, _) => Attempt { last: false, ..attempt(Status::Gone, "") },
        (3, _) => Attempt { kept_from: 4, last: false, ..attempt(Status::Ended, "the end") },
        _ => attempt(Status::Never, ""),
    };
    let (items, _) = Scenario { ends_at: 14, reply_bytes: 2, attempts, ..ENDED }.play(FOLLOW).await;
    assert_eq!(transcript(&items), "<first try><(missing: n1)><(-4)end>");
}

#[tokio::test]
async fn without_following_tasks_come_in_order_and_an_endless_one_is_left() {
    let attempts = |now, index, _| match index {
        1 => attempt(Status::Running, &"b".repeat(4 * now as usize)),
        _ => attempt(Status::Ended, &index.to_string().repeat(3)),
    };
    let (items, _) =
        Scenario { tasks: 9, started: 3, ends_at: u32::MAX, reply_bytes: 2, attempts }.play(IN_ORDER).await;
    // Task 1 is first read in the third call, when it has written eight bytes.
    assert_eq!(transcript(&items), "<000><bbbbbbbb><222>");
}

#[tokio::test]
async fn a_task_that_floods_starves_no_other() {
    let attempts = |_, index, _| attempt(Status::Ended, &"x".repeat(if index < 2 { 2000 } else { 1 }));
    let (items, _) =
        Scenario { tasks: 3, started: 3, reply_bytes: 100, attempts, ..ENDED }.play(FOLLOW).await;
    let outputs = items.iter().filter(|item| matches!(item.event, LogEvent::Output(Stream::Stdout, _)));
    assert_eq!(outputs.take(5).map(|item| item.attempt.task.index).collect::<Vec<_>>(), [0, 1, 2, 0, 1]);
}

#[tokio::test]
async fn a_huge_job_costs_only_the_tasks_that_started() {
    for options in [FOLLOW, IN_ORDER] {
        let attempts = |_, index: u32, _| attempt(Status::Ended, &index.to_string());
        let (items, calls) =
            Scenario { tasks: 1_000_000, started: 3000, attempts, ..ENDED }.play(options).await;
        assert_eq!(transcript(&items), (0..3000).map(|index| format!("<{index}>")).collect::<String>());
        assert_eq!(calls, 6);
    }
}

#[tokio::test]
async fn more_running_tasks_than_one_call_holds_are_all_heard_while_they_run() {
    let attempts =
        |now, _, _| if now < 10 { attempt(Status::Running, "early") } else { attempt(Status::Gone, "") };
    let (items, _) =
        Scenario { tasks: 1200, started: 1200, ends_at: 10, attempts, ..ENDED }.play(FOLLOW).await;
    let mut by_task = BTreeMap::<_, Vec<_>>::new();
    items.iter().for_each(|item| by_task.entry(item.attempt.task).or_default().push(item));
    assert_eq!(by_task.len(), 1200);
    assert!(by_task.into_values().all(|items| transcript(items) == "<early(missing: n1)>"));
}

#[tokio::test]
async fn an_unreachable_node_is_tried_again_and_then_given_up_by_name() {
    let attempts = |_, _, _| attempt(Status::Unreachable, "");
    let options = LogOptions { tasks: LogTasks::These(vec![(0, 1)]), ..FOLLOW };
    let (items, calls) = Scenario { tasks: 3, started: 3, attempts, ..ENDED }.play(options).await;
    assert_eq!(transcript(&items), "<(missing: n1)>");
    assert!(calls > 1);
}

#[tokio::test]
async fn what_the_cluster_has_comes_before_the_news_that_the_rest_is_missing() {
    let gone: fn(u32, u32, u32) -> Attempt = |_, _, _| attempt(Status::Gone, "a\nb\nc\n");
    let unreachable: fn(u32, u32, u32) -> Attempt = |_, _, _| attempt(Status::Unreachable, "a\nb\nc\n");
    for attempts in [gone, unreachable] {
        let scenario = || Scenario { reply_bytes: 4, attempts, ..ENDED };
        let (items, _, reader) = scenario().read_all(IN_ORDER).await;
        assert_eq!(transcript(&items), "<a\nb\nc\n(missing: n1)>");
        assert!(reader.is_incomplete());
        let (items, _) = scenario().play(LogOptions { tail: Some(1), ..IN_ORDER }).await;
        assert_eq!(transcript(&items), "<c\n(missing: n1)>");
    }
}

#[tokio::test]
async fn a_tail_shows_a_gap_only_among_its_lines() {
    let attempts = |_, _, _| Attempt { kept_from: 2, ..attempt(Status::Ended, "a\nb\nc\n") };
    for (lines, expected, is_incomplete) in [(1, "<c\n>", false), (3, "<(-2)b\nc\n>", true)] {
        let options = LogOptions { tail: Some(lines), ..IN_ORDER };
        let (items, _, reader) = Scenario { attempts, ..ENDED }.read_all(options).await;
        assert_eq!((&*transcript(&items), reader.is_incomplete()), (expected, is_incomplete));
    }
}

#[tokio::test]
async fn a_tail_has_all_its_lines_however_long_they_are() {
    fn line(letter: &str) -> String {
        letter.repeat(300_000) + "\n"
    }
    let attempts = |_, _, _| attempt(Status::Ended, &["a", "b", "c", "d", "e"].map(line).concat());
    let (items, _) = Scenario { attempts, ..ENDED }.play(LogOptions { tail: Some(2), ..IN_ORDER }).await;
    assert!(transcript(&items) == format!("<{}{}>", line("d"), line("e")));
}

#[tokio::test]
async fn missing_output_counts_unless_a_later_attempt_makes_up_for_it_to_an_attached_reader() {
    const ATTACHED: LogOptions = LogOptions { attached: true, ..FOLLOW };
    let incomplete =
        async |options, attempts| Scenario { attempts, ..ENDED }.read_all(options).await.2.is_incomplete();
    let trimmed: fn(u32, u32, u32) -> Attempt =
        |_, _, _| Attempt { kept_from: 1, ..attempt(Status::Ended, "ab") };
    assert!(incomplete(FOLLOW, trimmed).await);
    assert!(incomplete(IN_ORDER, trimmed).await);
    assert!(incomplete(IN_ORDER, |_, _, _| attempt(Status::Gone, "")).await);

    fn replaced_by(status: Status, number: u32) -> Attempt {
        if number == 1 { Attempt { last: false, ..attempt(Status::Gone, "") } } else { attempt(status, "ab") }
    }
    assert!(!incomplete(ATTACHED, |_, _, number| replaced_by(Status::Ended, number)).await);
    assert!(incomplete(IN_ORDER, |_, _, number| replaced_by(Status::Ended, number)).await);
    assert!(incomplete(IN_ORDER, |_, _, number| replaced_by(Status::Pending, number)).await);
    let torn = |now, _, number| match now {
        0 => attempt(Status::Running, "a"),
        _ => replaced_by(Status::Ended, number),
    };
    assert!(incomplete(ATTACHED, torn).await);
}
