//! Plots usage against fair share over time, with a panel for each queue.
//!
//! The plot has no background and uses only mid-tones, so that one file suits both light and dark pages.

use std::cmp::Reverse;
use std::time::Duration;

use allot_model::{Resource, round_amount};
use allot_sim::{QueueReport, Report, Stretch};
use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::show::{note, printable};

const TEXT: RGBColor = RGBColor(0x73, 0x7c, 0x87);
const USAGE: RGBColor = RGBColor(0x38, 0x8b, 0xfd);
const SHARE: RGBColor = RGBColor(0xd9, 0x7b, 0x06);
const PAST_USAGE: RGBColor = RGBColor(0x1a, 0x9b, 0x5c);
const PREEMPTED: RGBColor = RGBColor(0xe5, 0x48, 0x4d);

const MAX_PANELS: usize = 16;
const WIDTH: i32 = 860;
const LEFT: i32 = 62;
const RIGHT: i32 = 24;
const HEADER: i32 = 34;
/// The heights of a panel's two parts: the line with the queue's name, and the chart.
const NAME: i32 = 44;
const CHART: i32 = 84;
const FOOTER: i32 = 32;
/// The widths of a preemption marker, and of each digit beside it.
const MARK: i32 = 10;
const DIGIT: i32 = 8;

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn draw(report: &Report, resource: &Resource, title: Option<&str>) -> Result<String> {
    let queues = choose(&report.queues, resource);
    let tallest = queues.iter().map(|queue| peak(queue)).fold(0.0, f64::max);
    let bottom = HEADER + queues.len() as i32 * (NAME + CHART);
    // A simulation in which nothing happens still needs a time axis.
    let duration = report.duration.max(Duration::from_secs(1));
    let mut svg = String::new();
    let canvas =
        SVGBackend::with_string(&mut svg, (WIDTH as u32, (bottom + FOOTER) as u32)).into_drawing_area();
    let has_past_usage = queues.iter().any(|queue| !queue.past_usage_history.is_empty());
    header(&canvas, title.unwrap_or("Usage against share"), resource, has_past_usage)?;
    for (queue, at) in queues.into_iter().zip(1..) {
        // A common scale makes queues easy to compare, but a queue that it would flatten gets a scale to
        // itself.
        let height = if peak(queue) * 5.0 < tallest { peak(queue) } else { tallest };
        let floor = HEADER + at * (NAME + CHART);
        Panel { canvas: &canvas, resource, floor, duration, ceiling: ceiling(height, resource) }
            .draw(queue)?;
    }
    for (time, label) in time_ticks(duration) {
        write(&canvas, &label, (x_of(time, duration), bottom + 16), font(12, TEXT, HPos::Center))?;
    }
    canvas.present()?;
    drop(canvas);
    Ok(svg)
}

/// Chooses the queues that had a job, in tree order. The root is omitted, because it is only their sum.
fn choose<'a>(queues: &'a [QueueReport], resource: &Resource) -> Vec<&'a QueueReport> {
    let mut chosen: Vec<_> = queues.iter().filter(|queue| queue.jobs > 0 && queue.path.depth() > 0).collect();
    if chosen.len() > MAX_PANELS {
        note!("the plot shows the {MAX_PANELS} busiest of {} queues", chosen.len());
        chosen.sort_by_key(|queue| Reverse(queue.usage.get(resource).max(queue.share.get(resource))));
        chosen.truncate(MAX_PANELS);
        chosen.sort_by_key(|queue| &queue.path);
    }
    chosen
}

fn peak(queue: &QueueReport) -> f64 {
    let past_usage = queue.past_usage_history.iter().map(|(_, amount)| *amount);
    queue.history.iter().map(|stretch| stretch.usage.max(stretch.share)).chain(past_usage).fold(0.0, f64::max)
}

fn header(canvas: &Canvas, title: &str, resource: &Resource, has_past_usage: bool) -> Result<()> {
    let y = 20;
    let label = || font(13, TEXT, HPos::Left);
    write(canvas, &shortened(title, if has_past_usage { 36 } else { 48 }), (LEFT, y), bold(16))?;
    let [usage, share, preempted] = [316, 212, 128].map(|from_right| WIDTH - RIGHT - from_right);
    let [usage, share] = [usage, share].map(|x| if has_past_usage { x - 112 } else { x });
    if has_past_usage {
        let x = preempted - 112;
        canvas.draw(&PathElement::new([(x, y), (x + 18, y)], PAST_USAGE.stroke_width(2)))?;
        write(canvas, "past usage", (x + 24, y), label())?;
    }
    canvas.draw(&Rectangle::new([(usage, y - 6), (usage + 18, y + 6)], USAGE.mix(0.45).filled()))?;
    let used = if resource.name().len() <= 3 { format!("{resource} used") } else { "usage".into() };
    write(canvas, &used, (usage + 24, y), label())?;
    canvas.draw(&PathElement::new([(share, y), (share + 18, y)], SHARE.stroke_width(2)))?;
    write(canvas, "share", (share + 24, y), label())?;
    canvas.draw(&mark((preempted + 5, y + 4)))?;
    write(canvas, "tasks preempted", (preempted + 16, y), label())
}

struct Panel<'a, 'b> {
    canvas: &'a Canvas<'b>,
    resource: &'a Resource,
    /// The pixel row of the amount zero.
    floor: i32,
    duration: Duration,
    /// The amount at the top of the chart.
    ceiling: f64,
}

impl Panel<'_, '_> {
    fn draw(&self, queue: &QueueReport) -> Result<()> {
        let canvas = self.canvas;
        let top = self.floor - CHART;
        let name = queue.path.as_str().strip_prefix("root.").unwrap_or(queue.path.as_str());
        write(canvas, &shortened(name, 90), (LEFT, top - 23), bold(13))?;
        for (time, _) in time_ticks(self.duration) {
            let x = x_of(time, self.duration);
            canvas.draw(&PathElement::new([(x, top), (x, self.floor)], TEXT.mix(0.15)))?;
        }
        for amount in [0.0, self.ceiling / 2.0, self.ceiling] {
            let y = self.y_of(amount);
            let strength = if amount == 0.0 { 0.7 } else { 0.15 };
            canvas.draw(&PathElement::new([(LEFT, y), (WIDTH - RIGHT, y)], TEXT.mix(strength)))?;
            let label = round_amount(self.resource, amount as u64);
            write(canvas, &label, (LEFT - 8, y), font(12, TEXT, HPos::Right))?;
        }
        let mut usage = self.steps(&queue.history, |stretch| stretch.usage);
        usage.extend([(WIDTH - RIGHT, self.floor), (LEFT, self.floor)]);
        canvas.draw(&Polygon::new(usage, USAGE.mix(0.45)))?;
        let share = self.steps(&queue.history, |stretch| stretch.share);
        canvas.draw(&PathElement::new(share, SHARE.stroke_width(2)))?;
        if !queue.past_usage_history.is_empty() {
            canvas.draw(&PathElement::new(self.past_usage(queue), PAST_USAGE.stroke_width(2)))?;
        }
        let marks = self.preemptions(&queue.history);
        for (at, &(x, count)) in marks.iter().enumerate() {
            canvas.draw(&mark((x, top - 2)))?;
            let label = count.to_string();
            let next = marks.get(at + 1).map_or(WIDTH, |(next, _)| *next);
            if x + MARK + DIGIT * label.len() as i32 + MARK / 2 <= next {
                write(canvas, &label, (x + 8, top - 7), font(12, PREEMPTED, HPos::Left))?;
            }
        }
        Ok(())
    }

    /// Returns the outline of an amount over time, with at most one level for each column of pixels.
    fn steps(&self, history: &[Stretch], amount: impl Fn(&Stretch) -> f64) -> Vec<(i32, i32)> {
        let mut points = vec![(LEFT, self.floor)];
        for (at, stretch) in history.iter().enumerate() {
            let x = x_of(stretch.from, self.duration);
            let y = self.y_of(amount(stretch));
            let is_seen = x < x_of(stretch.to, self.duration) || at + 1 == history.len();
            if let Some(&(_, level)) = points.last().filter(|(_, level)| is_seen && *level != y) {
                match x {
                    LEFT => points = vec![(x, y)],
                    _ => points.extend([(x, level), (x, y)]),
                }
            }
        }
        points.extend(points.last().map(|&(_, level)| (WIDTH - RIGHT, level)));
        points.dedup();
        points
    }

    /// Returns the line of past usage. Usage is constant between samples that are far apart, so it is exponential there.
    fn past_usage(&self, queue: &QueueReport) -> Vec<(i32, i32)> {
        const STEP: usize = 3;
        let samples = &queue.past_usage_history;
        let decayed =
            |time: Duration| 1.0 - (-time.div_duration_f64(queue.half_life.unwrap_or(self.duration))).exp2();
        let point = |x: i32| {
            let time = self.duration.mul_f64(f64::from(x - LEFT) / f64::from(WIDTH - LEFT - RIGHT));
            let next = samples.partition_point(|(sampled, _)| *sampled <= time);
            let (from, before) = *samples.get(next.checked_sub(1)?)?;
            let change =
                |(to, after): &(Duration, f64)| (after - before) * decayed(time - from) / decayed(*to - from);
            Some((x, self.y_of(before + samples.get(next).map_or(0.0, change))))
        };
        (LEFT..=WIDTH - RIGHT).step_by(STEP).filter_map(point).collect()
    }

    /// Returns each marker's position and number of preemptions. Markers that would overlap are merged.
    fn preemptions(&self, history: &[Stretch]) -> Vec<(i32, u64)> {
        let mut marks = Vec::<(i32, u64)>::new();
        for stretch in history.iter().filter(|stretch| stretch.preemptions > 0) {
            let x = x_of(stretch.from, self.duration);
            match marks.last_mut().filter(|(last, _)| x - last < MARK) {
                Some((_, count)) => *count += stretch.preemptions,
                None => marks.push((x, stretch.preemptions)),
            }
        }
        marks
    }

    fn y_of(&self, amount: f64) -> i32 {
        self.floor - (amount / self.ceiling * f64::from(CHART)).round() as i32
    }
}

fn x_of(time: Duration, duration: Duration) -> i32 {
    LEFT + (time.div_duration_f64(duration) * f64::from(WIDTH - LEFT - RIGHT)).round() as i32
}

/// Returns the smallest round amount that is at least `amount` and whose half is also round.
fn ceiling(amount: f64, resource: &Resource) -> f64 {
    let unit = match resource {
        Resource::Memory => {
            (0..7).map(|n| (1u64 << (10 * n)) as f64).rfind(|unit| *unit <= amount).unwrap_or(1.0)
        }
        _ => resource.scale() as f64,
    };
    let tens = std::iter::successors(Some(unit), |ten| Some(ten * 10.0));
    let mut rounds = tens.flat_map(|ten| {
        let steps: &[f64] =
            if ten == unit { &[2.0, 4.0, 6.0, 8.0] } else { &[1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0] };
        steps.iter().map(move |step| (step * ten).round())
    });
    rounds.find(|round| *round >= amount).unwrap_or(amount)
}

/// Returns at most thirteen round times for the time axis, with their labels.
fn time_ticks(duration: Duration) -> impl Iterator<Item = (Duration, String)> {
    const UNITS: [(u64, &str, &[u64]); 4] = [
        (1, "s", &[1, 2, 5, 10, 15, 30]),
        (60, "m", &[1, 2, 5, 10, 15, 30]),
        (3600, "h", &[1, 2, 3, 6, 12]),
        (86_400, "d", &[1, 2, 5, 10, 20, 50, 100, 200, 500]),
    ];
    let seconds = duration.as_secs();
    let mut steps =
        UNITS.iter().flat_map(|(size, unit, steps)| steps.iter().map(move |step| (*size, *unit, *step)));
    let (size, unit, step) =
        steps.find(|(size, _, step)| seconds / (size * step) <= 12).unwrap_or((1, "s", seconds));
    (0..=seconds / (size * step))
        .map(move |at| (Duration::from_secs(at * step * size), format!("{}{unit}", at * step)))
}

/// Returns a triangle that points down at the given point.
fn mark((x, y): (i32, i32)) -> Polygon<(i32, i32)> {
    Polygon::new([(x - 5, y - 9), (x + 5, y - 9), (x, y)], PREEMPTED)
}

fn font(pixels: u32, colour: RGBColor, side: HPos) -> TextStyle<'static> {
    // The plotters crate divides every font size by 1.24.
    let font = FontDesc::new(FontFamily::SansSerif, f64::from(pixels) * 1.24, FontStyle::Normal);
    font.color(&colour).pos(Pos::new(side, VPos::Center))
}

fn bold(pixels: u32) -> TextStyle<'static> {
    let plain = font(pixels, TEXT, HPos::Left);
    TextStyle { font: plain.font.style(FontStyle::Bold), ..plain }
}

/// The plotters crate escapes markup, but not the characters that XML forbids altogether.
fn write(canvas: &Canvas, text: &str, at: (i32, i32), style: TextStyle) -> Result<()> {
    Ok(canvas.draw_text(&printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"), &style, at)?)
}

fn shortened(text: &str, width: usize) -> String {
    console::truncate_str(text, width, "…").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_end_and_are_marked_at_round_figures() {
        let top = |amount: f64, resource| round_amount(&resource, ceiling(amount, &resource) as u64);
        assert_eq!(
            [0.0, 7_500.0, 20_000.0, 20_001.0].map(|cpu| top(cpu, Resource::Cpu)),
            ["2", "8", "20", "30"]
        );
        assert_eq!(top(70e9, Resource::Memory), "80Gi");

        let labels =
            |seconds| Vec::from_iter(time_ticks(Duration::from_secs(seconds)).map(|(_, label)| label));
        assert_eq!(labels(1000).join(" "), "0m 2m 4m 6m 8m 10m 12m 14m 16m");
        assert_eq!(labels(allot_model::limits::DURATION_SECS).last().unwrap(), "3500d");
    }
}
