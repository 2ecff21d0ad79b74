//! One call of the binary.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{PipeReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Signal, Terminal, eventually, eventually_some, signal};

/// The most that a refusal may print.
const SHORT_MESSAGE_BYTES: usize = 700;

/// A command line that has not run yet.
pub struct Call {
    command: Command,
    stdin: Stdio,
    stdout: Option<Stdio>,
}

/// A command in the background. Dropping it kills it.
pub struct Running {
    line: String,
    child: Child,
    // These are files, since a pipe that nobody reads would block the command.
    stdout: File,
    stderr: File,
}

#[derive(Debug)]
pub struct Output {
    pub line: String,
    /// The exit code, or None if a signal killed the command.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// The lines about unenforced limits, which are left out of `stderr`.
    pub limit_warnings: String,
}

impl Call {
    pub(super) fn new(command: Command) -> Self {
        Self { command, stdin: Stdio::null(), stdout: None }
    }

    /// Adds arguments exactly as they are.
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    /// Ends a `run` or `submit` with a shell script, which runs in the test's home.
    pub fn sh(self, script: &str) -> Self {
        self.args(["--workdir", ".", "--", "sh", "-c", script])
    }

    /// Gives the command a standard input, in place of /dev/null.
    pub fn stdin(self, stdin: impl Into<Stdio>) -> Self {
        Self { stdin: stdin.into(), ..self }
    }

    /// Starts the command on a pseudo-terminal of 24 rows and 80 columns.
    pub fn spawn_on_terminal(self) -> Terminal {
        Terminal::spawn(self.command)
    }

    /// Gives the command a standard output whose reader has closed it.
    pub fn into_closed_pipe(self) -> Self {
        let (reader, mut writer) = std::io::pipe().unwrap();
        drop(reader);
        // Another test's child may hold a copy of the reader until its `exec`.
        eventually("the pipe is closed", || writer.write(b"?").is_err());
        Self { stdout: Some(writer.into()), ..self }
    }

    /// Starts the command with a standard output that the test reads at its own pace.
    pub fn spawn_piped(self) -> (Running, PipeReader) {
        let (reader, writer) = std::io::pipe().unwrap();
        (Self { stdout: Some(writer.into()), ..self }.spawn(), reader)
    }

    pub fn spawn(self) -> Running {
        self.spawn_logging_to(tempfile::tempfile().unwrap())
    }

    pub fn spawn_logging_to(mut self, stderr: File) -> Running {
        let words: Vec<_> = self.command.get_args().map(OsStr::to_string_lossy).collect();
        let program = Path::new(self.command.get_program()).file_name().unwrap().display();
        let line = format!("{program} {}", words.join(" "));
        let stdout = tempfile::tempfile().unwrap();
        self.command.stdout(self.stdout.unwrap_or_else(|| stdout.try_clone().unwrap().into()));
        let child = self.command.stdin(self.stdin).stderr(stderr.try_clone().unwrap()).spawn().unwrap();
        Running { line, child, stdout, stderr }
    }

    #[track_caller]
    pub fn output(self) -> Output {
        self.spawn().finish()
    }
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn signal(&mut self, which: Signal) {
        self.assert_running();
        signal(self.pid(), which);
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("`{}` has ended with {status}:\n{}", self.line, self.stderr());
        }
    }

    /// Waits for the command to end by itself.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let status = eventually_some(&format!("`{}` ends", self.line), || self.child.try_wait().unwrap());
        let stdout = self.stdout();
        // Whether this warning appears depends on the machine that runs the tests.
        let printed = self.stderr();
        let (warnings, rest): (Vec<_>, Vec<_>) =
            printed.split_inclusive('\n').partition(|line| line.contains("limits are not enforced on"));
        let (limit_warnings, stderr) = (warnings.concat(), rest.concat());
        assert!(!stderr.contains("panicked"), "`{}` panicked:\n{stderr}", self.line);
        Output { line: self.line.clone(), code: status.code(), stdout, stderr, limit_warnings }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let Self { line, stdout, stderr, .. } = &self;
        assert_eq!(self.code, Some(code), "`{line}` printed:\n{stdout}{stderr}");
        self
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts that standard error has each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        for part in parts {
            assert!(self.stderr.contains(part), "`{}` did not say {part:?}:\n{}", self.line, self.stderr);
        }
        self
    }

    /// Asserts a failure with no result, and a short message that has each of `causes`.
    #[track_caller]
    pub fn refused(self, causes: &[&str]) {
        assert!(matches!(self.code, Some(1 | 2)) && self.stdout.is_empty(), "not refused: {self:#?}");
        assert!(self.stderr.len() <= SHORT_MESSAGE_BYTES, "too long a message: {self:#?}");
        self.says(causes);
    }
}

/// Reads the whole file without moving its offset, which the command shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len().try_into().unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
