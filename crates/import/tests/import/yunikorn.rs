use crate::{format_bounds, import};

pub const FILE: &str = r#"partitions:
- name: default
  placementrules:
  - {name: provided}
  - {name: tag, value: namespace, create: true, parent: {name: fixed, value: root.Teams}, filter: {type: deny, groups: [guests]}}
  - {name: user, filter: {users: ["^a.*"]}}
  queues:
  - name: root
    adminacl: " ops"
    limits:
    - {users: ["*"], maxapplications: 4, maxresources: {vcore: 2}}
    - {users: [ana], maxapplications: 8, maxresources: {vcore: 9}}
    childtemplate: {maxapplications: 2}
    properties: {application.sort.policy: fair, preemption.delay: 1m30s}
    queues:
    - name: teams
      parent: true
      submitacl: "*"
      resources: {guaranteed: &size {memory: 10G, vcore: 500m}, max: {<<: *size, vcore: 8, nvidia.com/gpu: 0, pods: 9}}
    - name: batch
      submitacl: ana ml
      resources: {guaranteed: {memory: 3001, vcore: 1500m}}
      properties: {preemption.policy: disabled, priority.offset: "5", application.sort.policy: fifo}
"#;

#[test]
fn queues_limits_and_rules_are_carried_over() {
    let imported = import(FILE);
    let root = imported.queue("root");
    let teams = imported.queue("teams");
    let batch = imported.queue("batch");
    assert_eq!(
        [&teams.unqualified.guaranteed, &teams.unqualified.max, &root.user_max].map(format_bounds),
        ["cpu=0.5,memory=10G", "cpu=8,memory=10G,gpu=0", "cpu=2"]
    );
    assert_eq!([teams, batch].map(|queue| queue.weight.as_f64()), [0.5, 1.5]);
    assert_eq!(
        (
            batch.order.as_str(),
            batch.preemption.preemptable,
            &*batch.preemption.guarantee_timeout.to_string()
        ),
        ("fifo", false, "1m 30s")
    );
    let made = imported.template("teams");
    assert_eq!(
        (made.order.as_str(), made.max_running_jobs, root.user_max_running_jobs),
        ("fair", Some(2), Some(4))
    );
    imported.has("submit = []\nadmin = [\"@ops\"]");
    imported.has("submit = [\"@ml\", \"ana\"]");
    imported.has("[user.ana]\nmax_running_jobs = 8\n\n[pool.default]\npacking = \"spread\"");
    assert_eq!(
        imported.rules(),
        ["requested lenient=true", "namespace parent=root.teams create=true except=[@guests]"]
    );
    for (line, words) in [
        (6, "pattern"),
        (12, "`maxresources` of \"ana\""),
        (19, "`pods` is left out"),
        (22, "3001 bytes"),
        (23, "`priority.offset`"),
    ] {
        imported.remarks(line, words);
    }
    assert_eq!(imported.0.remarks.len(), 5, "{:#?}", imported.0.remarks);
}

#[test]
fn in_a_config_map_lines_are_those_of_the_whole_file() {
    let indented: String = FILE.lines().map(|line| format!("    {line}\n")).collect();
    let wrapped = import(&format!(
        "---\napiVersion: v1\nkind: ConfigMap\ndata:\n  log.level: INFO\n  queues.yaml: |\n{indented}"
    ));
    assert_eq!(wrapped.0.text, import(FILE).0.text);
    wrapped.remarks(5, "`log.level` is left out");
    wrapped.remarks(6 + 19, "`pods`");
}
