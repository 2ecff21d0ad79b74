//! Replaying traces, against schedules worked out by hand.

use serde_json::json;

use crate::harness::Client;

/// Writes a trace in which each job is its submission time, run time, processors and time limit.
fn log(jobs: &[[i64; 4]]) -> String {
    let line = |(&[submitted, run, processors, limit], number): (&[i64; 4], u32)| {
        format!("{number} {submitted} -1 {run} -1 -1 -1 {processors} {limit} -1 1 1 1 -1 -1 -1 -1 -1\n")
    };
    "; MaxProcs: 4\n".to_owned() + &String::from_iter(jobs.iter().zip(1..).map(line))
}

#[test]
fn a_log_is_backfilled_by_its_limits_and_never_by_its_run_times() {
    let client = Client::new();
    // Job 3 would finish in time, but its limit does not say so. Job 4 is stopped at its limit, and job 5 is
    // too wide.
    let jobs = log(&[[0, 100, 2, 100], [1, 50, 4, 900], [2, 10, 2, 200], [3, 500, 2, 20], [4, 1, 5, 1]]);
    client.home.write("log.swf", &jobs);
    let report = client.json("simulate --swf log.swf --order fifo --schedule starts.csv");
    let rows = [
        "job,start_s,nodes,gpus",
        "1,0,machine,",
        "2,100,machine,",
        "3,150,machine,",
        "4,3,machine,",
        "5,,,",
    ];
    assert_eq!(client.home.lines("starts.csv"), rows);
    let figures =
        ["jobs", "dropped", "mean_wait_s", "longest_wait_s"].map(|name| report[name].as_f64().unwrap());
    assert_eq!(figures, [4.0, 1.0, 61.75, 148.0]);
    assert!(
        (report["mean_bounded_slowdown"].as_f64().unwrap() - (1.0 + 2.98 + 15.8 + 1.0) / 4.0).abs() < 1e-9
    );

    let shortest = client.json("simulate --swf log.swf");
    assert_eq!(json!([shortest["order"], shortest["longest_wait_s"]]), json!(["shortest_first", 99.0]));
    client.home.write("saved.swf", &format!("\u{feff}{}\r\n", jobs.to_uppercase().replace('\n', "\r\n\r\n")));
    assert_eq!(client.json("simulate --swf saved.swf"), shortest);
}

#[test]
fn an_invalid_log_is_refused_by_line() {
    let client = Client::new();
    client.home.write("short.swf", &(log(&[[0, 1, 1, 1]]) + "2 5 -1"));
    client.output("simulate --swf short.swf").refused(&["short.swf:3", "18 fields"]);
    client.home.write("log.swf", &log(&[[0, 1, 1, 1]]).replace("MaxProcs", "Note"));
    client.output("simulate --swf log.swf").refused(&["--processors"]);
    client.output("simulate --swf log.swf --processors 100001").refused(&["limit of 100000"]);
    client.output("simulate --swf log.swf --processors 1 --schedule log.swf").refused(&["write over"]);
}

#[test]
fn tasks_are_packed_by_device_and_model_until_they_ask_for_more_than_there_is() {
    let client = Client::new();
    client.home.write(
        "nodes.csv",
        "\u{feff}SN,cpu_milli,memory_mib,gpu,model\r\na,8000,1024,2,T4\r\n\r\nb,8000,1024,1,V100\r\n",
    );
    client.home.write(
        "tasks.csv",
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n=t,1000,1,1,600,T4|P100\n",
    );
    let report =
        client.json("simulate --openb-nodes nodes.csv --openb-tasks tasks.csv --seed 1 --schedule out.csv");
    assert_eq!(
        json!([report["placed"], report["dropped"], report["allocated_percent"]]),
        json!([2, 5, 40.0])
    );
    assert_eq!(client.home.lines("out.csv")[1..4], ["'=t,0,a,0", "'=t,0,a,1", "'=t,,,"]);

    client.home.write("tasks.csv", "name,cpu_milli,memory_mib,num_gpu,gpu_milli\nt,lots,1,1,600\n");
    client
        .output("simulate --openb-nodes nodes.csv --openb-tasks tasks.csv")
        .refused(&["tasks.csv:2", "cpu_milli"]);
}

#[test]
fn a_scenario_has_a_schedule_too_and_its_pools_grow() {
    let client = Client::new();
    let pool = "[pool.p]\nprovider = 'any'\nmax_nodes = 1\nnode = { cpu = 1, memory = '1Gi', gpu = 1 }";
    client.home.write(
        "s.toml",
        &format!("boot_time = '30s'\n{pool}\n[[job]]\ncount = 2\ngpu = 1\nruns_for = '1500ms'"),
    );
    client.ok("simulate s.toml --schedule out.csv");
    assert_eq!(client.home.lines("out.csv")[1..], ["1,30,p-1,0", "1,31.5,p-1,0"]);
}
