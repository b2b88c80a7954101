//! What all files that people write have in common: encodings, size limits and the shape of an error.

use std::fmt;

use serde_json::Value;

use crate::text;

/// The largest config or record that is read, in bytes.
pub const MAX_FILE: usize = 128 * 1024;
/// The largest manifest, or output of another tool, that is read.
pub const MAX_DUMP: usize = 16 << 20;

/// A fault in a file: where it is and what is wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct InputError {
    pub file: String,
    pub line: Option<usize>,
    /// The dotted path of the field; empty when the fault concerns the whole file.
    pub field: String,
    pub cause: String,
}

impl InputError {
    pub fn new(file: &str, field: &str, cause: impl fmt::Display) -> Self {
        Self { file: file.into(), line: None, field: field.into(), cause: cause.to_string() }
    }

    /// Describes a failure to fill a struct, with a suggestion if the cause is a misspelt key or word.
    pub(crate) fn from_serde(file: &str, path: &serde_path_to_error::Path, message: &str) -> Self {
        let field = if path.iter().next().is_some() { path.to_string() } else { String::new() };
        Self::new(file, &field, reword(message))
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::plain(&self.file))?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.field.is_empty() {
            write!(f, ": {}", text::brief(&self.field, 120))?;
        }
        write!(f, ": {}", text::brief(&self.cause, 400))
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into advice.
fn reword(message: &str) -> String {
    let Some((what, expected)) = message.rsplit_once("`, expected ") else { return message.into() };
    let (kind, found) = match what.split_once(" `") {
        Some(("unknown field", found)) => ("key", found),
        Some(("unknown variant", found)) => ("value", found),
        _ => return message.into(),
    };
    let found: String = found.chars().take(64).collect();
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |word: &str| strsim::jaro_winkler(&word.to_lowercase(), &found.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => {
            format!("unknown {kind} `{found}`; did you mean `{nearest}`? Known {kind}s: {}", known.join(", "))
        }
        None => format!("unknown {kind} `{found}`"),
    }
}

/// Decodes a file as editors save it: UTF-8 with or without a mark, or UTF-16 with one, and any line ending.
pub fn decode(file: &str, bytes: &[u8]) -> Result<String, InputError> {
    decode_up_to(MAX_FILE, file, bytes)
}

/// [`decode`], with another limit.
pub fn decode_up_to(limit: usize, file: &str, bytes: &[u8]) -> Result<String, InputError> {
    let fail = |cause: &str| InputError::new(file, "", cause);
    if bytes.len() > limit {
        return Err(fail(&format!("the file is larger than the limit of {} KiB", limit / 1024)));
    }
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = body.as_chunks::<2>();
        let text = String::from_utf16(&pairs.iter().map(|pair| unit(*pair)).collect::<Vec<u16>>());
        text.ok().filter(|_| odd.is_empty()).ok_or_else(|| fail("the file is damaged UTF-16; save it as UTF-8"))
    };
    let text = match bytes {
        [0xff, 0xfe, body @ ..] => utf16(body, u16::from_le_bytes)?,
        [0xfe, 0xff, body @ ..] => utf16(body, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| InputError {
            line: Some(line_at(bytes, error.utf8_error().valid_up_to())),
            ..fail("this is not UTF-8 text; save the file as UTF-8")
        })?,
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if text.trim().is_empty() {
        return Err(fail("the file is empty"));
    }
    Ok(text)
}

/// The documents of a YAML file, which may not nest deeply or use aliases.
pub(crate) fn yaml<T: serde::de::DeserializeOwned>(file: &str, text: &str) -> Result<Vec<T>, InputError> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! { max_depth: 32, max_nodes: 100_000, max_aliases: 0 },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        InputError::new(file, "", format!("not valid YAML: {cause}"))
    })
}

/// Reads the `spec` of an object.
pub fn spec<T: serde::de::DeserializeOwned>(file: &str, spec: &Value) -> Result<T, InputError> {
    serde_path_to_error::deserialize(spec).map_err(|error| {
        let error = InputError::from_serde(file, error.path(), &error.inner().to_string());
        InputError { field: format!("spec.{}", error.field).trim_end_matches('.').into(), ..error }
    })
}

/// The objects in a manifest: its documents, or the items of a list.
pub fn manifest(file: &str, bytes: &[u8]) -> Result<Vec<Value>, InputError> {
    let unpack = |mut document: Value| match document.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => items,
        _ => vec![document],
    };
    let documents = yaml::<Value>(file, &decode_up_to(MAX_DUMP, file, bytes)?)?;
    Ok(documents.into_iter().flat_map(unpack).filter(|object| !object.is_null()).collect())
}

/// The number of the line that holds a byte offset, counted from 1.
pub(crate) fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let wide = |mark: [u8; 2], unit: fn(u16) -> [u8; 2]| {
            mark.into_iter().chain("a\r\né\r\n".encode_utf16().flat_map(unit)).collect::<Vec<u8>>()
        };
        for saved in [
            "a\né\n".into(),
            "\u{feff}a\r\né\r\n".into(),
            "a\ré\r".into(),
            wide([0xff, 0xfe], u16::to_le_bytes),
            wide([0xfe, 0xff], u16::to_be_bytes),
        ] {
            assert_eq!(decode("f", &saved).unwrap(), "a\né\n");
        }
    }

    #[test]
    fn unreadable_files_say_why() {
        for (bytes, error) in [
            (b" \n".to_vec(), "f: the file is empty"),
            (vec![b'a'; MAX_FILE + 1], "f: the file is larger than the limit of 128 KiB"),
            (b"a\nb\xe9".to_vec(), "f:2: this is not UTF-8 text; save the file as UTF-8"),
            (b"\xff\xfea".to_vec(), "f: the file is damaged UTF-16; save it as UTF-8"),
        ] {
            assert_eq!(decode("f", &bytes).unwrap_err().to_string(), error);
        }
    }
}
