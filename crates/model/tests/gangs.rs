//! The keys of a job file for gangs, ports and signals.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use allot_model::file::JobDraft;
use allot_model::{JobId, JobSpec, Stdin, TaskId, TerminalSize, format};

fn resolve(file: &str) -> Result<JobSpec, String> {
    let file = if file.contains("command") { file.into() } else { format!("command = ['true']\n{file}") };
    let draft = JobDraft::parse(&file, Path::new("/")).map_err(|error| error.to_string())?;
    draft.resolve().map_err(|error| error.to_string())
}

#[test]
fn nodes_makes_one_gang_and_with_a_sweep_a_gang_for_each_value() {
    let shape = |file: &str| {
        let spec = resolve(file).unwrap();
        let group = &spec.groups[0];
        assert!(group.gang && spec.largest_gang() == 3, "{file}");
        (group.all_indexes().to_string(), group.gang_size, group.max_running, group.one_per_node)
    };
    assert_eq!(shape("nodes = 3"), ("0-2".into(), None, None, true));
    assert_eq!(shape("gang_size = 3\ncount = 3"), ("0-2".into(), None, None, false));
    assert_eq!(shape("nodes = 3\nparam.a = [1, 2]\ngang = true"), ("0-5".into(), Some(3), None, true));
    assert_eq!(
        shape("gang_size = 3\nindexes = '1,4-5'\nmax_running = 2"),
        ("3-5,12-17".into(), Some(3), Some(6), false)
    );
}

#[test]
fn ranks_run_through_a_jobs_groups_and_start_again_in_each_gang_of_a_sweep() {
    let task = |group, index| TaskId { job: JobId(1), group, index };
    let spec = resolve("gang = true\n[[group]]\ncount = 2\n[[group]]\ncount = 3").unwrap();
    assert_eq!((spec.rank_of(task(1, 2)), spec.leader_of(task(1, 2))), (Some(4), Some(task(0, 0))));
    assert!(spec.gang_members(task(1, 0)).map(|member| spec.rank_of(member).unwrap()).eq(0..5));

    let spec = resolve("nodes = 3\nindexes = '0,4'").unwrap();
    assert_eq!((spec.rank_of(task(0, 13)), spec.groups[0].sweep_index(13)), (Some(1), 4));
    assert!(spec.gang_members(task(0, 13)).eq([12, 13, 14].map(|index| task(0, index))));
    assert_eq!(resolve("count = 2").unwrap().rank_of(task(0, 1)), None);
}

#[test]
fn an_mpi_launcher_runs_only_on_the_leader_of_a_gang_unless_the_job_says_otherwise() {
    let cases = [
        ("command = ['/usr/bin/mpiexec.hydra']\nnodes = 2", true),
        ("command = ['mpirun']\ncount = 2\ngang = true", true),
        ("command = ['mpirun']\nnodes = 2\nleader_only = false", false),
        ("command = ['mpirun']", false),
        ("command = ['mpirunner']\nnodes = 2", false),
    ];
    for (file, expected) in cases {
        let spec = resolve(file).unwrap();
        assert_eq!([spec.groups[0].is_leader_only(), spec.ends_with_leader(0)], [expected; 2], "{file}");
    }
}

#[test]
fn settings_that_would_do_nothing_or_contradict_each_other_are_refused() {
    let many_ports = format!("ports = {:?}", Vec::from_iter((0..17).map(|n| format!("p{n}"))));
    let cases = [
        ("nodes = 0", "from 1 to 2048"),
        ("gang_size = 2049", "from 1 to 2048"),
        ("nodes = 2\ngang_size = 2", "leave `gang_size` out"),
        ("nodes = 2\ncount = 4", "leave the count out"),
        ("nodes = 2\ncount = 2\nparam.a = [1, 2]", "leave the count out"),
        ("nodes = 2\nmax_running = 1", "no `max_running`"),
        ("nodes = 2000\nindexes = '0-9999'", "pass the limit"),
        ("nodes = 2\nindexes = '2000000000'", "too high"),
        ("nodes = 2\nindexes = '0-1'\nafter_each = 1", "no `after_each`"),
        ("gang = true\n[[group]]\n[[group]]\nnodes = 2\nindexes = '0-1'", "the job is one gang"),
        (
            "[[group]]\nname = 'a'\nnodes = 2\nindexes = '0-1'\n[[group]]\nafter_each = 'a'",
            "with the gangs of `a`",
        ),
        ("gang = true\n[[group]]\ncommand = ['db']\n[[group]]\ncommand = ['mpirun']", "would never run"),
        ("leader_only = true", "`leader_only` is only for a gang"),
        ("count = 2\nend_with_leader = true", "`end_with_leader` is only for a gang"),
        ("count = 2\none_per_node = true", "`one_per_node` is only for a gang"),
        ("nodes = 2\non_nodes = 'a'", "names only 1"),
        ("on_nodes = 'b, a'\nnot_on_nodes = 'a'", "node a is in both"),
        ("ports = ['8080']", "Allot picks the number"),
        ("ports = ['a-b']", "cannot name a port"),
        ("ports = 'Web'\nenv.ALLOT_PORT_WEB = '1'", "leave it out of `env`"),
        (many_ports.as_str(), "16"),
        ("signal = 'KILL@5s'", "cannot be caught"),
        ("signal = 'USR1@60'", "with a unit"),
        ("signal = 'USR1'\ntime_limit = '1m'", "cannot come 1m before"),
    ];
    for (file, cause) in cases {
        let refusal = resolve(file).unwrap_err();
        assert!(refusal.contains(cause), "{file}: {refusal}");
    }
}

#[test]
fn a_gang_with_one_result_may_keep_one_file_of_a_shared_workdir() {
    let file = "workdir = '/w'\nnodes = 2\n";
    assert!(resolve(&format!("{file}outputs = 'model'")).unwrap_err().contains("overwrite"));
    resolve(&format!("{file}outputs = 'model'\nend_with_leader = true")).unwrap();
    resolve(&format!("{file}outputs = 'model-{{a}}'\nparam.a = [1, 2]")).unwrap();
    let sweep = format!("{file}outputs = 'model'\nparam.a = [1, 2]\nend_with_leader = true");
    assert!(resolve(&sweep).unwrap_err().contains("overwrite"));
}

#[test]
fn only_what_an_older_agent_would_get_wrong_keeps_a_task_off_it() {
    let needs = |spec: &JobSpec| spec.groups[0].filter.min_agent_version.0;
    for file in ["ports = 'web'", "signal = 'USR1'", "nodes = 2", "gang = true\nend_with_leader = true"] {
        let spec = resolve(file).unwrap();
        assert_eq!((needs(&spec), format::required_version(&spec)), (2, 2), "{file}");
    }
    assert_eq!(needs(&resolve("gang = true\ncount = 2\nexclusive = true\non_nodes = 'a'").unwrap()), 1);
    let inputs = [Stdin::Stream, Stdin::Terminal(TerminalSize::default()), Stdin::Unreadable];
    assert_eq!(inputs.map(|stdin| needs(&resolve("").unwrap().with_stdin(stdin).unwrap())), [2, 2, 1]);
}
