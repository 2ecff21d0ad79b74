//! The value of the setting `store`.

use allot_model::Invalid;
use object_store::path::Path;

#[derive(Clone, Debug, PartialEq)]
pub struct StoreUrl {
    pub bucket: String,
    pub prefix: Path,
}

impl StoreUrl {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (scheme, rest) = text.trim().split_once("://")?;
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let is_name = |letter: char| letter.is_ascii_alphanumeric() || ".-_".contains(letter);
            let is_valid =
                scheme.eq_ignore_ascii_case("s3") && !bucket.is_empty() && bucket.chars().all(is_name);
            is_valid.then_some(Self { bucket: bucket.to_owned(), prefix: Path::parse(prefix).ok()? })
        };
        parse().ok_or_else(|| Invalid(format!("{text:?} is not written s3://BUCKET/PREFIX")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prefix_and_a_last_slash_are_optional() {
        for (text, prefix) in [("s3://b", ""), ("s3://b/", ""), ("S3://b/x/y/ ", "x/y")] {
            assert_eq!(
                StoreUrl::parse(text).unwrap(),
                StoreUrl { bucket: "b".into(), prefix: prefix.into() }
            );
        }
        for text in ["", "b/x", "s3://", "s3:///x", "gs://b", "s3://host:9000/b", "s3://b/x/../y"] {
            assert!(StoreUrl::parse(text).is_err(), "{text}");
        }
    }
}
