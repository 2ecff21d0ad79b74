//! Draws a history as one SVG picture. In a browser, each bar has a tooltip with its details.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use crate::check::Violation;
use crate::history::{Attempt, Call, History, Queue, Reply, SECOND, Time};
use crate::rig::NODES;

const MARGIN: f64 = 110.0;
const PIXELS_PER_SECOND: f64 = 12.0;

const RED: &str = "#d62728";
const ORANGE: &str = "#f0a030";
const BLUE: &str = "#4c78a8";
const GREEN: &str = "#59a14f";
const PURPLE: &str = "#b07aa1";
const TEAL: &str = "#76b7b2";
const GREY: &str = "#c4c4c4";
const BLACK: &str = "#222";

#[derive(Default)]
struct Bar {
    from: Time,
    to: Time,
    colour: &'static str,
    label: String,
    tooltip: String,
    /// Whether the bar ends in a black tick.
    cut_short: bool,
}

struct Canvas<'a> {
    history: &'a History,
    body: String,
    y: f64,
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, " ")
}

fn clip(text: &str, characters: usize) -> String {
    escape(&text.chars().take(characters).collect::<String>())
}

pub fn draw(history: &History, violations: &[Violation]) -> Result<String, fmt::Error> {
    let mut canvas = Canvas { history, body: String::new(), y: 52.0 };
    canvas.faults()?;
    canvas.calls()?;
    canvas.attempts()?;
    let bottom = canvas.y;
    canvas.violations(violations)?;

    let width = (canvas.x(history.end) + 150.0).max(1200.0);
    let height = canvas.y + 10.0;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height:.0}" font-family="sans-serif" font-size="11">
<rect width="100%" height="100%" fill="white"/><text x="8" y="20" font-size="14" font-weight="bold">{}. {} violations.</text>"#,
        escape(&history.summary()),
        violations.len()
    );
    for second in (0..=history.seconds(history.end) as Time).step_by(10) {
        let x = canvas.x(history.setup.at + second * SECOND);
        writeln!(
            svg,
            r##"<path d="M{x} 46V{bottom}" stroke="#e4e4e4"/><text x="{x}" y="42">{second} s</text>"##
        )?;
    }
    Ok(svg + &canvas.body + "</svg>\n")
}

impl Canvas<'_> {
    fn x(&self, at: Time) -> f64 {
        MARGIN + self.history.seconds(at).max(0.0) * PIXELS_PER_SECOND
    }

    fn heading(&mut self, title: &str, legend: &[(&str, &str)]) -> fmt::Result {
        self.y += 18.0;
        write!(self.body, r#"<text x="8" y="{}" font-weight="bold">{title}"#, self.y)?;
        for (colour, meaning) in legend {
            write!(self.body, r#"<tspan dx="14" fill="{colour}">■ {meaning}</tspan>"#)?;
        }
        self.y += 7.0;
        writeln!(self.body, "</text>")
    }

    /// With `stacked`, bars that would overlap go on rows of their own.
    fn lane(
        &mut self,
        name: &str,
        height: f64,
        stacked: bool,
        bars: impl Iterator<Item = Bar>,
    ) -> fmt::Result {
        writeln!(self.body, r#"<text x="16" y="{}">{}</text>"#, self.y + 10.0, escape(name))?;
        let mut rows = vec![0.0];
        for bar in bars {
            let x = self.x(bar.from);
            let label = escape(&bar.label);
            let width = (self.x(bar.to) - x).max(0.8);
            let row = rows.iter().position(|end| !stacked || *end <= x).unwrap_or(rows.len());
            rows.resize(rows.len().max(row + 1), 0.0);
            rows[row] = x + width.max(label.len() as f64 * 6.5);
            let y = self.y + row as f64 * (height + 1.0);
            let colour = bar.colour;
            let from = self.history.seconds(bar.from);
            let to = self.history.seconds(bar.to);
            write!(
                self.body,
                r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{colour}">"#
            )?;
            writeln!(self.body, "<title>{from:.3} to {to:.3} s: {}</title></rect>", clip(&bar.tooltip, 400))?;
            if bar.cut_short {
                writeln!(
                    self.body,
                    r#"<path d="M{:.1} {y}v{height}" stroke="{BLACK}" stroke-width="2"/>"#,
                    x + width
                )?;
            }
            if !label.is_empty() {
                writeln!(
                    self.body,
                    r#"<text x="{:.1}" y="{}" pointer-events="none">{label}</text>"#,
                    x + 2.0,
                    y + 11.0
                )?;
            }
        }
        self.y += (rows.len() as f64 * (height + 1.0)).max(11.0) + 4.0;
        Ok(())
    }

    fn faults(&mut self) -> fmt::Result {
        let history = self.history;
        self.heading("Cluster", &[])?;
        let faults = history.faults.iter().map(|fault| {
            let label = format!("{} {}", fault.kind, fault.targets.join(" "));
            let tooltip = format!("{label} {}", fault.detail);
            Bar { from: fault.from, to: fault.to, colour: ORANGE, label, tooltip, ..Bar::default() }
        });
        self.lane("faults", 14.0, true, faults)?;
        let ends = history.leaders.iter().skip(1).map(|(at, _)| *at).chain([history.end]);
        let leaders = history.leaders.iter().zip(ends).filter_map(|((from, leader), to)| {
            let label = leader.clone()?;
            Some(Bar {
                from: *from,
                to,
                colour: TEAL,
                tooltip: format!("{label} leads"),
                label,
                cut_short: true,
            })
        });
        self.lane("leader", 14.0, false, leaders)?;
        let exits = history.exits.iter().filter(|exit| exit.sent.is_none()).map(|exit| {
            let label = exit.member.clone();
            let tooltip = exit.last_words.clone();
            Bar { from: exit.at, to: exit.at + SECOND, colour: PURPLE, label, tooltip, ..Bar::default() }
        });
        self.lane("own exits", 14.0, true, exits)
    }

    fn calls(&mut self) -> fmt::Result {
        let legend = [
            (BLUE, "answered"),
            (TEAL, "after over 1 s"),
            (GREY, "failed"),
            (ORANGE, "unknown"),
            (RED, "refused"),
        ];
        self.heading("Calls", &legend)?;
        let mut clients = BTreeMap::<_, Vec<_>>::new();
        for op in &self.history.ops {
            let colour = match op.reply {
                Reply::Failed(_) => GREY,
                Reply::Unknown(_) => ORANGE,
                Reply::Refused(_) => RED,
                _ if op.to - op.from > SECOND => TEAL,
                _ => BLUE,
            };
            let tooltip = match &op.call {
                Call::Submit(job) => format!("Submit({}): {:?}", job.name, op.reply),
                call => format!("{call:?}: {:?}", op.reply),
            };
            clients.entry(&op.client).or_default().push(Bar {
                from: op.from,
                to: op.to,
                colour,
                tooltip,
                ..Bar::default()
            });
        }
        clients.into_iter().try_for_each(|(client, bars)| self.lane(client, 10.0, false, bars.into_iter()))
    }

    fn attempts(&mut self) -> fmt::Result {
        let legend = [
            (BLUE, "plain"),
            (GREEN, "capped"),
            (GREY, "batch"),
            (ORANGE, "urgent"),
            (PURPLE, "stop"),
            (BLACK, "stopped"),
        ];
        self.heading("Attempts", &legend)?;
        let history = self.history;
        let jobs: BTreeMap<_, _> = history.submissions().map(|(job, _)| (&job.name, job)).collect();
        let bar = |attempt: &Attempt| {
            let colour = match jobs.get(&attempt.origin.job).map(|job| (job.stop, job.queue)) {
                Some((true, _)) => PURPLE,
                Some((_, Queue::Capped)) => GREEN,
                Some((_, Queue::Batch)) => GREY,
                Some((_, Queue::Urgent)) => ORANGE,
                _ => BLUE,
            };
            let tooltip = attempt.to_string();
            let cut_short = !attempt.done;
            Bar { from: attempt.from, to: attempt.to, colour, tooltip, cut_short, ..Bar::default() }
        };
        for node in NODES {
            self.lane(node, 6.0, true, history.attempts.iter().filter(|it| it.origin.node == node).map(bar))?;
            self.y += 6.0;
        }
        Ok(())
    }

    fn violations(&mut self, violations: &[Violation]) -> fmt::Result {
        for same in violations.chunk_by(|a, b| a.property == b.property) {
            self.heading(&format!("Violated {} times: {}", same.len(), same[0].property), &[])?;
            for violation in same.iter().take(5) {
                self.y += 14.0;
                let x = self.x(violation.at);
                let y = self.y;
                let at = self.history.seconds(violation.at);
                writeln!(self.body, r#"<path d="M{x:.1} 46V{y}" stroke="{RED}" stroke-dasharray="4 2"/>"#)?;
                let evidence = clip(&violation.evidence, 200);
                writeln!(self.body, r#"<text x="16" y="{y}" fill="{RED}">{at:.2} s: {evidence}</text>"#)?;
            }
        }
        Ok(())
    }
}
