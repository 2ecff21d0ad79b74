//! Runs the tutorial's commands, with three loopback addresses in place of its three machines.
//!
//! Every `sh` block of the page is run, and every line of its `text` blocks must be among the lines
//! that were printed. The page shows real output, so the comparison ignores what differs between
//! runs: which machine is named, durations, and the spacing of columns.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::{Client, eventually_some, is_alive, shipped};

/// The first three parts of the addresses on the page.
const PAGE_SUBNET: &str = "192.0.2.";
/// The folder that the page works in. The test's home takes its place.
const PAGE_FOLDER: &str = "/srv/allot-trial";

/// The contents of the page's fenced blocks in one language.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fence = format!("```{language}\n");
    page.split(fence.as_str()).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// The words of a line, with each address in `subnet` and each duration replaced by a placeholder.
fn stable_words<'a>(line: &'a str, subnet: &str) -> Vec<&'a str> {
    let mut words = Vec::new();
    for word in line.split_whitespace() {
        if word.starts_with(subnet) {
            words.push("ADDRESS");
        } else if word.starts_with(|first: char| first.is_ascii_digit()) && word.ends_with('s') {
            words.push("DURATION");
        } else {
            words.push(word);
        }
    }
    words
}

/// Follows the page and then runs `afterwards` in the same shell. Returns the subnet. The cluster keeps running.
fn follow_the_page(client: &Client, afterwards: &str) -> String {
    let page = fs::read_to_string(shipped("docs/tutorial.md")).unwrap();
    let subnet = format!("127.{}.{}.", rand::random_range(1..255), rand::random_range(0..255));
    let folder = Path::new(env!("CARGO_BIN_EXE_allot")).parent().unwrap().display();

    let mut script = format!("set -euo pipefail\nPATH={folder}:$PATH\n");
    for block in blocks(&page, "sh") {
        if block.starts_with("# On each machine") {
            script += &format!("for ME in $A $B $C; do\n{block}done\n");
        } else {
            script += &block.replace(PAGE_SUBNET, &subnet).replace(PAGE_FOLDER, "\"$HOME\"");
        }
    }
    client.home.write("tutorial.sh", &(script + afterwards));
    let output = client.call_through(Command::new("bash"), "tutorial.sh").output().exits(0);

    let printed = output.stdout + &output.stderr;
    for shown in blocks(&page, "text").into_iter().flat_map(str::lines) {
        let expected = stable_words(shown, PAGE_SUBNET);
        let was_printed = printed.lines().any(|line| stable_words(line, &subnet) == expected);
        assert!(was_printed, "the tutorial shows {shown:?}, but its commands printed:\n{printed}");
    }
    subnet
}

#[test]
fn the_tutorial_works_as_it_is_written() {
    follow_the_page(&Client::new(), "");
}

#[test]
#[ignore = "needs root"]
fn the_tutorials_cluster_keeps_a_task_from_other_users_and_from_its_keys() {
    let client = Client::new().with_env("ALLOT_TASK_USER", "").with_env("ALLOT_SHARED", "");
    client.home.sh("chmod 755 .");
    let afterwards = r#"
        printf hush-value | ALLOT_TOKEN=$RESEARCHER allot secret set PASSWORD
        (umask 077 && printf '%s\n' $ALLOT_SERVERS $ALLOT_TOKEN $RESEARCHER $ENGINEER > variables)
    "#;
    let subnet = follow_the_page(&client, afterwards);
    let [servers, admin, researcher, engineer] = client.home.lines("variables").try_into().unwrap();
    let client = client.with_env("ALLOT_SERVERS", &servers).with_env("ALLOT_CA", "certs/ca.pem");
    let owner = client.with_env("ALLOT_TOKEN", &researcher);
    let other = client.with_env("ALLOT_TOKEN", &engineer);
    let as_other = |script: &str| other.call("run --queue prod -- sh -c").args([script]).output();

    let script = r#"[ "$PASSWORD" = hush-value ] || exit 1
        for dir in "$ALLOT_TASK_DIR" "$TMPDIR" "$HOME"; do echo "$PASSWORD" > "$dir/own"; done
        echo $$ "$ALLOT_TASK_DIR/own" "$TMPDIR/own" "$HOME/own" /proc/$$/environ /proc/$$/mem; exec sleep 120"#;
    let submit = owner.call("submit --queue research --secret PASSWORD --env PRIVATE=hush-variable -- sh -c");
    let job: u64 = submit.args([script]).output().ok().trim_end().parse().unwrap();
    let printed = eventually_some("the task has started", || {
        Some(owner.ok(&format!("logs {job}"))).filter(|printed| printed.ends_with('\n'))
    });
    let (pid, task_files) = printed.trim_end().split_once(' ').unwrap();

    let root = client.home.root().display();
    let cluster_files = client.home.sh(&format!(
        "find '{root}'/certs/*.key '{root}'/token-* '{root}'/server-{subnet}? -type f -size +0"
    ));
    assert!(["ca.key", "cluster.key", "token-"].iter().all(|name| cluster_files.contains(name)));
    let daemons = client.home.processes();
    let environments = Vec::from_iter(daemons.iter().map(|pid| format!("/proc/{pid}/environ")));
    let paths = [task_files.to_owned(), cluster_files.replace('\n', " "), environments.join(" ")].join(" ");
    let read_each =
        format!("for path in {paths}; do head -c 1 $path > /dev/null 2>&1 && echo $path; done; true");
    assert_eq!(as_other(&read_each).ok(), "", "another user's task can read these");
    as_other(&format!("kill -9 {pid}")).exits(1).says(&["not permitted"]);
    assert!(is_alive(pid.parse().unwrap()));

    let own_view = as_other("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2> /dev/null; true").ok();
    let status = other.output(&format!("status {job} --spec")).stdout;
    let command_lines = String::from_iter(
        daemons.iter().map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default()),
    );
    let node_token = client.home.read(&format!("token-{subnet}1"));
    for private in ["hush-value", "hush-variable", node_token.trim_end(), admin.as_str(), researcher.as_str()]
    {
        assert!([&own_view, &status, &command_lines].iter().all(|text| !text.contains(private)));
    }
    other.output("run --queue prod --secret PASSWORD -- true").refused(&["PASSWORD"]);

    owner.ok(&format!("cancel {job}"));
    owner.await_tasks(job, 1, "cancelled");
}
