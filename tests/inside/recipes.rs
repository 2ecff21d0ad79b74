//! Runs each recipe of `docs/recipes.md` on two nodes. Every `sh` block of a recipe is run, and every line of its `text`
//! blocks must be within a line that was printed.

use std::fs;

use super::mpi::TwoNodes;
use crate::harness::{eventually_some, shipped};

fn blocks<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// Follows the recipe, and then runs `afterwards` in the same shell. Returns all that was printed.
#[track_caller]
fn follow(nodes: &TwoNodes, title: &str, afterwards: &str) -> String {
    let page = fs::read_to_string(shipped("docs/recipes.md")).unwrap();
    let recipe = page.split("\n## ").find(|section| section.starts_with(title)).unwrap();
    let printed = nodes.script(&(blocks(recipe, "sh").concat() + afterwards));
    for shown in blocks(recipe, "text").into_iter().flat_map(str::lines) {
        // Either node may be the leader's.
        let is_printed = printed.replace("n2", "n1").contains(&shown.replace("n2", "n1"));
        assert!(is_printed, "the page shows {shown:?}, but its commands printed:\n{printed}");
    }
    printed
}

#[test]
#[ignore = "needs root, iproute2, and PyTorch in ALLOT_PYTORCH"]
fn pytorch_trains_on_two_nodes() {
    let nodes = TwoNodes::start("ALLOT_PYTORCH");
    follow(&nodes, "PyTorch", "test -s results/0/model.pt");
}

#[test]
#[ignore = "needs root, iproute2, and PyTorch in ALLOT_PYTORCH"]
fn pytorch_resumes_after_a_preemption_with_the_loss_of_an_undisturbed_run() {
    let nodes = TwoNodes::start("ALLOT_PYTORCH");
    nodes.apply_queues(
        "queue.root.preemption = { guarantee_timeout = '0s', grace = '1h' }\n[queue.a]\n[queue.b]\nguaranteed.cpu = 2",
    );
    let train = "--queue a --nodes 2 --memory 2Gi --file train_ddp.py --checkpoint checkpoint.pt -- python train_ddp.py";
    nodes.ok(&format!("submit {train} --steps 100000000"));
    let line_after = |marker: &str, start: &str| {
        eventually_some(&format!("{start:?} follows {marker:?} in the log"), || {
            let log = nodes.output("logs 1 --task 0").stdout;
            let after = log.split_once(marker)?.1;
            Some(after[after.find(start)?..].split_once('\n')?.0.to_owned())
        })
    };
    line_after("starts at step 0", "step 100:");
    nodes.ok("run --queue b --cpu 2 -- true");

    let stopped = line_after("", "rank 0 stops at step ");
    let step: u32 = stopped.rsplit(' ').next().unwrap().parse().unwrap();
    let (resumed, next) = (format!("rank 0 of 2 starts at step {step}\n"), (step / 100 + 1) * 100);
    let loss = line_after(&resumed, &format!("step {next}:"));
    assert_ne!(nodes.status(1)["preemptions"], 0);
    nodes.ok("cancel 1");
    let undisturbed = nodes.ok(&format!("run {train} --steps {next}"));
    assert!(undisturbed.contains(&loss), "{loss:?} is not in:\n{undisturbed}");
}

#[test]
#[ignore = "needs root, iproute2, MPICH and Open MPI"]
fn mpi_sums_its_ranks_in_three_ways() {
    let printed = follow(&TwoNodes::start(""), "MPI", "");
    assert_eq!(printed.matches("of 4 on n2: the sum is 6").count(), 6, "{printed}");
}

#[test]
#[ignore = "needs root, iproute2, Chromium, Jupyter in ALLOT_RECIPES, and Playwright in ALLOT_PLAYWRIGHT_PYTHON"]
fn jupyter_runs_a_cell_in_chromium() {
    let python = std::env::var("ALLOT_PLAYWRIGHT_PYTHON").unwrap();
    let nodes = TwoNodes::start("ALLOT_RECIPES");
    let afterwards = format!(
        "until curl -sf --noproxy '*' -o /dev/null http://localhost:8888/api; do sleep 0.2; done
        '{python}' '{}' \"http://localhost:8888/?token=$JUPYTER_TOKEN\"
        curl -s --noproxy '*' -o /dev/null -w 'without the token: %{{http_code}}\n' http://localhost:8888/api/contents
        allot cancel notebook; wait; allot wait notebook || allot fetch notebook notebooks",
        shipped("tests/fixtures/jupyter/open_lab.py")
    );
    let printed = follow(&nodes, "Jupyter", &afterwards);
    assert!(printed.contains("\njob 1 42\n") && printed.contains("without the token: 403"), "{printed}");
    assert!(nodes.home.read("notebooks/0/Untitled.ipynb").contains("job 1 42"));
}

#[test]
#[ignore = "needs root, iproute2, and Dask in ALLOT_RECIPES"]
fn dask_computes_on_two_nodes() {
    let printed = follow(&TwoNodes::start("ALLOT_RECIPES"), "Dask", "");
    assert!(printed.contains("from n1 and n2"), "{printed}");
}

#[test]
#[ignore = "needs root, iproute2, Python and ps"]
fn a_stuck_task_is_found_and_freed() {
    let nodes = TwoNodes::start("");
    follow(&nodes, "Debugging", "");
    nodes.wait(1);
}
