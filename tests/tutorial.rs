//! The tutorial's commands, with three loopback addresses for its three machines.

use std::path::Path;
use std::process::Command;

use crate::harness::{Client, shipped};

#[test]
fn the_tutorial_works_as_it_is_written() {
    let page = std::fs::read_to_string(shipped("docs/tutorial.md")).unwrap();
    let client = Client::new();
    let subnet = format!("127.{}.{}", rand::random_range(1..255), rand::random_range(0..255));
    let folder = Path::new(env!("CARGO_BIN_EXE_allot")).parent().unwrap().display();
    let mut script = format!("set -euo pipefail\nPATH={folder}:$PATH\n");
    for block in page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0) {
        script += &match block.starts_with("# On each machine") {
            true => format!("for ME in $A $B $C; do\n{block}done\n"),
            false => block.replace("192.0.2", &subnet),
        };
    }
    client.home.write("tutorial.sh", &script);
    let output = client.call_through(Command::new("bash"), "tutorial.sh").output().exits(0);
    let all = output.stdout + &output.stderr;
    for shown in page.split("```text\n").skip(1).flat_map(|rest| rest.split_once("```").unwrap().0.lines()) {
        assert!(
            shown.split("...").all(|part| all.contains(part.trim())),
            "nothing printed {shown:?}:\n{all}"
        );
    }
}
