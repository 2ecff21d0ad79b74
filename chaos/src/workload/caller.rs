//! A client that records each call and what it was told.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_api::{Client, Code, Error, LogEvent, LogOptions, Purpose, Stream};
use allot_model::file::JobDraft;
use allot_model::{Digest, Input, InputKind, JobId, JobRef, JobView};
use anyhow::Result;
use futures_util::TryStreamExt;

use crate::history::{Call, Job, JobStatus, Op, Queue, Record, Reply, Text, now};
use crate::rig::Rig;
use crate::task::{INPUT, OUTPUT, checksum};

/// A job as its owner knows it.
#[derive(Clone)]
pub struct Handle {
    /// The job's key, or its name if it has no key.
    pub name: String,
    pub job: JobRef,
}

pub struct Caller {
    pub name: String,
    pub client: Client,
    pub rig: Arc<Rig>,
}

/// The first line carries the version, since the file is exported as it was applied.
fn queue_file(version: u32, cap: u32) -> String {
    format!(
        "# {version}
        [queue.root.preemption]
        preemptable = true
        guarantee_timeout = '1s'
        grace = '1s'
        [queue.'root.plain']
        preemption.preemptable = false
        [queue.'root.capped']
        max = {{ cpu = {cap} }}
        preemption.preemptable = false
        [queue.'root.batch']
        [queue.'root.urgent']
        guaranteed = {{ cpu = 6, memory = '8Gi' }}
        preemption.preemptable = false"
    )
}

fn seen(job: JobView) -> JobStatus {
    let allot_model::TaskCounts { waiting, running, succeeded, failed, cancelled } = job.tasks;
    JobStatus { id: job.id.0, name: job.name.to_string(), waiting, running, succeeded, failed, cancelled }
}

impl Caller {
    pub async fn record(&self, call: Call, making: impl Future<Output = Result<Reply, Error>>) -> Reply {
        let from = now();
        let reply = making.await.unwrap_or_else(|error| match (&call, &error) {
            (Call::Submit(_), Error::Refused { code: Code::AlreadyExists, .. }) => Reply::KeyInUse,
            (Call::Cancel(_) | Call::Status(_), Error::Refused { code: Code::NotFound, .. }) => {
                Reply::NoSuchJob
            }
            // An upload is many calls, which the client counts as reads.
            (Call::Upload(_), Error::Unavailable { .. }) => Reply::Unknown(error.to_string()),
            _ if error.outcome_unknown() => Reply::Unknown(error.to_string()),
            (_, Error::Unavailable { .. }) => Reply::Failed(error.to_string()),
            _ => Reply::Refused(error.to_string()),
        });
        self.rig.record(Record::Op(Op {
            client: self.name.clone(),
            from,
            to: now(),
            call,
            reply: reply.clone(),
        }));
        reply
    }

    /// Each task runs for `length`. `extra` is more lines of a job file.
    pub async fn submit(&self, job: Job, length: Duration, extra: &str) -> Result<Option<Handle>> {
        let queue = match job.queue {
            Queue::Plain => "plain",
            Queue::Capped => "capped",
            Queue::Batch => "batch",
            Queue::Urgent => "urgent",
        };
        let mut file =
            format!("queue = '{queue}'\ncount = {}\ncpu = {}\ngrace = '1s'\n{extra}\n", job.tasks, job.cpus);
        file += if job.parked { "resources = { unobtainable = 1 }\n" } else { "" };
        file += if job.stop { "on_disconnect = 'stop'\n" } else { "" };
        let mut draft = JobDraft::parse(&file, Path::new("/"))?;
        draft.name = Some(job.name.clone());
        draft.key = job.key.clone();
        let program = self.rig.scratch.join("allot-chaos").display().to_string();
        let history = self.rig.out.display().to_string();
        let millis = length.as_millis().to_string();
        draft.common.command = Some(vec![program, "task".into(), history, job.name.clone(), millis]);
        if let Some(input) = &job.input {
            draft.common.inputs =
                vec![Input { digest: input.parse()?, name: INPUT.into(), kind: InputKind::File }];
            draft.common.outputs = vec![OUTPUT.into()];
        }
        let spec = draft.resolve()?;
        let name = job.name.clone();
        let submitting = async { Ok(Reply::Submitted(self.client.submit(&spec).await?.id.0)) };
        Ok(match self.record(Call::Submit(job), submitting).await {
            Reply::Submitted(id) => Some(Handle { name, job: JobId(id).into() }),
            _ => None,
        })
    }

    pub async fn cancel(&self, Handle { name, job }: &Handle) -> Reply {
        self.record(Call::Cancel(name.clone()), async {
            let cancelled = self.client.cancel(job, None).await?;
            Ok(Reply::Cancelled { id: cancelled.id.0, already_finished: cancelled.already_finished })
        })
        .await
    }

    pub async fn status(&self, Handle { name, job }: &Handle) -> Reply {
        self.record(Call::Status(name.clone()), async { Ok(Reply::Job(seen(self.client.job(job).await?))) })
            .await
    }

    pub async fn list_jobs(&self) -> Reply {
        let listing =
            async { Ok(Reply::Jobs(self.client.jobs(true).all().await?.into_iter().map(seen).collect())) };
        self.record(Call::ListJobs, listing).await
    }

    pub async fn apply_queues(&self, version: u32, cap: u32) -> Reply {
        let applying =
            async { self.client.apply_queues(&queue_file(version, cap), false).await.map(|_| Reply::Done) };
        self.record(Call::ApplyQueues { version, cap }, applying).await
    }

    pub async fn export_queues(&self) -> Reply {
        self.record(Call::ExportQueues, async {
            let file = self.client.export_queues().await?;
            Ok(Reply::Version(file.split_whitespace().nth(1).and_then(|word| word.parse().ok()).unwrap_or(0)))
        })
        .await
    }

    /// Returns the checksum if the blob is stored and pinned.
    pub async fn upload(&self, bytes: &[u8]) -> Result<Option<Digest>> {
        let digest = checksum(bytes);
        let path = self.rig.scratch.join(format!("{}.upload", self.name));
        fs::write(&path, bytes)?;
        let file = File::open(path)?;
        let purpose = Purpose::Input { label: self.name.clone() };
        let blob = (digest, bytes.len() as u64);
        // A server whose disk is full rightly evicts the inputs that are neither pinned nor in use.
        let uploading = async {
            self.client.upload(file, blob, purpose, drop).await?;
            self.client.pin_blob(digest, false).await.map(|()| Reply::Done)
        };
        Ok((self.record(Call::Upload(digest.to_string()), uploading).await == Reply::Done).then_some(digest))
    }

    pub async fn download(&self, digest: Digest) -> Reply {
        let reading = async { Ok(Reply::Checksum(checksum(&self.bytes(digest).await?).to_string())) };
        self.record(Call::Download(digest.to_string()), reading).await
    }

    async fn bytes(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        self.client.download(digest, None).await?.pieces.map_ok(Vec::from).try_concat().await
    }

    /// Reads the outputs of a job that has succeeded.
    pub async fn outputs(&self, job: &JobStatus) -> Reply {
        self.record(Call::Outputs(job.name.clone()), async {
            let mut texts = Vec::new();
            for output in self.client.outputs(JobId(job.id)).all().await? {
                let text = first_file(&self.bytes(output.sha256).await?).unwrap_or_default();
                texts.push(Text { index: output.index, attempt: output.attempt, text, partial: false });
            }
            Ok(Reply::Texts(texts))
        })
        .await
    }

    /// Reads the logs of a job that has succeeded.
    pub async fn logs(&self, job: &JobStatus) -> Reply {
        self.record(Call::Logs(job.name.clone()), async {
            let view = self.client.job(&JobId(job.id).into()).await?;
            let mut reader = self.client.logs(view, LogOptions::default());
            let mut texts = BTreeMap::new();
            while let Some(items) = reader.next().await? {
                for item in items {
                    let index = item.attempt.task.index;
                    let attempt = item.attempt.number;
                    let read =
                        texts.entry((index, attempt)).or_insert(Text { index, attempt, ..Text::default() });
                    match item.event {
                        LogEvent::Output(Stream::Stdout, bytes) => {
                            read.text += &String::from_utf8_lossy(&bytes)
                        }
                        LogEvent::Missing(_) => read.partial = true,
                        _ => {}
                    }
                }
            }
            Ok(Reply::Texts(texts.into_values().collect()))
        })
        .await
    }

    /// Runs the command line. `read` makes the reply from its standard output, if it can.
    pub async fn command(
        &self,
        call: Call,
        line: &str,
        read: impl Fn(bool, &[u8]) -> Option<Reply>,
    ) -> Reply {
        self.record(call, async {
            Ok(match self.rig.allot(line).await {
                Ok(output) => read(output.status.success(), &output.stdout)
                    .unwrap_or_else(|| Reply::Unknown(String::from_utf8_lossy(&output.stderr).trim().into())),
                Err(error) => Reply::Unknown(error.to_string()),
            })
        })
        .await
    }
}

fn first_file(archive: &[u8]) -> Option<String> {
    let mut archive = tar::Archive::new(archive);
    let mut text = String::new();
    let mut file =
        archive.entries().ok()?.flatten().find(|entry| entry.path_bytes().ends_with(OUTPUT.as_bytes()))?;
    file.read_to_string(&mut text).ok().map(|_| text)
}
