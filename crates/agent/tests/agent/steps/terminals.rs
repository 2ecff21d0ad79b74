//! Pseudo-terminals.

use allot_api::proto::step_request::Operation;
use allot_api::proto::{Stdin, StepStart, TerminalSize};
use allot_model::End;

use super::{Step, shell, with_stdin};
use crate::FOREVER;
use crate::node::Node;

fn on_terminal(script: &str) -> StepStart {
    StepStart { terminal: Some(TerminalSize { rows: 24, columns: 80 }), ..shell(script) }
}

#[tokio::test]
async fn a_steps_terminal_has_a_size_an_end_of_input_and_ctrl_c() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let script = "stty size < /dev/tty; read line; stty size >&2; exec cat";
    let mut step = Step::start(&mut peer, &task, on_terminal(script)).await;
    step.read_until(&mut peer, "24 80\r\n").await;
    step.done(&mut peer, Operation::Resize(TerminalSize { rows: 50, columns: 132 })).await;
    step.write(&mut peer, "\r", false).await;
    step.read_until(&mut peer, "50 132\r\n").await;
    step.write(&mut peer, "\x03", false).await;
    assert_eq!(step.finish(&mut peer).await, End::Signalled(2));

    let mut step = Step::start(&mut peer, &task, on_terminal("exec wc -c > count 2>&1")).await;
    step.write(&mut peer, "no line end", true).await;
    assert_eq!(step.finish(&mut peer).await, End::Exited(0));
    assert_eq!(node.lines("count").await, "11\n");
}

#[tokio::test]
async fn a_tasks_terminal_is_logged_and_can_be_read_after_the_task_has_ended() {
    let (node, mut peer) = Node::connected().await;
    let task = with_stdin(node.script(1, "test -t 0 && seq 20000 >&2; exit 4"), Stdin::Terminal);
    assert_eq!(peer.run(&task).await, End::Exited(4));
    let mut first = Step::first(&task);
    first.done(&mut peer, Operation::Attach(Default::default())).await;
    assert_eq!(first.finish(&mut peer).await, End::Exited(4));
    let lines = String::from_iter((1..=20_000).map(|number| format!("{number}\r\n")));
    assert!(first.text(0) == lines && peer.text(&task).await[0] == lines);
}

#[tokio::test]
async fn a_task_whose_terminal_is_closed_is_hung_up() {
    let mut node = Node::new().await;
    let task = with_stdin(node.script(1, "echo ready; sleep 600"), Stdin::Terminal);
    let mut peer = node.connect(1, &[&task]).await;
    let mut first = Step::first(&task);
    first.read_until(&mut peer, "ready").await;
    first.close(&mut peer).await;
    assert_eq!(peer.end_of(&task).await, End::Signalled(1));
}

#[tokio::test]
async fn a_shell_does_not_hold_up_a_stop_and_its_command_still_gets_its_grace() {
    let mut node = Node::new().await;
    let task = with_stdin(node.script(1, "exec bash --norc"), Stdin::Terminal);
    let mut peer = node.connect(1, &[&task]).await;
    let mut idle = Step::start(&mut peer, &task, on_terminal("exec bash --norc")).await;
    idle.write(&mut peer, "echo $((6 * 7))!\r", false).await;
    idle.read_until(&mut peer, "42!").await;
    let saver = r#"sh -c 'trap "sleep 0.2; echo saved > log; exit" TERM; echo > ready; sleep 600 & wait'"#;
    Step::first(&task).write(&mut peer, format!("{saver}\r"), false).await;
    node.lines("ready").await;

    assert_eq!(peer.run(&task.stopped(End::Cancelled, FOREVER)).await, End::Cancelled);
    assert_eq!(node.lines("log").await, "saved\n");
}
