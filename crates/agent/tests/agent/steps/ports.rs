//! Connections to a task's ports.

use std::net::TcpListener;

use allot_api::proto::StepConnect;
use allot_api::proto::step_request::Operation;
use allot_model::End;
use tonic::Code;

use super::{Step, run};
use crate::node::Node;

/// A daemon that answers each connection with the length of its request. Perl is part of every Debian system.
const SERVER: &str = r#"perl -MIO::Socket::INET -e '
    $server = IO::Socket::INET->new(LocalPort => $ENV{ALLOT_PORT_WEB}, Listen => 5) or die $!;
    fork and exit;
    close STDOUT; close STDERR;
    while ($client = $server->accept) { local $/; print $client length <$client>; close $client }'"#;

fn connect(port: &str) -> Operation {
    Operation::Connect(StepConnect { port: port.into(), ..Default::default() })
}

#[tokio::test]
async fn a_port_is_reached_only_by_name_and_only_while_the_attempt_listens_on_it() {
    let mut node = Node::new().await;
    let mut task = node.script(1, "echo $ALLOT_PORT_WEB > port; await release");
    task.launch.ports = vec!["web".into()];
    let mut peer = node.connect(1, &[&task]).await;
    let port: u16 = node.lines("port").await.trim().parse().unwrap();
    let mut step = Step::new(&task);
    assert_eq!(step.refusal(&mut peer, connect(&port.to_string())).await.0, Code::NotFound);
    assert!(step.refusal(&mut peer, connect("web")).await.1.contains("nothing listens"));

    let stranger = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let (code, why) = step.refusal(&mut peer, connect("web")).await;
    assert_eq!((code, why.contains("outside the task")), (Code::FailedPrecondition, true), "{why}");
    stranger.set_nonblocking(true).unwrap();
    stranger.accept().unwrap_err();
    drop(stranger);

    run(&mut peer, &task, SERVER).await;
    step.done(&mut peer, connect("web")).await;
    step.write(&mut peer, vec![b'x'; 400_000], true).await;
    assert_eq!((step.finish(&mut peer).await, step.text(0)), (End::Exited(0), "400000".into()));
}

#[tokio::test]
async fn a_reset_does_not_look_like_the_end_of_a_reply() {
    let mut node = Node::new().await;
    // Closing a socket with unread bytes resets the connection.
    let script = r#"perl -MIO::Socket::INET -e '
        $server = IO::Socket::INET->new(LocalPort => $ENV{ALLOT_PORT_WEB}, Listen => 5) or die $!;
        `echo > listening`;
        while ($client = $server->accept) { sysread $client, $first, 1; close $client }'"#;
    let mut task = node.script(1, script);
    task.launch.ports = vec!["web".into()];
    let mut peer = node.connect(1, &[&task]).await;
    node.lines("listening").await;
    // The keeper meets the reset in a read, or with more to send, in a write.
    for bytes in [2, 500_000] {
        let mut step = Step::new(&task);
        step.done(&mut peer, connect("web")).await;
        step.write(&mut peer, vec![b'x'; bytes], false).await;
        assert_eq!(step.finish(&mut peer).await, End::Exited(1), "{bytes}");
    }
}
