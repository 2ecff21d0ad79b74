//! Runs the tutorial's commands, with three loopback addresses in place of its three machines.
//!
//! Every `sh` block of the page is run, and every line of its `text` blocks must be among the lines
//! that were printed. The page shows real output, so the comparison ignores what differs between
//! runs: which machine is named, durations, and the spacing of columns.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::{Client, shipped};

/// The first three parts of the addresses on the page.
const PAGE_SUBNET: &str = "192.0.2.";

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

#[test]
fn the_tutorial_works_as_it_is_written() {
    let page = fs::read_to_string(shipped("docs/tutorial.md")).unwrap();
    let subnet = format!("127.{}.{}.", rand::random_range(1..255), rand::random_range(0..255));
    let folder = Path::new(env!("CARGO_BIN_EXE_allot")).parent().unwrap().display();

    let mut script = format!("set -euo pipefail\nPATH={folder}:$PATH\n");
    for block in blocks(&page, "sh") {
        if block.starts_with("# On each machine") {
            script += &format!("for ME in $A $B $C; do\n{block}done\n");
        } else {
            script += &block.replace(PAGE_SUBNET, &subnet);
        }
    }
    let client = Client::new();
    client.home.write("tutorial.sh", &script);
    let output = client.call_through(Command::new("bash"), "tutorial.sh").output().exits(0);

    let printed = output.stdout + &output.stderr;
    for shown in blocks(&page, "text").into_iter().flat_map(str::lines) {
        let expected = stable_words(shown, PAGE_SUBNET);
        let was_printed = printed.lines().any(|line| stable_words(line, &subnet) == expected);
        assert!(was_printed, "the tutorial shows {shown:?}, but its commands printed:\n{printed}");
    }
}
