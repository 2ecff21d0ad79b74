//! `run -t` and `exec -t`, on a real pseudo-terminal.

use std::os::unix::process::ExitStatusExt;

use crate::harness::{Client, Cluster, Signal, Terminal, eventually, is_alive, signal};

const PROMPT: &str = "ready> ";

/// Starts a shell with `allot LINE`, and waits for its prompt.
#[track_caller]
fn shell(client: &Client, line: &str) -> Terminal {
    let call = client.with_env("TERM", "vt100").call(&format!("{line} -t -- env"));
    let terminal = call.args([&format!("PS1={PROMPT}"), "bash", "--norc"]).spawn_on_terminal();
    terminal.expect(PROMPT);
    terminal.await_raw_mode();
    terminal
}

/// Types a command, and returns what it printed, with the terminal's echo.
#[track_caller]
fn ask(terminal: &Terminal, command: &str) -> String {
    terminal.press(&format!("{command}\r"));
    terminal.expect(PROMPT)
}

#[track_caller]
fn resize(terminal: &Terminal, rows: u16, columns: u16) {
    terminal.resize(rows, columns);
    // The shell prints its prompt again when the size changes, so the prompt does not mark the answer.
    eventually("the size arrives", || {
        terminal.press("echo size $(stty size) $((6*7))x\r");
        terminal.expect("42x").contains(&format!("size {rows} {columns} "))
    });
}

#[test]
fn a_session_behaves_as_ssh_does() {
    let cluster = Cluster::with_cpus(2);
    let job = cluster.submit("", "exec sleep 600");
    for line in ["run", &format!("exec {job}")] {
        let mut terminal = shell(&cluster, line);
        assert!(ask(&terminal, "echo $TERM $(stty size) $(tty)").contains("vt100 24 80 /dev/pts/"));
        terminal.press("sh -c 'echo asleep$((1+1)); exec sleep 600'\r");
        terminal.expect("asleep2");
        terminal.press("\x03");
        terminal.expect(PROMPT);
        assert!(ask(&terminal, "echo code $?").contains("code 130"));
        resize(&terminal, 50, 132);
        terminal.press("exit 7\r");
        assert_eq!(terminal.finish().code(), Some(7));
    }
}

#[test]
fn a_short_command_loses_no_output_with_or_without_a_local_terminal() {
    let cluster = Cluster::with_cpus(1);
    let mut terminal = cluster.call("run -t -- echo hello").spawn_on_terminal();
    terminal.expect("hello\r\n");
    assert_eq!(terminal.finish().code(), Some(0));
    assert_eq!(cluster.ok("logs 1"), "hello\r\n");

    assert!(cluster.ok("run -t -- tty").starts_with("/dev/pts/"));
    assert!(cluster.shell("seq 5 7 | allot run -t -- wc -l").output().ok().ends_with("3\r\n"));
    cluster.output("run -t -- no-such-program").exits(127).says(&["no-such-program"]);
    cluster.output("run -t --count 2 -- bash").refused(&["one task"]);
}

#[test]
fn the_terminal_is_restored_however_the_session_ends() {
    let cluster = Cluster::with_cpus(2);
    let job = cluster.submit("", "exec sleep 600");
    let exec = format!("exec {job}");
    for (line, ending) in [
        ("run --workdir .", None),
        ("run --workdir .", Some(Signal::TERM)),
        (&exec, None),
        (&exec, Some(Signal::HUP)),
    ] {
        let mut terminal = shell(&cluster, line);
        ask(&terminal, "echo $$ > shell");
        let remote = cluster.home.pid("shell");
        match ending {
            Some(which) => signal(terminal.pid(), which),
            None => terminal.press("~."),
        }
        assert_eq!(terminal.finish().code(), Some(ending.map_or(255, |which| 128 + which.as_raw())));
        eventually("the shell is hung up", || !is_alive(remote));
    }
    for run in [job + 1, job + 2] {
        cluster.await_tasks(run, 1, "cancelled");
    }

    for fatal in [Signal::USR1, Signal::IO, Signal::POWER] {
        let mut terminal = shell(&cluster, &exec);
        signal(terminal.pid(), fatal);
        assert_eq!(terminal.finish().signal(), Some(fatal.as_raw()));
    }

    let mut terminal = shell(&cluster, &exec);
    terminal.press("~\x1a");
    let stat = format!("/proc/{}/stat", terminal.pid());
    eventually("the client stops", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
    assert!(terminal.is_restored());
    signal(terminal.pid(), Signal::CONT);
    terminal.await_raw_mode();
    cluster.ok(&format!("cancel {job} --grace 0s"));
    assert!(!terminal.finish().success());
}

#[test]
fn ctrl_c_cancels_a_job_that_is_still_waiting_for_its_terminal() {
    let cluster = Cluster::start(1, "");
    let mut terminal = cluster.call("run -t -- bash").spawn_on_terminal();
    eventually("the job is submitted", || !cluster.list("jobs").is_empty());
    terminal.press("\x03");
    assert_eq!(terminal.finish().code(), Some(130));
    assert_eq!(cluster.status(1)["state"], "cancelled");
}

#[test]
#[ignore = "needs vi"]
fn an_editor_follows_a_resize_and_survives_the_leaders_death() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let leader = cluster.leader();
    let servers =
        [&leader].into_iter().chain(&cluster.followers()).map(|name| cluster.url(name)).collect::<Vec<_>>();
    let mut terminal = shell(&cluster.with_env("ALLOT_SERVERS", &servers.join(",")), "run --workdir .");
    terminal.press("vi -u NONE -n notes\r");
    terminal.expect("\"notes\"");
    terminal.press("ibefore\r");
    terminal.expect("before");

    cluster.kill(&leader);
    terminal.press("after");
    terminal.resize(40, 123);
    // The editor clears the screen when it learns of the new size.
    terminal.expect("\x1b[H\x1b[J");
    terminal.press("\x1b:set columns?\r");
    terminal.expect("columns=123");
    terminal.press(":wq\r");
    terminal.expect(PROMPT);
    assert_eq!(cluster.home.read("notes"), "before\nafter\n");
    terminal.press("exit\r");
    assert_eq!(terminal.finish().code(), Some(0));
    assert_eq!(cluster.task(1)["attempt"], 1);
}
