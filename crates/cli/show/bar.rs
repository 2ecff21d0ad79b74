//! Progress bars, drawn only on a terminal and cleared when they are dropped.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::output::BARS;
use super::values::printable;

/// A transfer of fewer bytes than this ends too quickly to need a bar.
const NOTABLE_BYTES: u64 = 1 << 20;

pub fn bytes_bar(doing: String, total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(..NOTABLE_BYTES) => return ProgressBar::hidden(),
        Some(_) => "{bar:30.cyan/dim} {bytes}/{total_bytes}  {bytes_per_sec}  {wide_msg}",
        None => "{bytes}  {bytes_per_sec}  {wide_msg}",
    };
    bar(template, total).with_message(printable(&doing))
}

pub fn count_bar(total: u64) -> ProgressBar {
    bar("{bar:30.cyan/dim} {pos}/{len}  {elapsed}  {wide_msg}", Some(total))
}

fn bar(template: &str, total: Option<u64>) -> ProgressBar {
    let Ok(style) = ProgressStyle::with_template(template) else { return ProgressBar::hidden() };
    let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
    BARS.add(bar.with_style(style.progress_chars("━╸─")).with_finish(ProgressFinish::AndClear))
}
