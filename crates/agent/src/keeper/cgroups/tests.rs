use super::discover::locate;
use super::*;

fn paths(memberships: &str, mounts: &str) -> Vec<(Vec<&'static str>, PathBuf)> {
    locate(memberships, mounts).into_iter().map(|it| (it.controllers, it.path)).collect()
}

#[test]
fn own_cgroups_are_found_on_a_host_and_in_a_container() {
    let unified = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate";
    assert_eq!(
        paths("0::/system.slice/a.service", unified),
        [(vec![], "/sys/fs/cgroup/system.slice/a.service".into())]
    );
    // This cgroup is outside the namespace's root, so it cannot be reached through this mount.
    assert_eq!(paths("0::/../other", unified), []);

    let memberships =
        "5:cpu,cpuacct:/docker/c1\n4:memory:/docker/c1/agent\n3:pids:/\n1:name=systemd:/docker/c1";
    let mounts = "1 0 0:1 /docker/c1 /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                  2 0 0:2 /docker/c1 /sys/fs/cgroup/cpu,cpuacct rw master:3 - cgroup cgroup rw,cpuacct,cpu\n\
                  3 0 0:3 /docker/c1 /sys/fs/cgroup/systemd rw - cgroup cgroup rw,name=systemd";
    let expected = [
        (vec!["cpu", "cpuacct"], "/sys/fs/cgroup/cpu,cpuacct".into()),
        (vec!["memory"], "/sys/fs/cgroup/memory/agent".into()),
    ];
    assert_eq!(paths(memberships, mounts), expected);
}

#[test]
fn weights_stay_within_what_the_kernel_takes() {
    let weight = |version, millicores| {
        let base = Hierarchy { version, path: PathBuf::new(), controllers: vec!["cpu"] };
        settings(&base, &Limits { memory: 1, millicores, processes: 1 })[0].1
    };
    assert_eq!([0, 1000, u64::MAX].map(|cpu| weight(Version::One, cpu)), [2, 1024, 262_144]);
    assert_eq!([0, 1000, u64::MAX].map(|cpu| weight(Version::Two, cpu)), [1, 100, 10_000]);
}

#[test]
fn unenforced_limits_are_named_and_a_dead_keepers_cgroups_are_removed() {
    let own = tempfile::tempdir().unwrap();
    let keeper = Status::of(std::process::id() as i32).unwrap().process;
    let dead = own.path().join(format!("allot-{}-1/task-1", keeper.pid));
    let foreign = own.path().join("allot-other");
    [&dead, &foreign].into_iter().try_for_each(fs::create_dir_all).unwrap();
    let hierarchy =
        |path: PathBuf, controller| Hierarchy { version: Version::One, path, controllers: vec![controller] };

    let found = vec![hierarchy(own.path().into(), "cpu"), hierarchy(own.path().join("missing"), "memory")];
    let Unenforced { limits, why } = Cgroups::beneath(Ok(found), keeper).unenforced.clone().unwrap();
    assert_eq!(limits, ["memory", "processes"]);
    assert!(why.starts_with("cannot make a cgroup in"), "{why}");
    assert_eq!(Vec::from_iter(subdirectories(own.path())), [foreign]);
}

#[test]
fn the_cgroups_of_a_live_keeper_that_cannot_be_seen_stay() {
    let own = tempfile::tempdir().unwrap();
    let found = vec![Hierarchy { version: Version::One, path: own.path().into(), controllers: vec!["cpu"] }];
    let unseen = Process { pid: std::process::id() as i32, started: 1 };
    let _cgroups = Cgroups::beneath(Ok(found), unseen);

    remove_abandoned(own.path());
    assert_eq!(subdirectories(own.path()).count(), 1);
}

#[test]
fn only_an_attempt_that_met_its_own_limit_is_blamed_for_an_oom_kill() {
    let verdict = |version, files: &[(&str, &str)]| {
        let own = tempfile::tempdir().unwrap();
        let cgroup = own.path().join(Tag(1).cgroup());
        fs::create_dir(&cgroup).unwrap();
        for (name, text) in files {
            fs::write(cgroup.join(name), text).unwrap();
        }
        let base = Hierarchy { version, path: own.path().into(), controllers: vec!["memory"] };
        Watches::default().check(&base, Tag(1))
    };
    let v2 = |events: &str| verdict(Version::Two, &[("memory.events", events)]);
    assert_eq!(v2("max 9\noom 1\noom_kill 0\n"), None);
    assert_eq!(v2("max 9\noom 1\noom_kill 1\n"), Some(OomKill::OverLimit));
    assert_eq!(v2("max 9\noom 0\noom_kill 1\n"), Some(OomKill::NodeOutOfMemory));
    let v1 = |peak: &str| {
        let killed = ("memory.oom_control", "oom_kill_disable 0\noom_kill 1\n");
        verdict(
            Version::One,
            &[killed, ("memory.limit_in_bytes", "67108864"), ("memory.max_usage_in_bytes", peak)],
        )
    };
    assert_eq!(v1("67092480"), Some(OomKill::OverLimit));
    assert_eq!(v1("60000000"), Some(OomKill::NodeOutOfMemory));
}
