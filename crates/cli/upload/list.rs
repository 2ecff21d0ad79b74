//! Reads the list of a parameter sweep (a job array) from a file of lines or a CSV file. It accepts the
//! variations that editors and spreadsheets produce.

use allot_model::file::{LINE, ListFile};
use allot_model::{List, ListWriter, limits};
use anyhow::{Context, Result, ensure};

use super::table::{self, Renamed};
use crate::files;
use crate::show::{self, plural};

pub struct LocalList {
    pub list: List,
    /// The list's blob, if it is too long to be stored inline.
    pub blob: Option<Vec<u8>>,
    pub renamed: Vec<Renamed>,
}

pub fn read(ListFile { path, is_csv }: &ListFile) -> Result<LocalList> {
    let source = if path.as_os_str() == "-" { "/dev/stdin".as_ref() } else { path.as_path() };
    let text = files::read_text_up_to(source, limits::LIST_BYTES)?;
    let text = text.trim_start_matches('\u{feff}');
    let mut writer = ListWriter::default();
    let mut comments = Vec::new();
    let header = if *is_csv {
        table::read(text, &mut writer, &mut comments)
    } else {
        read_lines(text, &mut writer, &mut comments).map(|()| (vec![LINE.into()], Vec::new()))
    };
    let (names, renamed) = header.with_context(|| path.display().to_string())?;
    if let Some(first) = comments.first() {
        let (count, first) =
            (plural(comments.len() as u64, "comment"), String::from_iter(first.chars().take(60)));
        show::warn([format!("{}: skipped {count}, starting with {first:?}", path.display())]);
    }
    let (list, blob) = writer.finish(names);
    let item = if *is_csv { "row below its header" } else { "line" };
    ensure!(list.row_count() > 0, "{} has no {item}", path.display());
    Ok(LocalList { list, blob, renamed })
}

fn read_lines<'a>(text: &'a str, writer: &mut ListWriter, comments: &mut Vec<&'a str>) -> Result<()> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim);
    for (line, number) in lines.zip(1..).filter(|(line, _)| !line.is_empty()) {
        if table::is_comment(line) {
            comments.push(line);
        } else {
            writer.add([line].into_iter()).with_context(|| format!("line {number}"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use allot_model::Rows;

    use super::*;

    fn parse(text: &str, is_csv: bool) -> Result<List> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        Ok(read(&ListFile { path: file.path().into(), is_csv })?.list)
    }

    fn list(names: &[&str], values: &[&str]) -> List {
        let [names, values] = [names, values].map(|words| words.iter().map(ToString::to_string).collect());
        List { names, rows: Rows::Inline(values) }
    }

    #[test]
    fn a_list_is_the_same_however_it_was_saved() {
        for text in
            ["a b\n#c", "\u{feff}a b\r\n\r\n #c \r\n \r\n", "a b\r#c\r", "# files\n#\na b\n## more\n#c"]
        {
            assert_eq!(parse(text, false).unwrap(), list(&["line"], &["a b", "#c"]), "{text:?}");
        }
        for text in [
            "x_y,z\n\"1,2\",\n3,4",
            "\u{feff}\r\n\"x y\", z,\r\n\"1,2\",,\r\n,,\r\n\r\n3, 4,\r\n",
            "x-y;z\n1,2;\n3;4",
            "x_y, \"z\"\n \"1,2\" , \"\"\n# see,\"it\n3, \"4\"",
            "sep=;\r\nx y;z\r\n1,2;\r\n3;4",
            "# made today, by hand\nx_y\tz\n1,2\t\n# the second\n3\t4",
            "x_y,z\n\"1,2\",\n# first, second\n# padded,\n3,4",
            ",x_y,z\n0,\"1,2\",\n1,3,4",
            "index,x_y,,z\n0,\"1,2\",,\n1,3,,4",
        ] {
            assert_eq!(parse(text, true).unwrap(), list(&["x_y", "z"], &["1,2", "", "3", "4"]), "{text:?}");
        }
    }

    #[test]
    fn a_quoted_value_is_kept_whole() {
        let read = parse("a,b\n\" x \",\"say \"\"hi\"\"\n# twice\"\n5\" disk,\"Hello\" world", true).unwrap();
        assert_eq!(read, list(&["a", "b"], &[" x ", "say \"hi\"\n# twice", "5\" disk", "\"Hello\" world"]));
    }

    #[test]
    fn every_header_gives_a_name() {
        let names = parse("Rate (%);Size, MB;2nd;Index;名;a;a;rate\n1;2;3;4;5;6;7;8", true).unwrap().names;
        let expected = "column_1 Size_MB _2nd index_column column_5 column_6 column_7 rate";
        assert_eq!(names.join(" "), expected);
        assert_eq!(parse("#\tname\n1\ta", true).unwrap().names, ["column_1", "name"]);
    }

    #[test]
    fn a_row_that_does_not_fit_is_refused_with_its_line() {
        for (text, cause) in [
            ("a,b\r\n\r\n\"1\n\",2\r\n\r\nTotal", "line 6 has 1 value, and the header on line 1 has 2"),
            ("a\n1\n1,2", "line 3 has 2 values"),
            ("Results,\na,b\n1,2", "line 2 has 2 values"),
            ("a,,b\n1,2,3", "column 2 has no name"),
            ("a,b\n1,2\na,b", "line 3 repeats the header"),
            ("1,2.5\n3,4", "no header"),
            ("a,b", "no row"),
            ("", "no row"),
            ("a\n\"1\n2", "never closed, on line 2"),
            ("a,b\n1,\"x\n2,y\n3,\"z\"\n4,w", "never closed, on line 2"),
        ] {
            let error = format!("{:#}", parse(text, true).unwrap_err());
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
