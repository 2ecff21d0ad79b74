//! Checks Allot against cases restated from YARN's tests, which are kept outside the project:
//!
//! `ALLOT_CASES=DIR cargo test -p allot-sim --test conformance -- --include-ignored --nocapture`
//!
//! `case` reads a case, `queue_file` and `setup` translate it to Allot's terms, `measure` queries the
//! production state and policy, and `verdict` compares the results.

mod case;
mod measure;
mod own_cases;
mod queue_file;
mod setup;
mod verdict;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use verdict::{Verdict, run_file};

fn run_folder(folder: &Path) -> Result<Vec<(String, Verdict)>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")));
    files.sort();
    let run_case = |file: &Path| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        run_file(&name, fs::read_to_string(file).map_err(Into::into))
    };
    let verdicts: Vec<_> = files.iter().flat_map(|file| run_case(file)).collect();
    ensure!(!verdicts.is_empty(), "{} has no case", folder.display());
    Ok(verdicts)
}

#[test]
#[ignore = "needs ALLOT_CASES, a folder of cases that is kept outside the project"]
fn the_cases_in_the_folder_named_by_allot_cases() -> Result<()> {
    let folder = std::env::var_os("ALLOT_CASES").filter(|folder| !folder.is_empty());
    let folder = folder.context("ALLOT_CASES must name a folder of cases")?;
    // Cargo runs a test in its package's folder, and people run cargo at the repository's root.
    let verdicts = run_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder))?;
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
    let totals = format!("{} of {all} cases agree, and a tag allows for {allowed}", all - allowed - failures);
    // This is one write that starts on a new line, since the harness prints to the same stream.
    println!("\n{lines}\n{totals}\n{}", allowances.concat());
    ensure!(failures == 0, "{failures} of {all} cases failed");
    Ok(())
}
