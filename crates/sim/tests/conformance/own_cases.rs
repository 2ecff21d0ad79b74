//! Tiny cases, with figures worked out from the rules, that test the runner itself.

use crate::verdict::{Verdict, run_file};

/// A node of six units. `left` uses all six, one for its master. `right` wants four and is guaranteed two.
const BORROWED: &str = r#"
    scheduler = "capacity"
    nodes = [{ name = "n", size = [6] }]
    queues = [{ path = "root.left", min = [4] }, { path = "root.right", min = [2] }]
    apps = [
      { id = "l", queue = "root.left", size = [1], running = { n = 6 }, masters = { n = 1 } },
      { id = "r", queue = "root.right", size = [1], pending = 4 },
    ]"#;

fn case(id: &str, body: &str, measure: &str, values: &str) -> String {
    format!("[[case]]\nid = {id:?}\n{body}\nexpect = [{{ measure = {measure:?}, values = {values} }}]\n")
}

fn lines(file: String) -> Vec<String> {
    run_file("own.toml", Ok(file)).iter().map(|(id, verdict)| format!("{id}: {verdict}")).collect()
}

/// Checks that the case agrees with the values `right`, and runs but differs with the values `wrong`.
#[track_caller]
fn check_measure(body: &str, measure: &str, right: &str, wrong: &str) {
    let lines = lines(case("right", body, measure, right) + &case("wrong", body, measure, wrong));
    assert_eq!(lines[0], "right: agrees");
    assert!(lines[1].starts_with(&format!("wrong: differs in {measure}: expected ")), "{}", lines[1]);
}

#[test]
fn a_tag_excuses_only_a_case_that_differs_and_only_if_it_is_no_instruction() {
    let tagged = |id, tags, lost| {
        case(id, &format!("quirks = {tags}\n{BORROWED}"), "victims", &format!("{{ l = {lost} }}"))
    };
    let file = [
        tagged("same", r#"["dead-zone"]"#, 2),
        tagged("other", r#"["round-cap", "dead-zone"]"#, 0),
        tagged("instructed", r#"["round-cap", "idle-room"]"#, 0),
    ];
    let differs = "instructed: differs in victims: expected { l = 0 }, got { l = 2 }";
    assert_eq!(lines(file.concat()), ["same: agrees", "other: excused (dead-zone)", differs]);
}

#[test]
fn a_bad_case_hides_no_other_and_is_never_excused() {
    let file = [
        case("key", &format!("quirks = ['rounding']\nconfig.speed = 1\n{BORROWED}"), "victims", "{ l = 2 }"),
        case("node", &BORROWED.replace("{ n = 6 }", "{ m = 6 }"), "victims", "{ l = 2 }"),
        case("app", BORROWED, "victims", "{ nobody = 0 }"),
        case("good", BORROWED, "victims", "{ l = 2 }"),
    ];
    let lines = lines(file.concat());
    for (line, cause) in lines.iter().zip(["`speed`", "no node m", "nobody"]) {
        assert!(line.contains(": differs since it cannot be run") && line.contains(cause), "{line}");
    }
    assert_eq!(lines[3], "good: agrees");
    assert!(matches!(&run_file("x.toml", Ok("[[case".into()))[..], [(_, Verdict::Differs(_))]));
}

#[test]
fn each_measure_of_apps_tells_right_from_wrong() {
    check_measure(BORROWED, "running", "{ l = 4, r = 2 }", "{ l = 4, r = 4 }");
    check_measure(BORROWED, "running_on", "{ r = { n = 2 } }", "{ r = { n = 1 } }");
    check_measure(BORROWED, "starved", "['r']", "[]");
    let both_wait = BORROWED.replace("masters", "pending = 1, masters");
    check_measure(&both_wait, "order", "['root.right', 'root.left']", "['root.left', 'root.right']");
}

#[test]
fn each_measure_of_queues_tells_right_from_wrong() {
    let body = r#"
        scheduler = "fair"
        nodes = [{ name = "n", size = [80000000, 10] }]
        queues = [
          { path = "root.busy", weight = 3, min = [10, 0], fair_timeout_s = 7, fair_threshold = 0.25 },
          { path = "root.also", min = [30, 0], min_timeout_s = 2 },
          { path = "root.idle", weight = 4 },
        ]
        apps = [
          { id = "a", queue = "root.busy.made", size = [1, 1], pending = 80000000 },
          { id = "b", queue = "root.also", size = [1, 1], pending = 80000000 },
        ]"#;
    let check_measure = |measure, queue, right, wrong| {
        check_measure(
            body,
            measure,
            &format!("{{ 'root.{queue}' = {right} }}"),
            &format!("{{ 'root.{queue}' = {wrong} }}"),
        )
    };
    check_measure("share", "busy", "[60000000, 7.5]", "[60000001]");
    check_measure("share_fraction", "also", "[0.25]", "[0.125]");
    check_measure("steady_fraction", "also", "[0.125, 0.125]", "[0.25]");
    check_measure("balanced_share", "also", "[60000000]", "[20000000]");
    check_measure("min_timeout_s", "also", "2", "'never'");
    check_measure("min_timeout_s", "busy", "'never'", "30");
    check_measure("fair_timeout_s", "busy.made", "7", "0");
    check_measure("fair_threshold", "busy.made", "0.25", "0.5");
}

#[test]
fn idle_resources_stay_unused_only_where_the_case_says_so() {
    // `r` wants only the two idle units, and `l` uses two more than it is guaranteed.
    let roomy = BORROWED.replace("size = [6]", "size = [8]").replace("pending = 4", "pending = 2");
    check_measure(&roomy, "victims", "{ l = 0 }", "{ l = 2 }");
    check_measure(&format!("quirks = ['idle-room']\n{roomy}"), "victims", "{ l = 2 }", "{ l = 0 }");
    check_measure(&roomy, "settled_victims", "{ l = 2 }", "{ l = 0 }");
}

#[test]
fn a_starting_state_may_pass_a_cap_and_overfill_a_node() {
    let body = BORROWED.replace("size = [6]", "size = [5]").replace("min = [4]", "max = [3]");
    check_measure(&body, "running", "{ l = 3, r = 2 }", "{ l = 6 }");
}

#[test]
fn a_partition_is_shared_on_its_own() {
    let body = r#"
        scheduler = "capacity"
        nodes = [{ name = "n", size = [4] }, { name = "g", size = [4], partition = "gpu" }]
        queues = [
          { path = "root.left", min = [4], partitions.gpu.min = [1] },
          { path = "root.right", max = [0], partitions.gpu.min = [3] },
        ]
        apps = [
          { id = "l", queue = "root.left", size = [1], running = { n = 2, g = 4 }, borrowed = { g = 4 } },
          { id = "r", queue = "root.right", size = [1], ask = [3], pending = 2, partition = "gpu" },
        ]"#;
    check_measure(body, "running_on", "{ l = { n = 2, g = 1 }, r = { n = 0, g = 1 } }", "{ r = { g = 0 } }");
}
