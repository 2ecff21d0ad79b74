//! `allot simulate`, against figures worked out by hand.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Client, shipped};

const TWO_CPUS: &str = "[[node]]\ncpu = 2\nmemory = '8Gi'\n";

fn with_scenario(text: &str) -> Client {
    let client = Client::new();
    client.home.write("s.toml", text);
    client
}

#[track_caller]
fn simulate(text: &str) -> Value {
    with_scenario(text).json("simulate s.toml")
}

#[track_caller]
fn example(name: &str) -> Value {
    Client::new().call("simulate --json").args([shipped(&format!("config/scenarios/{name}"))]).output().json()
}

/// Asserts the named figures of one queue. A dot in a name selects a field of an object.
#[track_caller]
fn check(report: &Value, path: &str, expected: Value) {
    let queue = report["queues"].as_array().unwrap().iter().find(|queue| queue["path"] == path).unwrap();
    for (name, figure) in expected.as_object().unwrap() {
        let actual = name.split('.').fold(queue, |value, key| &value[key]);
        assert_eq!(actual.as_f64().expect(name), figure.as_f64().unwrap(), "{name} of {queue:#}");
    }
}

#[test]
fn tasks_wait_their_turn_until_the_cluster_is_idle() {
    // Five tasks start at 0, 0, 10, 10 and 20 s: 50 s of CPU in 30 s.
    let scenario = format!("{TWO_CPUS}[[job]]\ncount = 5\nruns_for = '10s'");
    let table = "\
QUEUE      TASKS  MEAN WAIT  P95  LONGEST  USAGE  SHARE  SHORT  STARVED  PREEMPTED  LOST CPU
root           5       8.0s  20s      20s    1.7    1.7      -        -          -         -
  default      5       8.0s  20s      20s    1.7    1.7      -        -          -         -

At rest after 30s: 5 tasks, 5 succeeded.
Usage and share are means of cpu, of which the cluster had 2.0.
";
    assert_eq!(with_scenario(&scenario).ok("simulate s.toml"), table);
    // Nobody lacks memory, so its share is the demand: 5, 3 and then 1 task of 256Mi.
    let in_memory = with_scenario(&scenario).ok("simulate s.toml --resource memory");
    assert!(in_memory.contains("426.7Mi  768Mi"), "{in_memory}");
}

#[test]
fn a_guarantee_is_taken_back_after_its_timeout_and_the_victims_grace() {
    // `owed` is short from 10 s. At 40 s one task of `borrower` is told to stop, and at 55 s it is killed.
    // `owed` runs until 75 s, and the victim then starts again and runs until 175 s.
    let report = simulate(&format!(
        "{TWO_CPUS}
        [queue.owed]
        guaranteed = {{ cpu = 1, memory = '1Gi' }}
        [queue.borrower]
        [[job]]
        queue = 'borrower'
        count = 2
        runs_for = '100s'
        ignores_sigterm = true
        [[job]]
        at = '10s'
        queue = 'owed'
        runs_for = '20s'"
    ));
    assert_eq!((&report["duration_s"], &report["at_rest"]), (&json!(175.0), &json!(true)));
    // Of the 175 s, `owed` runs for 20 and has a share for 65.
    let owed = json!({ "waiting.longest_s": 45, "usage.cpu": 0.114, "share.cpu": 0.371, "short_s": 30 });
    check(&report, "root.owed", owed);
    // The waits are 0, 0 and 20 s, and the tasks use 255 s of CPU.
    let borrower = json!({ "waiting.mean_s": 6.667, "usage.cpu": 1.457, "preemptions": 1, "lost_cpu_s": 55 });
    check(&report, "root.borrower", borrower);
    check(&report, "root", json!({ "waiting.count": 4, "waiting.mean_s": 16.25, "tasks.succeeded": 3 }));
}

#[test]
fn a_queue_starves_while_it_has_no_victim_and_its_unfinished_wait_counts() {
    let report = simulate(&format!(
        "until = '100s'
        queue.safe.preemption.preemptable = false
        queue.owed.guaranteed = {{ cpu = 1, memory = '1Gi' }}
        job = [{{ queue = 'safe', cpu = 2 }}, {{ at = '10s', queue = 'owed' }}]
        {TWO_CPUS}"
    ));
    let owed =
        json!({ "short_s": 90, "starved_s": 60, "waiting.p95_s": 90, "tasks.waiting": 1, "share.cpu": 0.9 });
    check(&report, "root.owed", owed);
    check(&report, "root.safe", json!({ "preemptions": 0, "usage.cpu": 2, "share.cpu": 1.1 }));
}

#[test]
fn nodes_are_lost_restored_and_added() {
    // Both tasks are lost at 20 s. One starts again on `spare` at 30 s, and the other on `old2` at 40 s.
    let report = simulate(
        "node = [{ name = 'old', count = 2, cpu = 1 }, { name = 'spare', cpu = 1, at = '30s' }]
        job = [{ count = 2, memory = 0, runs_for = '60s' }]
        change = [{ at = '20s', lose = 'old' }, { at = '40s', restore = ['old2'] }]",
    );
    // The capacity is 2 CPUs for 20 s, none for 10, 1 for 10 and 2 for 60.
    assert_eq!((&report["duration_s"], &report["capacity"]["cpu"]), (&json!(100.0), &json!(1.7)));
    check(
        &report,
        "root",
        json!({ "waiting.mean_s": 7.5, "usage.cpu": 1.6, "preemptions": 0, "lost_cpu_s": 0 }),
    );
}

#[test]
fn queue_files_are_found_beside_the_scenario_and_change_on_time() {
    let client = Client::new();
    fs::create_dir(client.home.path("plans")).unwrap();
    client.home.write("plans/capped.toml", "queue.a.max.cpu = 1\nqueue.gone = {}");
    let scenario = "queues = 'capped.toml'
        job = [{ name = 'endless', queue = 'a', count = 3 }]
        change = [{ at = '10s', queue.a.weight = 2 }, { at = '40s', cancel = 'endless' }]";
    client.home.write("plans/s.toml", &format!("{scenario}\n{TWO_CPUS}"));
    let report = client.json("simulate plans/s.toml");
    // The waits are 0, 10 and, until the last is cancelled, 40 s.
    check(&report, "root.a", json!({ "usage.cpu": 1.75, "waiting.mean_s": 16.667, "tasks.cancelled": 3 }));
    check(&report, "root.gone", json!({ "jobs": 0 }));

    client.home.write("plans/capped.toml", "[queue.a]\nwieght = 1");
    client.output("simulate plans/s.toml").refused(&["plans/s.toml:1: plans/capped.toml:2:", "`weight`"]);
}

#[test]
fn repeats_go_where_their_users_groups_and_pools_send_them() {
    // The queue is made and removed again for each job, at 5, 25 and 45 s.
    let report = simulate(
        "until = '65s'
        groups = { ml = ['ana'] }
        placement = [{ rule = 'group', create = true }]
        queue.root.template.keep_for = '1s'
        node = [{ cpu = 9, memory = '9Gi' }, { pool = 'small', cpu = 1, memory = '1Gi' }]
        job = [{ user = 'ana', pool = 'small', count = 2, at = '5s', every = '20s', runs_for = '4s' }]",
    );
    check(&report, "root.ml", json!({ "jobs": 3, "waiting.mean_s": 2, "usage.cpu": 0.369 }));
}

#[test]
fn run_times_cover_their_range_evenly() {
    let report = simulate(
        "node = [{ cpu = 1 }]\njob = [{ count = 1000, memory = 0, runs_for = ['1s', '3s'], time_limit = '2500ms' }]",
    );
    let failed = report["queues"][0]["tasks"]["failed"].as_u64().unwrap();
    assert!((248..=252).contains(&failed), "{failed}");
    // Three quarters take 1.75 s on average, and the rest are stopped at 2.5 s.
    assert!((report["duration_s"].as_f64().unwrap() - 1937.5).abs() < 3.0, "{report}");
}

#[test]
fn a_queues_defaults_and_ceiling_apply() {
    // Two CPUs have memory for one task at a time, and each task is stopped after 10 s.
    let queue = "queue.default = { default_memory_per_cpu = '5Gi', default_time_limit = '10s', max_time_limit = '1m' }";
    let report = simulate(&format!("{queue}\n{TWO_CPUS}[[job]]\ncount = 2"));
    check(&report, "root", json!({ "tasks.failed": 2, "waiting.longest_s": 10 }));
    let client = with_scenario(&format!("{queue}\n{TWO_CPUS}[[job]]\ntime_limit = '2m'"));
    client.output("simulate s.toml").refused(&["s.toml:5: at 0s:"]);
}

#[test]
fn a_budget_stops_tasks_until_it_renews() {
    // Three tasks fit each day's budget, so the seventh starts on the third day.
    let client = with_scenario(&format!(
        "queue.default.budget = {{ cpu_hours = 3.5, period = 'day' }}
        job = [{{ count = 7, runs_for = '1h', time_limit = '1h' }}]
        {TWO_CPUS}"
    ));
    let report = client.json("simulate s.toml");
    check(&report, "root", json!({ "tasks.succeeded": 7, "waiting.longest_s": 2 * 86_400 }));
    let day = |spent: f64, day: f64| json!({ "spent": spent, "renews_s": day * 86_400.0 });
    assert_eq!(
        report["queues"][1]["budgets"][0]["periods"],
        json!([day(3.0, 1.0), day(3.0, 2.0), day(1.0, 3.0)])
    );
    let table = client.ok("simulate s.toml");
    assert!(
        table.contains("root.default  the queue  3.5 CPU hours a day        3        3.00    7.00"),
        "{table}"
    );
}

#[test]
fn past_usage_is_shown_where_it_counts() {
    // Ana has the whole pool for one half-life, and Bo then has it for another.
    let client = with_scenario(&format!(
        "queue.root.usage_half_life = '1h'
        queue.default = {{}}
        job = [{{ user = 'ana', cpu = 2, runs_for = '1h' }}, {{ user = 'bo', cpu = 2, runs_for = '1h', at = '1h' }}]
        {TWO_CPUS}"
    ));
    let table = client.ok("simulate s.toml --plot p.svg");
    let rows = ["75.0%\n", "root.default  bo         50.0%\n", "root.default  ana        25.0%\n"];
    assert!(rows.iter().all(|row| table.contains(row)), "{table}");
    assert!(fs::read_to_string(client.home.path("p.svg")).unwrap().contains("past usage"));
}

#[test]
fn an_update_takes_effect_unless_it_would_break_a_reservation() {
    let scenario = |waiting: &str| {
        simulate(&format!(
            "job = [{{ name = 'long', time_limit = '1m', runs_for = '5m' }}, {waiting}]
            change = [{{ at = '20s', update = {{ job = 'long', time_limit = '1h' }} }}]
            {TWO_CPUS}"
        ))
    };
    let alone = scenario("");
    assert_eq!((&alone["duration_s"], &alone["warnings"]), (&json!(300.0), &json!([])));
    let refused = scenario("{ at = '10s', cpu = 2, runs_for = '1m' }");
    check(&refused, "root", json!({ "waiting.longest_s": 50, "tasks.failed": 1, "slips": 0 }));
    assert!(
        refused["warnings"][0].as_str().unwrap().contains("line 2: at 20s: the update is refused"),
        "{refused}"
    );
}

#[test]
fn a_job_that_is_moved_counts_in_its_new_queue() {
    let report = simulate(&format!(
        "queue = {{ closed.max.cpu = 0, open = {{}} }}
        job = [{{ name = 'stuck', queue = 'closed', runs_for = '10s' }}]
        change = [{{ at = '10s', update = {{ job = 'stuck', queue = 'open', count = 2 }} }}]
        {TWO_CPUS}"
    ));
    check(&report, "root.closed", json!({ "jobs": 0 }));
    check(&report, "root.open", json!({ "jobs": 1, "tasks.succeeded": 2, "usage.cpu": 1 }));
}

#[test]
fn a_gang_waits_for_a_rack_and_its_start_slips_with_a_lost_node() {
    // Each rack has one free node. The gang is promised rack x at 60 s, and then rack y at 120 s.
    let client = with_scenario(
        "node = [{ name = 'x', count = 2, cpu = 1, labels.rack = 'x' }, { count = 2, cpu = 1, labels.rack = 'y' }]
        job = [
            { memory = 0, selector.rack = 'x', runs_for = '1m', time_limit = '1m' },
            { memory = 0, selector.rack = 'y', runs_for = '2m', time_limit = '2m' },
            { at = '1s', memory = 0, count = 2, gang = true, within = 'rack', runs_for = '1m' },
        ]
        change = [{ at = '30s', lose = 'x2' }]",
    );
    check(&client.json("simulate s.toml"), "root", json!({ "waiting.longest_s": 119, "slips": 1 }));
    assert!(client.ok("simulate s.toml").ends_with("1 reserved start slipped.\n"));
}

#[test]
fn retries_avoid_a_node_on_which_tasks_fail() {
    let nodes = "node = [{ cpu = 1, fails_after = '1s' }, { count = 2, cpu = 1 }]";
    let sweep =
        |keys: &str| simulate(&format!("{nodes}\n[[job]]\ncount = 40\nmemory = 0\nruns_for = '10s'\n{keys}"));
    assert!(sweep("")["queues"][0]["tasks"]["failed"].as_u64() > Some(0));
    check(&sweep("retries = 3"), "root", json!({ "tasks.succeeded": 40 }));
    check(&sweep("retries = 3\nfails = true"), "root", json!({ "tasks.failed": 40, "waiting.count": 160 }));
}

#[test]
fn a_pool_stops_ordering_machines_that_are_too_small() {
    let with_memory = |memory: &str| {
        simulate(&format!(
            "until = '30m'
            pool.default = {{ provider = 'p', max_nodes = 1, idle_timeout = '1m', node = {{ cpu = 1, memory = '16Gi' }} }}
            delivered.default = {{ cpu = 1, memory = '{memory}' }}
            job = [{{ memory = '16Gi', runs_for = '1m' }}]"
        ))
    };
    check(&with_memory("16Gi"), "root", json!({ "tasks.succeeded": 1 }));
    let report = with_memory("15Gi");
    check(&report, "root", json!({ "tasks.waiting": 1 }));
    assert_eq!(report["nodes_ordered"], 1);
    assert!(report["warnings"][0].as_str().unwrap().contains("memory=15Gi"), "{report}");
}

#[test]
fn what_can_never_run_or_never_happens_is_warned_of() {
    let client = with_scenario(&format!("until = '1m'\n{TWO_CPUS}[[job]]\ncpu = 3\n[[job]]\nat = '1m'"));
    let output = client.output("simulate s.toml --plot p.svg");
    output
        .says(&[
            "line 5: the job waits: no node is large enough",
            "no node is large enough",
            "line 7: its `at` is not before `until`",
        ])
        .ok();
}

#[test]
fn a_file_from_windows_means_the_same() {
    let plain = format!("{TWO_CPUS}[[job]]\ncount = 3\nruns_for = '1m'\n");
    let saved = plain.replace('\n', "\r\n").replace("runs_for", "Runs-For").replace("[job]", "[JOB]");
    assert_eq!(simulate(&format!("\u{feff}{saved}")), simulate(&plain));
}

#[test]
fn a_mistake_is_refused_with_its_line() {
    let many_changes = format!("[[job]]\n{}", "[[change]]\n".repeat(257));
    let cases = [
        ("[[job]]\nrun_for = '1m'", ":5: unknown key `run_for`; the nearest known key is `runs_for`"),
        ("[[job]]\nruns_for = 60", ":5: `runs_for`: \"60\" is not a duration"),
        ("[[job]]\nruns_for = ['2m', '1m']", ":5: `runs_for` must be a duration, or the least and the most"),
        ("[[job]]\nevery = '0s'", ":5: `every` must be at least 1ms"),
        ("[[job]]\nat = '1500us'", ":5: `at` is finer than 1ms"),
        ("[[job]]\nevery = '1m'", ":4: the job repeats for ever"),
        ("[[job]]\ntimes = 2", ":4: `times` needs `every`"),
        ("[[job]]\n[[job]]\nat = '5m'\nqueue = 'nope'", ":5: at 5m: there is no queue root.nope"),
        (
            "[[job]]\n[[change]]\nat = '1s'\nlose = 'n2'",
            ":7: there is no node named \"n2\"; the nearest is \"n1\"",
        ),
        ("[[job]]\n[[change]]\nat = '1s'", ":5: the change does nothing"),
        ("[[job]]\n[[node]]\nname = 'n1'\ncpu = 1", ":5: two nodes are named n1"),
        ("[[job]]\n[[node]]\ncount = 2", ":5: the node has nothing"),
        ("[[job]]\nfails = true", ":4: `fails` needs `runs_for`"),
        ("[[job]]\n[delivered.default]\ncpu = 1", ":5: there is no pool default with a `provider`"),
        ("[[job]]\n[[change]]\nat = '1s'\nupdate.priority = 1", ":7: the update has no `job`"),
        ("[[job]]\n[[change]]\nat = '1s'\nupdate.job = 'job'", ":7: there is nothing to change"),
        ("[[job]]\n[queues.a]", ":5: `queues` is the path of a queue file"),
        ("", ": there is no job"),
        ("[[job]]\n[[node]]\ncount = 100_000\ncpu = 1", ":5: the scenario passes the limit of 100000 nodes"),
        (
            "[[job]]\nevery = '1s'\ntimes = 9223372036854775807",
            ":4: the scenario passes the limit of 1000000 jobs",
        ),
        (
            "[[job]]\ncount = 6_000_000\nruns_for = '1s'\nevery = '1s'\ntimes = 2",
            "limit of 10000000 tasks started",
        ),
        (&many_changes, ":261: the scenario passes the limit of 256 changes"),
        ("[[job]]\ncount = 100\nruns_for = '300d'", ": the scenario has not come to rest after ten years"),
    ];
    let client = Client::new();
    for (rest, cause) in cases {
        client.home.write("s.toml", &format!("{TWO_CPUS}{rest}"));
        client.output("simulate s.toml").refused(&["s.toml", cause]);
    }
    client.home.write("s.toml", &format!("{TWO_CPUS}[[job]]"));
    client.output("simulate s.toml --resource gpu").refused(&["no node in s.toml has any gpu"]);
    client.output("simulate s.toml --plot s.toml").refused(&["must end in .svg"]);
    client.output("simulate s.toml --plot no/p.svg").exits(1).says(&["cannot write no/p.svg"]);
}

#[test]
fn a_title_stays_text_in_the_plot() {
    let client = with_scenario(&format!("title = \"<script>&\\uFFFF\"\n{TWO_CPUS}[[job]]"));
    client.ok("simulate s.toml --plot p.svg");
    let svg = fs::read_to_string(client.home.path("p.svg")).unwrap();
    assert!(svg.contains("&lt;script&gt;&amp;\u{fffd}") && !svg.contains("<script"), "{svg}");
}

#[test]
fn a_plot_of_many_queues_shows_the_busiest() {
    let jobs = (1..=20).map(|n| format!("[[job]]\nuser = 'u{n}'\ncount = {n}\n"));
    let cluster = "placement = { rule = 'user', create = true }\nnode = { cpu = 999, memory = '1Ti' }\n";
    let client = with_scenario(&(cluster.to_owned() + &String::from_iter(jobs)));
    client.output("simulate s.toml --plot p.svg").says(&["the 16 busiest of 20 queues"]).ok();
    let svg = fs::read_to_string(client.home.path("p.svg")).unwrap();
    assert!(svg.contains("\nu5\n") && !svg.contains("\nu4\n"), "{svg}");
}

#[test]
fn the_manual_has_the_plots_and_the_tables_that_the_command_gives() {
    for name in ["lending", "month"] {
        let client = Client::new();
        let [scenario, plot] = [format!("config/scenarios/{name}.toml"), format!("docs/{name}.svg")];
        let table = client.call("simulate --plot p.svg").args([shipped(&scenario)]).output().ok();
        let [drawn, kept] = [client.home.path("p.svg"), shipped(&plot).into()].map(fs::read_to_string);
        let remedy = format!("allot simulate {scenario} --plot {plot}");
        assert!(drawn.unwrap() == kept.unwrap(), "{plot} is out of date; run `{remedy}`");
        assert!(fs::read_to_string(shipped("docs/simulation.md")).unwrap().contains(&table), "{table}");
    }
}

#[test]
fn the_small_examples_do_what_their_comments_say() {
    assert_eq!(fs::read_dir(shipped("config/scenarios")).unwrap().count(), 4, "each example needs a test");

    // In 30 minutes Ana runs 28 tasks for 6 and loses 4 after 4, and Bo runs 12 for 5. Batch has the rest.
    let lending = example("lending.toml");
    check(&lending, "root.batch", json!({ "preemptions": 16, "lost_cpu_s": 16 * 300, "usage.cpu": 11.867 }));
    check(&lending, "root.users.ana", json!({ "preemptions": 4, "lost_cpu_s": 4 * 240, "usage.cpu": 6.133 }));
    check(&lending, "root.users.bo", json!({ "short_s": 60, "waiting.longest_s": 360, "usage.cpu": 2 }));

    // Two tasks die at 2m40s. They start again at 5m40s and die with two of the oldest at 10m40s.
    let lost = 2 * 160 + 2 * 300 + 2 * 640;
    check(&example("within-a-queue.toml"), "root.team", json!({ "preemptions": 6, "lost_cpu_s": lost }));
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn the_busy_day_example_does_what_its_comments_say() {
    // 16,000 CPUs, less 3,200 for two hours.
    let day = example("busy-day.toml");
    assert_eq!(day["capacity"]["cpu"], 15_733.333);
    check(&day, "root.analytics", json!({ "jobs": 24, "tasks.succeeded": 24 * 600 }));
    check(&day, "root.research", json!({ "jobs": 16, "tasks.succeeded": 16 * 800 }));
}
