//! Ranges of numbers among a parameter's values: `1..5`, or `0..100..10` with a step.

use crate::Invalid;
use crate::name::require;

/// More numbers than this would not fit in a job.
pub(super) const MOST_VALUES: usize = 32_768;

/// A decimal number as it was written.
struct Number<'a> {
    is_negative: bool,
    whole: &'a str,
    fraction: &'a str,
}

impl<'a> Number<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        // Two runs of this many digits fit in an i128.
        let is_digits = |part: &str| part.len() <= 18 && part.bytes().all(|byte| byte.is_ascii_digit());
        let is_number =
            !whole.is_empty() && !unsigned.ends_with('.') && is_digits(whole) && is_digits(fraction);
        is_number.then_some(Self { is_negative: unsigned != text, whole, fraction })
    }

    /// The number times ten to the power of `places`, which must cover its fraction.
    fn scaled(&self, places: usize) -> i128 {
        let size: i128 = format!("{}{:0<places$}", self.whole, self.fraction).parse().unwrap_or(0);
        if self.is_negative { -size } else { size }
    }
}

/// Returns the values that `text` stands for, or `None` if it is one value.
pub(super) fn expand(text: &str) -> Result<Option<Vec<String>>, Invalid> {
    let one = Number { is_negative: false, whole: "1", fraction: "" };
    let numbers: Option<Vec<_>> = text.split("..").map(Number::parse).collect();
    let (first, last, step) = match numbers.as_deref() {
        Some([first, last]) => {
            let is_whole = first.fraction.is_empty() && last.fraction.is_empty();
            require!(is_whole, "the range {text} needs a step, as in {text}..0.1");
            (first, last, &one)
        }
        Some([first, last, step]) => (first, last, step),
        _ => {
            let parts = Vec::from_iter(text.split(".."));
            let has_exponent = parts.len() > 1 && text.contains(['e', 'E']) && are_numbers(&parts);
            require!(
                !has_exponent,
                "the range {text} has an exponent; write decimals and a step, or list the values"
            );
            return Ok(None);
        }
    };
    let places = first.fraction.len().max(last.fraction.len()).max(step.fraction.len());
    // As in a shell, a leading zero pads every number to the same width.
    let padded = [first, last].into_iter().filter(|end| end.whole.starts_with('0'));
    let width = padded.map(|end| end.whole.len()).max().unwrap_or(1);
    let (first, last, step) = (first.scaled(places), last.scaled(places), step.scaled(places).abs());
    require!(step > 0, "the range {text} has a step of zero");
    let steps = (last - first).abs() / step;
    // Other programs write the step in the middle, and `0..2..10` would silently be one value.
    require!(
        steps > 0 || first == last,
        "the step of {text} is longer than the range; write FIRST..LAST..STEP"
    );
    require!(
        steps < MOST_VALUES as i128,
        "the range {text} has more than {MOST_VALUES} values; use indexes and {{index}}, or a list"
    );
    let unit = 10i128.pow(places as u32);
    let format = |number: i128| {
        let (sign, size) = (if number < 0 { "-" } else { "" }, number.abs());
        let fraction = format!(".{:0places$}", size % unit);
        format!("{sign}{:0width$}{}", size / unit, if places == 0 { "" } else { &fraction })
    };
    Ok(Some((0..=steps).map(|at| format(first + at * step * (last - first).signum())).collect()))
}

/// If `text` looks like a range in another spelling, such as `1-5` or Slurm's `0-15:4`, returns it in this one.
pub(super) fn respell(text: &str) -> Option<String> {
    if let Some(arguments) = text.strip_prefix("range(").and_then(|rest| rest.strip_suffix(')')) {
        let numbers: Option<Vec<i64>> = arguments.split(',').map(|part| part.trim().parse().ok()).collect();
        return match numbers?[..] {
            [end] => Some(format!("0..{}", end.checked_sub(1)?)),
            [first, end] => Some(format!("{first}..{}", end.checked_sub(1)?)),
            [first, end, step] => Some(format!("{first}..{}..{step}", end.checked_sub(step.signum())?)),
            _ => None,
        };
    }
    // Slurm writes the most tasks that may run at once after a percent sign.
    if let Some((range, _)) = text.split_once('%').filter(|(_, most)| most.parse::<u32>().is_ok()) {
        return respell(range);
    }
    let bare = text.trim_matches(['{', '}', '[', ']']);
    if bare != text && bare.contains("..") && expand(bare).is_ok_and(|values| values.is_some()) {
        return Some(bare.to_owned());
    }
    let (range, step) = bare.split_once(':').map_or((bare, None), |(range, step)| (range, Some(step)));
    let (first, last) =
        ["...", "..=", "..", "-", "\u{2013}"].iter().find_map(|sign| range.split_once(sign))?;
    let (low, high) = (Number::parse(first)?, Number::parse(last)?);
    // A month, such as 2026-12, is not ascending.
    if low.scaled(18) >= high.scaled(18) || step.is_some_and(|step| Number::parse(step).is_none()) {
        return None;
    }
    let is_whole = low.fraction.is_empty() && high.fraction.is_empty();
    let step = step.or((!is_whole).then_some("STEP")).map(|step| format!("..{step}")).unwrap_or_default();
    Some(format!("{}..{}{step}", first.trim(), last.trim()))
}

/// If a parameter's only value is a range as R and MATLAB write it, returns it in this spelling. Among several
/// values, `1:5` is more likely a ratio.
pub(super) fn respell_only_value(text: &str) -> Option<String> {
    let (first, last) = text.split_once(':')?;
    if let Some((middle, last)) = last.split_once(':') {
        let [low, _, high] = [Number::parse(first)?, Number::parse(middle)?, Number::parse(last)?];
        let is_time = middle.len() == 2 && last.len() == 2;
        // Python has the step last, and MATLAB in the middle.
        return (low.scaled(18) < high.scaled(18) && !is_time).then(|| "FIRST..LAST..STEP".into());
    }
    let (low, high) = (first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
    let has_hour = first.len() == 2 || low > 1 && high.is_multiple_of(15);
    let is_time = has_hour && last.len() == 2 && low < 24 && high < 60;
    (low < high && !is_time).then(|| format!("{first}..{last}"))
}

/// If `text` is several numbers, in brackets or with any one separator, returns them with commas.
pub(super) fn with_commas(text: &str) -> Option<String> {
    let bare = text.trim_matches(['[', ']', '(', ')', '{', '}']).trim();
    let separator = [',', ';', ' '].into_iter().find(|separator| bare.contains(*separator))?;
    let parts = Vec::from_iter(bare.split(separator).map(str::trim));
    are_numbers(&parts).then(|| parts.join(","))
}

fn are_numbers(parts: &[&str]) -> bool {
    parts.iter().all(|part| part.parse::<f64>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_includes_both_ends_and_is_exact() {
        for (text, values) in [
            ("1..3", "1 2 3"),
            ("1..-1", "1 0 -1"),
            ("0..25..10", "0 10 20"),
            ("08..10", "08 09 10"),
            ("-0.1..0.3..0.1", "-0.1 0.0 0.1 0.2 0.3"),
            ("7..7", "7"),
        ] {
            assert_eq!(expand(text).unwrap().unwrap().join(" "), values);
        }
        for (text, cause) in [
            ("0.1..0.5", "needs a step"),
            ("1..5..0", "zero"),
            ("1e-3..1e-1", "exponent"),
            ("0..2..10", "longer"),
            ("1..99999", "more than"),
        ] {
            assert!(expand(text).unwrap_err().0.contains(cause), "{text}");
        }
    }

    #[test]
    fn only_what_looks_like_a_range_is_respelled() {
        for (text, range) in [
            ("1-5", "1..5"),
            ("0-15:4", "0..15..4"),
            ("0..15:4", "0..15..4"),
            ("{1..5}", "1..5"),
            ("1...5", "1..5"),
            ("1-10%2", "1..10"),
            ("range(5)", "0..4"),
            ("range(2, 10, 3)", "2..9..3"),
            ("0.1-0.5", "0.1..0.5..STEP"),
        ] {
            assert_eq!((expand(text).unwrap(), respell(text).as_deref()), (None, Some(range)));
        }
        for text in
            ["2026-12-30", "01-02-2026", "2026-12", "-5", "1e-3", "a-b", "../x", "12:30", "1.2.3", "v1..v2"]
        {
            assert_eq!((expand(text).unwrap(), respell(text)), (None, None), "{text}");
        }
        for text in ["1:5", "1:30", "1:10:2", "0:0.1:1"] {
            assert!(respell_only_value(text).is_some(), "{text}");
        }
        for text in ["12:30", "9:30", "1:30:45", "8:1:1", "16:9"] {
            assert_eq!(respell_only_value(text), None, "{text}");
        }
    }
}
