//! Parses the forms of an input: `PATH`, `PATH#NAME` and `sha256:HEX#NAME`.

use std::path::{Path, PathBuf};

use allot_model::file::FileRef;
use allot_model::{Digest, inner_path};
use anyhow::{Context, Result, bail, ensure};

#[derive(Debug, PartialEq)]
pub enum Source {
    Local(PathBuf),
    Cached(Digest),
}

/// Returns where the input's bytes are, and the name under which a task sees them.
pub fn locate(FileRef { text, folder, .. }: &FileRef) -> Result<(Source, String)> {
    ensure!(!text.is_empty(), "the path of a file or archive is empty");
    let whole = folder.join(text);
    let absent = match whole.symlink_metadata() {
        Ok(_) => return last_part(&whole).map(|name| (Source::Local(whole), name)),
        Err(error) => error,
    };
    // A path may itself contain `#`, so the longest path that exists wins.
    for (at, _) in text.rmatch_indices('#').filter(|(at, _)| *at > 0) {
        let path = folder.join(&text[..at]);
        if path.symlink_metadata().is_ok() {
            return Ok((Source::Local(path), inner_path("the name", &text[at + 1..])?));
        }
    }
    if !text.to_ascii_lowercase().starts_with(Digest::PREFIX) {
        return Err(absent).with_context(|| format!("cannot read {}", whole.display()));
    }
    match text.split_once('#') {
        Some((digest, name)) => Ok((Source::Cached(digest.parse()?), inner_path("the name", name)?)),
        None => bail!("{text} needs a name, as in sha256:HEX#NAME"),
    }
}

fn last_part(path: &Path) -> Result<String> {
    // A path that ends in `..` has no file name until it is resolved.
    let resolved = if path.file_name().is_some() { path.into() } else { path.canonicalize()? };
    let name = resolved.file_name().and_then(|name| name.to_str());
    let name = name.with_context(|| format!("{} needs a name, as in PATH#NAME", path.display()))?;
    Ok(inner_path("the name", name)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_disk_tells_which_hash_sign_starts_the_name() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("lib/inner")).unwrap();
        for name in ["a", "a#b"] {
            std::fs::write(dir.path().join(name), "").unwrap();
        }
        let find =
            |text: &str| locate(&FileRef { text: text.into(), folder: dir.path().into(), is_archive: false });
        for (text, path, name) in [
            ("a#b", "a#b", "a#b"),
            ("a#b#c", "a#b", "c"),
            ("a#c#d", "a", "c#d"),
            ("a#./x//y", "a", "x/y"),
            ("lib/", "lib", "lib"),
            ("lib/.", "lib", "lib"),
            ("lib/inner/..", "lib/inner/..", "lib"),
        ] {
            assert_eq!(find(text).unwrap(), (Source::Local(dir.path().join(path)), name.into()), "{text}");
        }
        let cached = format!("SHA256:{}", "AB".repeat(32));
        assert_eq!(
            find(&format!("{cached}#x#y")).unwrap(),
            (Source::Cached(Digest([0xab; 32])), "x#y".into())
        );
        for (text, cause) in [
            ("", "is empty"),
            ("#x", "cannot read"),
            ("a#", "names nothing"),
            ("/", "needs a name"),
            (&cached, "needs a name"),
            ("sha256:ab#x", "64 hexadecimal digits"),
        ] {
            assert!(find(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
