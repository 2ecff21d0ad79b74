//! Checks a sweep's values against the places that they are filled into. A value must not be run as code.

use std::collections::BTreeMap;

use crate::code_arguments::{Code, code_arguments};
use crate::launch::variable_for;
use crate::name::require;
use crate::shared_paths::PathCheck;
use crate::{GroupSpec, Invalid, List, Rows, Sweep, placeholder};

/// A place where a value is filled into code.
struct InCode {
    name: String,
    interpreter: String,
    is_shell: bool,
    is_quoted: bool,
    /// Whether it is an unquoted word of a shell, where an empty value would shift the later arguments.
    is_bare_word: bool,
}

impl InCode {
    fn check(&self, value: &str) -> Result<(), Invalid> {
        let is_plain = |c: char| match c {
            ' ' => self.is_quoted,
            // Perl reads `@example` in double quotes as an array.
            '@' => self.interpreter != "perl",
            // PowerShell takes curly quotes for quotes.
            '\u{2018}'..='\u{201e}' => self.interpreter != "pwsh",
            _ if c.is_ascii() => c.is_ascii_alphanumeric() || "_-.,:/=+%".contains(c),
            _ => !c.is_whitespace() && !c.is_control(),
        };
        if value.chars().all(is_plain) && !(value.is_empty() && self.is_bare_word) {
            return Ok(());
        }
        let Self { name, interpreter, .. } = self;
        let variable = variable_for(name);
        let advice = if self.is_shell {
            format!(
                "write \"${variable}\" in place of {{{name}}}, or pass it as an argument, as in \
                 {interpreter} -c '... \"$1\"' {interpreter} {{{name}}}"
            )
        } else {
            format!(
                "read the variable {variable} in the code, or pass {{{name}}} to it as a separate argument"
            )
        };
        let value: String = value.chars().take(80).collect();
        let harm = match &value[..] {
            "" => format!("drop an empty value of {{{name}}} from the arguments"),
            _ => format!("read the value {value:?} of {{{name}}} as code"),
        };
        Err(Invalid(format!("{interpreter} would {harm}; {advice}")))
    }
}

/// Finds the values that go into code, by their names in lower case. Each has its least protected place.
fn values_in_code(command: &[String]) -> BTreeMap<String, InCode> {
    let mut places = BTreeMap::<String, InCode>::new();
    for Code { text, interpreter, is_shell, is_joined } in code_arguments(command) {
        // With these, the quotes in the text may not be the ones that the value ends up in.
        let is_simple =
            ["$(", "`", "<<", "#", "\\", "eval", "ssh", "sh -"].iter().all(|it| !text.contains(it));
        let mut quote = None;
        let mut scanned = 0;
        for found in placeholder::find(text).filter(|found| !found.is_escaped) {
            // The values of `sh -c {line}` are meant as code.
            if found.span.len() == text.trim().len() && !is_joined {
                break;
            }
            for c in text[scanned..found.span.start].chars().filter(|c| ['\'', '"'].contains(c)) {
                quote = if quote == Some(c) { None } else { quote.or(Some(c)) };
            }
            scanned = found.span.end;
            let is_quoted = is_simple && quote.is_some();
            let ends_word = |c: Option<char>| c.is_none_or(|c| c.is_whitespace() || ";&|)".contains(c));
            let is_bare_word = (is_shell || is_joined)
                && quote.is_none()
                && ends_word(text[..found.span.start].chars().next_back())
                && ends_word(text[found.span.end..].chars().next());
            let place = places.entry(found.name.to_ascii_lowercase()).or_insert_with(|| {
                let (name, interpreter) = (found.name.to_owned(), interpreter.to_owned());
                InCode { name, interpreter, is_shell, is_quoted, is_bare_word }
            });
            place.is_quoted &= is_quoted;
            place.is_bare_word |= is_bare_word;
        }
    }
    places
}

/// The checks on each row of a sweep's list. Whoever can read a list that is a blob must run them.
pub struct RowCheck<'a> {
    pub list: &'a List,
    /// The columns that go into code.
    in_code: Vec<(usize, InCode)>,
    /// The paths of an inline list are checked with the job's other paths, which share a limit.
    paths: Option<PathCheck<'a>>,
}

impl<'a> RowCheck<'a> {
    /// Returns `None` if the group has no list, or if any values would do.
    pub fn of(group: &'a GroupSpec) -> Option<Self> {
        let launch = group.launch.as_ref()?;
        let list = launch.sweep.as_ref()?.list.as_ref()?;
        let columns = list.names.iter().map(|name| name.to_ascii_lowercase()).enumerate();
        let mut places = values_in_code(&launch.command);
        let in_code = Vec::from_iter(columns.filter_map(|(at, name)| Some((at, places.remove(&name)?))));
        let paths = PathCheck::of(group).filter(|_| matches!(list.rows, Rows::Cached { .. }));
        (!in_code.is_empty() || paths.is_some()).then_some(Self { list, in_code, paths })
    }

    pub fn check(&mut self, row: &[&str]) -> Result<(), Invalid> {
        let value = |column: &usize| row.get(*column).copied().unwrap_or_default();
        self.in_code.iter().try_for_each(|(column, place)| place.check(value(column)))?;
        self.paths.as_mut().map_or(Ok(()), |paths| paths.check(row))
    }
}

/// Refuses `{index:03d}` and `{lr:.2f}`, which look like placeholders and would not be filled in.
fn check_no_format(template: &str, is_known: impl Fn(&str) -> bool) -> Result<(), Invalid> {
    // Python code formats its own variables in this way.
    if ["f\"", "f'", ".format("].iter().any(|sign| template.contains(sign)) {
        return Ok(());
    }
    let openings = template.split('{').zip(template.split('{').skip(1));
    for (_, after) in openings.filter(|(before, _)| !before.ends_with('$')) {
        let Some((name, format)) = after.split_once('}').and_then(|(inner, _)| inner.split_once(':')) else {
            continue;
        };
        let digits = format.strip_prefix(['0', '.']).map(|rest| rest.trim_end_matches(['d', 'e', 'f', 'g']));
        require!(
            !(digits.is_some_and(|digits| digits.parse::<u8>().is_ok()) && is_known(name)),
            "{{{name}:{format}}} would not be filled in, because a placeholder takes no format; write {{{name}}}, \
             and for leading zeros use a range such as --param n=001..100"
        );
    }
    Ok(())
}

/// Runs every check but those on the rows of a list that is a blob.
pub(crate) fn check(group: &GroupSpec) -> Result<(), Invalid> {
    let Some(launch) = &group.launch else { return Ok(()) };
    let no_sweep = Sweep::default();
    let sweep = launch.sweep.as_ref().unwrap_or(&no_sweep);
    if launch.sweep.is_some() || group.count > 1 {
        let mut templates = launch.command.iter().chain(launch.kept_paths());
        templates.try_for_each(|template| check_no_format(template, |name| sweep.has_name(name)))?;
    }
    for (name, place) in values_in_code(&launch.command) {
        sweep.param(&name).unwrap_or_default().iter().try_for_each(|value| place.check(value))?;
    }
    if let Some(mut rows) = RowCheck::of(group) {
        let list = rows.list;
        list.rows(&[]).try_for_each(|row| rows.check(&row))?;
    }
    Ok(())
}
