//! The driver: builds the cluster, runs the workload beside the faults, and then checks that the work
//! finishes.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use crate::history::{Fault, FaultKind, Record, SECOND, Setup, micros, now};
use crate::nemesis::Nemesis;
use crate::options::Settings;
use crate::progress::note;
use crate::rig::{self, NODE_CPUS, NODE_TIMEOUT, Rig};
use crate::workload::Workload;

pub fn drive(settings: &str) -> Result<()> {
    let settings: Settings = serde_json::from_str(settings)?;
    let scratch = rig::scratch(&settings);
    // Keepers outlive their agents, and must still be found at the end.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let abandon = {
        let scratch = scratch.clone();
        let isolated = settings.isolated;
        move || {
            if !isolated {
                rig::clean_up(&scratch);
            }
            std::process::exit(2)
        }
    };
    let on_panic = abandon.clone();
    std::panic::set_hook(Box::new(move |panic| {
        note(panic);
        on_panic()
    }));
    std::thread::spawn(move || {
        let _ = std::io::stdin().read(&mut [0]);
        abandon()
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(&settings));
    if !settings.isolated {
        rig::clean_up(&scratch);
    }
    result
}

async fn run(settings: &Settings) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(settings.seed);
    let servers = settings.servers.unwrap_or(if rng.random_ratio(1, 3) { 5 } else { 3 });
    let rig = Arc::new(Rig::start(settings, servers).await?);

    let asked = if settings.kinds.is_empty() { FaultKind::value_variants() } else { &settings.kinds };
    let kinds: Vec<_> = asked.iter().copied().filter(|kind| rig.lacks(*kind).is_none()).collect();
    let left_out = asked.iter().filter_map(|kind| Some(format!("{kind}, which needs {}", rig.lacks(*kind)?)));
    let left_out: Vec<_> = left_out.collect();
    for kind in &left_out {
        note(format_args!("Leaving out {kind}"));
    }
    let seed = settings.seed;
    let node_timeout = micros(NODE_TIMEOUT);
    rig.record(Record::Setup(Setup {
        at: now(),
        seed,
        servers,
        node_cpus: NODE_CPUS,
        node_timeout,
        left_out,
    }));
    tokio::spawn(notice_stalls(rig.clone()));
    tokio::spawn(rig.clone().follow_leader());

    let workload = Workload::new(rig.clone())?;
    let nemesis = Nemesis::new(&rig, &workload, kinds);
    let faults_seed = rng.random();
    let workload_seed = rng.random();
    let faults = async {
        nemesis.run(faults_seed, settings.duration).await?;
        note("Healed; waiting for the work to finish");
        workload.finish();
        anyhow::Ok(())
    };
    workload.begin().await?;
    tokio::try_join!(faults, workload.run(workload_seed))?;
    rig.restart_stopped_members()?;
    workload.audit().await?;
    rig.stop().await?;
    rig.record(Record::End(now()));
    Ok(())
}

/// Records each stall of the whole machine. A stall silences every node, which the checker must not blame on
/// Allot.
async fn notice_stalls(rig: Arc<Rig>) {
    loop {
        let from = now();
        sleep(Duration::from_millis(250)).await;
        if now() - from > 2 * SECOND {
            let targets = Vec::new();
            let detail = "this machine stood still".into();
            rig.record(Record::Fault(Fault { kind: FaultKind::Stall, from, to: now(), targets, detail }));
        }
    }
}
