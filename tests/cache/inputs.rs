//! A task sees the right bytes under the names that its job chose.

use std::collections::BTreeSet;

use super::{MIB, UPLOADED, checksum, random_file, submit, times, with_script};
use crate::harness::{Cluster, shipped};

const TWO_JARS: &str = "run --file a/job.jar#foo.jar --file b/job.jar#bar.jar";
/// The archives in `samples` contain the same tree, packed by `zip -ry` and by `tar` and `zstd`.
const MAKE_TREE: &str = r"mkdir -p tree/bin tree/empty; cd tree; printf '#!/bin/sh\necho hello\n' > bin/hello
    chmod +x bin/hello; ln -s bin/hello link; echo accents > 'é #1.txt'";

#[test]
fn two_files_of_one_name_reach_a_task_under_two() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh("mkdir a b; echo first > a/job.jar; echo second > b/job.jar");
    let line = format!("{TWO_JARS} --file a/job.jar#lib/again.jar --file b/job.jar");
    let printed = with_script(&cluster, &line, "cat foo.jar bar.jar lib/again.jar job.jar");
    assert_eq!(printed, "first\nsecond\nfirst\nsecond\n");
    assert_eq!(cluster.list("cache ls").len(), 2);
}

#[test]
#[ignore = "needs a JDK"]
fn two_real_jars_of_one_name_share_a_class_path() {
    let cluster = Cluster::with_cpus(1);
    let main = "class Main { public static void main(String[] a) { System.out.println(Other.word()); } }";
    cluster.home.write("Main.java", main);
    cluster.home.write("Other.java", r#"class Other { static String word() { return "both"; } }"#);
    cluster.home.sh("mkdir a b; javac *.java; jar cf a/job.jar Main.class; jar cf b/job.jar Other.class");
    assert_eq!(cluster.ok(&format!("{TWO_JARS} -- java -cp foo.jar:bar.jar Main")), "both\n");
    let unpacked = "run --archive a/job.jar#foo --archive b/job.jar#bar -- java -cp foo:bar Main";
    assert_eq!(cluster.ok(unpacked), "both\n");
}

#[test]
fn a_second_submission_sends_nothing() {
    let cluster = Cluster::start(1, "");
    let size = 2 * MIB + 1;
    random_file(&cluster, "big", size);
    let first = cluster.output("submit --file big --file big#again -- true").exits(0);
    assert_eq!(first.stdout, "1\n");
    assert_eq!(cluster.metric("s1", UPLOADED), size as f64);

    cluster.home.sh("cp big copy");
    cluster.ok("submit --file copy -- true");
    let series = ["uploaded_bytes", "saved_bytes", "hits", "misses"];
    let counts = series.map(|name| cluster.metric("s1", &format!("allot_cache_{name}_total")) as u64);
    assert_eq!(counts, [size, size, 1, 1]);
}

#[test]
fn a_folder_is_the_same_blob_until_its_contents_or_times_change() {
    let cluster = Cluster::start(1, "");
    cluster.home.sh(MAKE_TREE);
    cluster.ok("submit --file tree -- true");
    let sent = cluster.metric("s1", UPLOADED);
    cluster.home.sh("cp -a tree copy");
    cluster.ok("submit --file copy/ -- true");
    assert_eq!(cluster.metric("s1", UPLOADED), sent);
    cluster.home.touch("copy/new");
    cluster.ok("submit --file copy -- true");
    assert_eq!(cluster.list("cache ls").len(), 2);
    cluster.home.sh("touch -d 2001-01-01 copy/bin/hello");
    cluster.ok("submit --file copy -- true");
    assert_eq!(cluster.list("cache ls").len(), 3);
}

#[test]
fn two_hundred_tasks_on_two_nodes_download_and_unpack_once_on_each() {
    let cluster = Cluster::start(1, "").with_agents(2, 4);
    let file = random_file(&cluster, "file", MIB + 1);
    cluster.home.sh("echo packed > inner; tar cf env.tar inner");
    let archive = checksum(&cluster, "env.tar");
    let job =
        submit(&cluster, "--count 200 --file file --archive env.tar#env", "test -s file -a -s env/inner");
    cluster.wait(job);

    let nodes: BTreeSet<_> = cluster.tasks(job).iter().map(|task| task["node"].to_string()).collect();
    assert_eq!(nodes.len(), 2);
    for node in ["n1", "n2"] {
        let actions = [("downloaded", &file), ("downloaded", &archive), ("unpacked", &archive)];
        assert_eq!(actions.map(|(did, sum)| times(&cluster, node, did, sum)), [1, 1, 1], "{node}");
    }
}

#[test]
fn a_task_that_writes_to_its_files_damages_nothing() {
    let cluster = Cluster::with_cpus(1);
    let line = "run --file file --file folder";
    let scribble = "for f in file folder/inner; do chmod u+w $f; echo dirty >> $f; done
        chmod u+w folder/; touch folder/extra; rm -f folder/inner; true";
    // Small files are copied, and large files are mounted where that is allowed.
    for padding in ["0", "9M"] {
        cluster.home.sh(&format!(
            "mkdir -p folder; (head -c {padding} /dev/zero; echo; echo clean) | tee file > folder/inner"
        ));
        let look = "tail -qn 1 file folder/inner; ls folder/";
        // The check is also made within one task, since the agent would replace a damaged copy before the
        // next task.
        let beside = format!(
            "set +e; {scribble}; tail -qn 1 $ALLOT_TASK_DIR/../../../cache/*/file | grep -ac dirty; true"
        );
        assert_eq!(with_script(&cluster, line, &beside), "0\n");
        assert_eq!(with_script(&cluster, line, look), "clean\nclean\ninner\n");
    }
}

#[test]
fn a_folder_and_every_kind_of_archive_arrive_whole() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh(MAKE_TREE);
    cluster.home.sh("tar cf tree.tar -C tree .; tar czf tree.tar.gz -C tree .");
    let samples =
        ["tree.zip", "tree.tar.zst#zst"].map(|name| shipped(&format!("tests/cache/samples/{name}")));
    let script = "for tree in tree tree.tar tree.tar.gz tree.zip zst; do
        test -d $tree/empty -a -L $tree/link -a ! -x \"$tree/é #1.txt\"; $tree/link; cat \"$tree/é #1.txt\"
    done";
    let run = cluster.call("run --file tree --archive tree.tar --archive tree.tar.gz");
    let run = run.args(samples.iter().flat_map(|path| ["--archive", path])).args(["--", "sh", "-ec", script]);
    assert_eq!(run.output().ok(), "hello\naccents\n".repeat(5));
}

#[test]
fn odd_names_and_empty_files_and_folders_arrive() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh("echo 1 > 'my café.txt'; echo 2 > 'c#'; echo 3 > 'a#b'; : > nothing; mkdir hollow");
    let files = ["my café.txt", "c#", "a#b", "a#b#ü/no #2", "nothing", "hollow"];
    let script = "cat 'my café.txt' 'c#' 'a#b' 'ü/no #2' nothing; ls -A hollow/";
    let run = cluster.call("run").args(files.iter().flat_map(|file| ["--file", file]));
    assert_eq!(run.args(["--", "sh", "-ec", script]).output().ok(), "1\n2\n3\n3\n");
}

#[test]
fn a_program_runs_by_its_executable_bit_or_by_its_checksum() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh(r"printf '#!/bin/sh\necho ran\n' > plain; cp plain tool; chmod +x tool");
    assert_eq!(with_script(&cluster, "run --file plain --file tool", "test ! -x plain; ./tool"), "ran\n");
    cluster.output("run --file plain -- ./plain").exits(126);

    let cached = format!("run --file sha256:{}#bin/it", checksum(&cluster, "tool"));
    assert_eq!(cluster.ok(&format!("{cached} -- ./bin/it")), "ran\n");
    with_script(&cluster, &cached, "test -s bin/it -a ! -x bin/it");
}

#[test]
fn a_groups_own_file_wins_over_the_jobs_and_a_flags_over_both() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh("mkdir job; echo all > job/all; echo own > job/own; echo flag > flag");
    let file = "command = ['cat', 'x']\nfiles = ['all#x']\n[[group]]\n[[group]]\nfiles = ['own#./x']";
    cluster.home.write("job/job.toml", file);
    for (line, expected) in [("", ["all", "own"]), ("--file flag#x", ["flag", "flag"])] {
        let printed = cluster.ok(&format!("run job/job.toml {line}"));
        let mut lines: Vec<_> = printed.lines().collect();
        lines.sort();
        assert_eq!(lines, [format!("[group1.0] {}", expected[0]), format!("[group2.0] {}", expected[1])]);
    }
}
