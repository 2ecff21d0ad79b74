//! Holds Allot against cases restated from YARN's tests, which are kept outside the project:
//!
//! `ALLOT_CASES=DIR cargo test -p allot-sim --test conformance -- --nocapture`
//!
//! `case` reads one, `queue_file` and `stage` put it in Allot's terms, `measure` asks the production
//! state and policy, and `verdict` compares.

mod case;
mod measure;
mod own_cases;
mod queue_file;
mod stage;
mod verdict;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use verdict::{Verdict, judge_file};

fn judge_folder(folder: &Path) -> Result<Vec<(String, Verdict)>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")));
    files.sort();
    let judge = |file: &Path| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        judge_file(&name, fs::read_to_string(file).map_err(Into::into))
    };
    let verdicts: Vec<_> = files.iter().flat_map(|file| judge(file)).collect();
    ensure!(!verdicts.is_empty(), "{} has no case", folder.display());
    Ok(verdicts)
}

#[test]
fn the_cases_in_the_folder_named_by_allot_cases() -> Result<()> {
    let Some(folder) = std::env::var_os("ALLOT_CASES").filter(|folder| !folder.is_empty()) else {
        println!("\nALLOT_CASES is not set, so no folder of cases was run");
        return Ok(());
    };
    // Cargo runs a test in its package's folder, and people run cargo at the repository's root.
    let verdicts = judge_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder))?;
    let mut lines = String::new();
    let mut allowances = Vec::new();
    let mut failures = 0;
    for (id, verdict) in &verdicts {
        lines += &format!("{id}: {verdict}\n");
        match verdict {
            Verdict::Agrees => {}
            Verdict::Excused { how, .. } => allowances.push(format!("  {id}, {how}\n")),
            Verdict::Differs(_) => failures += 1,
        }
    }
    let all = verdicts.len();
    let allowed = allowances.len();
    let tally = format!("{} of {all} cases agree, and a tag allows for {allowed}", all - allowed - failures);
    // In one write and on a new line, since the harness prints to the same stream.
    println!("\n{lines}\n{tally}\n{}", allowances.concat());
    ensure!(failures == 0, "{failures} of {all} cases failed");
    Ok(())
}
