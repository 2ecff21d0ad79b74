use crate::{format_bounds, import, refusal};

/// One property to a line, from `KEY=VALUE` lines.
fn file(properties: &str) -> String {
    let property = |line: &str| {
        let (name, value) = line.trim_start().split_once('=').unwrap();
        format!("<property><name>yarn.scheduler.capacity.{name}</name><value>{value}</value></property>\n")
    };
    format!("<configuration>{}</configuration>", properties.lines().map(property).collect::<String>())
}

#[test]
fn percentages_multiply_down_the_tree() {
    let imported = import(&file(
        "root.queues=prod, dev
        root.prod.capacity=60
        root.prod.maximum-capacity=80
        root.prod.queues=etl,web
        root.prod.disable_preemption=true
        root.prod.etl.capacity=25
        root.prod.etl.maximum-capacity=50
        root.prod.etl.user-limit-factor=2
        root.prod.web.capacity=75
        root.prod.web.disable_preemption=false
        root.prod.web.user-limit-factor=-1
        root.dev.capacity=30
        root.dev.state=STOPPED
        root.old.capacity=5
        root.dev.minimum-user-limit-percent=25",
    ));
    let etl = imported.queue("prod.etl");
    assert_eq!(
        [&etl.unqualified.guaranteed, &etl.unqualified.max, &etl.user_max].map(format_bounds),
        ["cpu=15%,memory=15%", "cpu=40%,memory=40%", "cpu=30%,memory=30%"]
    );
    assert_eq!((etl.weight.as_f64(), etl.order.as_str()), (25.0, "fifo"));
    assert_eq!(
        ["prod", "prod.etl", "prod.web"].map(|path| imported.queue(path).preemption.preemptable),
        [true, false, true]
    );
    assert_eq!(
        ["prod.web", "dev"].map(|path| format_bounds(&imported.queue(path).user_max)),
        ["", "cpu=30%,memory=30%"]
    );
    assert_eq!(imported.queue("dev").submit.as_ref().unwrap().0, []);
    for (line, words) in
        [(1, "add up to 90.0"), (13, "stopped"), (14, "no `queues` list has root.old"), (15, "left out")]
    {
        imported.remarks(line, words);
    }
    assert_eq!(
        imported.rules(),
        ["requested lenient=true", "requested parent=root.prod lenient=true", "requested"]
    );
}

#[test]
fn amounts_and_weights_are_shares_too() {
    let imported = import(&file(
        "root.queues=a,b
        root.a.capacity=[memory=30720,vcores=12,yarn.io/gpu=2]
        root.b.capacity=[memory=10Gi,vcores=4]
        root.a.queues=fixed,half,x,y
        root.a.fixed.capacity=[memory=10240,vcores=4]
        root.a.half.capacity=50
        root.a.x.capacity=3w
        root.a.y.capacity=[memory=1w,vcores=1w]",
    ));
    let guarantees =
        ["a", "a.half", "a.x", "a.y"].map(|path| format_bounds(&imported.queue(path).unqualified.guaranteed));
    assert_eq!(
        guarantees,
        ["cpu=12,memory=30Gi,gpu=2", "cpu=4,memory=10Gi", "cpu=3,memory=7680Mi", "cpu=1,memory=2560Mi"]
    );
    assert_eq!(["a", "b"].map(|path| imported.queue(path).weight.as_f64()), [75.0, 25.0]);
    assert_eq!(imported.queue("a").preemption.guarantee_timeout.to_string(), "never");
    assert!(refusal(&file("root.queues=a\nroot.a.capacity=lots")).starts_with("line 2: `root.a.capacity`"));
}

#[test]
fn node_labels_are_pools_that_only_some_queues_may_use() {
    let imported = import(&file(
        "root.queues=default,ml
        root.default.capacity=90
        root.default.maximum-capacity=95
        root.ml.capacity=10
        root.ml.accessible-node-labels=gpu
        root.ml.accessible-node-labels.gpu.capacity=80
        root.ml.default-node-label-expression=gpu",
    ));
    let bounds = |queue, pool| {
        let bounds = imported.queue(queue).bounds_in(pool);
        [bounds.guaranteed, bounds.max].each_ref().map(format_bounds)
    };
    assert_eq!(bounds("default", "default"), ["cpu=90%,memory=90%", "cpu=95%,memory=95%"]);
    assert_eq!(bounds("default", "gpu"), ["", "cpu=0"]);
    assert_eq!(bounds("ml", "gpu"), ["cpu=80%,memory=80%", ""]);
    assert_eq!(bounds("ml", "default"), ["", "cpu=0"]);
    imported.remarks(5, "--pool gpu");
}

#[test]
fn mappings_become_rules() {
    let tree = "root.queues=default,etl,users
        root.users.auto-create-child-queue.enabled=true
        root.users.capacity=50
        root.users.leaf-queue-template.capacity=10";
    let imported = import(&file(&format!(
        "queue-mappings=u:a:etl,u:b:default,u:c:etl,g:ml:etl,u:d:etl,u:e:nowhere,u:%user:users.%user\n{tree}"
    )));
    let expected = [
        "requested",
        "fixed queue=root.etl only=[a, c]",
        "fixed queue=root.default only=[b]",
        "fixed queue=root.etl only=[@ml]",
        "fixed queue=root.etl only=[d]",
        "user parent=root.users create=true",
        "fixed queue=root.default",
    ];
    assert_eq!(imported.rules(), expected);
    imported.remarks(1, "no queue root.nowhere");
    assert_eq!(format_bounds(&imported.template("users").unqualified.guaranteed), "cpu=5%,memory=5%");

    let json = r#"{"rules":[{"type":"group","matches":"ml","policy":"user","parentQueue":"root.users"}]}"#;
    let imported = import(&file(&format!(
        "mapping-rule-format=json\nmapping-rule-json={json}\nqueue-mappings-override.enable=true\n{tree}"
    )));
    assert_eq!(imported.rules()[..2], ["user parent=root.users create=true only=[@ml]", "requested"]);
}

#[test]
fn lifetimes_become_time_limits_of_the_leaves() {
    let imported = import(&file(
        "root.queues=plain,short,free,users
        root.maximum-application-lifetime=7200
        root.default-application-lifetime=3600
        root.plain.maximum-application-lifetime=-1
        root.short.maximum-application-lifetime=60
        root.free.maximum-application-lifetime=0
        root.users.auto-create-child-queue.enabled=true
        root.users.leaf-queue-template.default-application-lifetime=600",
    ));
    let limits = |queue: &str| {
        let table = imported.0.text.split("[queue.").find(|table| table.starts_with(&format!("\"{queue}\"")));
        Vec::from_iter(table.unwrap().lines().filter(|line| line.contains("time_limit")))
            .join(", ")
            .replace('"', "")
    };
    assert_eq!(
        ["root", "root.plain", "root.short", "root.free", "root.users"].map(limits),
        [
            "",
            "default_time_limit = 1h, max_time_limit = 2h",
            "default_time_limit = 1m, max_time_limit = 1m",
            "",
            "template.default_time_limit = 10m, template.max_time_limit = 2h",
        ]
    );
    imported.remarks(2, "from each task's start");
    let too_long =
        "root.queues=a\nroot.maximum-application-lifetime=5\nroot.a.default-application-lifetime=6";
    assert!(refusal(&file(too_long)).contains("longer than the maximum of 5 seconds"));
}
